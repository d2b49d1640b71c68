"""Before the first step, an export is the maker's checkpoint."""

import json
import shutil

import modelopt.torch.quantization as mtq
import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import qexport
from qexport.engines.checks import check_layout
from qexport.engines.vllm.inferred import check_server
from qexport.wire import quantized_files
from qexport.wire.checkpoint import read_plan
from qexport.wire.config import check_config, check_stored
from tests.support import makers
from tests.support.cuda import simulator
from tests.support.engines.pretend import server_info
from tests.support.makers import by_transformers, differing, original, read, released
from tests.support.models import tokens, train
from tests.support.shrink import shrunk_folder
from tests.support.sweeps import slow_but

ALLOWED = {"additional_config": {"qexport_allow_activation_mismatch": True}}


def exported(model, folder):
    return qexport.export_for_rollout(model, like=folder)


@pytest.mark.parametrize(
    ("kind", "family"),
    slow_but(
        [
            ("fp8_block", "qwen3_moe"),
            ("fp8_block_bf16", "llama"),
            ("fp8_block_ue8m0", "llama"),
            ("int4_32", "qwen3_moe"),
            ("int4_128", "llama"),
            ("gpt_oss", "gpt_oss"),
        ],
        ("fp8_block",),
        ("fp8_block_bf16",),
        ("fp8_block_ue8m0",),
        ("int4_32",),
        ("gpt_oss",),
    ),
)
def test_loaded_by_transformers_nothing_differs_and_no_weight_moves(kind, family):
    folder = released(kind, family)
    model = by_transformers(folder)
    loaded = dict(qexport.export_for_rollout(model))
    assert differing(exported(model, folder), read(folder)) == []  # as a plain trainer

    export = exported(qexport.quantize(model, folder), folder)
    assert differing(export, read(folder)) == []
    config = json.loads((folder / "config.json").read_text())
    assert export.config["quantization_config"] == config["quantization_config"]
    folded = dict(qexport.export_for_rollout(model, keep_attrs=False))
    assert [name for name in loaded if not torch.equal(loaded[name], folded[name])] == []
    # What the connections to SGLang and to vLLM without the plugin go by.
    check_config(export.plan, config)
    check_stored(export.plan, read(folder))


def test_the_int4_checkpoint_has_the_code_that_modelopts_rule_never_gives():
    codes = read(released("int4_128"))["model.layers.0.mlp.up_proj.weight_packed"]
    assert ((codes & 15) == 0).any()


KINDS = [it for it in (*makers.MAKERS, "exported_fp8", "exported_nvfp4") if it != "gpt_oss"]


@pytest.mark.parametrize(
    ("kind", "family"),
    slow_but(
        [*((kind, it) for kind in KINDS for it in ("llama", "qwen3_moe")), ("gpt_oss", "gpt_oss")],
        ("fp8_block_e8m0", "llama"),
        ("fp8_mistral", "llama"),
        ("modelopt_nvfp4", "qwen3_moe"),
        ("gpt_oss", "gpt_oss"),
    ),
)
def test_an_engine_started_from_the_checkpoint_follows_the_trainer(kind, family):
    folder = released(kind, family)
    model = qexport.quantize(qexport.load_dequantized(folder), folder)
    export, engine = exported(model, folder), qexport.LocalEngine(folder)
    assert differing(export, read(folder)) == []
    with torch.no_grad():
        before = model(tokens()).logits
        assert torch.equal(engine.model(tokens()).logits, before)

    train(model, lr=2e-2)
    assert all(it.grad is not None and it.grad.any() for it in model.model.layers.parameters())
    qexport.recalibrate(model)
    export.send(engine)
    assert export.verify(engine).ok
    with torch.no_grad():
        assert not torch.equal(model(tokens()).logits, before)
        assert torch.equal(engine.model(tokens()).logits, model(tokens()).logits)


@pytest.mark.parametrize(
    ("kind", "family"),
    slow_but(
        [
            ("fp8_block", "qwen3_5_moe"),
            ("ct_nvfp4_apart", "llama4_text"),
            ("int4_32", "gemma3"),
            ("int4_32", "mixtral"),
            ("fp8_mistral", "mistral3"),
            ("fp8_block_ue8m0", "deepseek_v3"),
            ("ct_fp8_channel", "llama4_text"),
            ("fp8_static", "llama4_text"),
        ],
        ("ct_nvfp4_apart", "llama4_text"),
    ),
)
def test_other_families_under_their_makers_names(kind, family, tmp_path):
    folder = makers.release(kind, shrunk_folder(family), tmp_path / "release")
    model = qexport.quantize(qexport.load_dequantized(folder), folder)
    export = exported(model, folder)
    assert differing(export, read(folder)) == []
    assert export.verify(qexport.LocalEngine(folder)).ok


def test_load_dequantized_gives_modelopts_own_values():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    folder, name = released("modelopt_nvfp4"), "model.layers.0.mlp.up_proj.weight"
    stored, model = read(folder), qexport.load_dequantized(folder, dtype=torch.float32)
    weight = model.get_parameter(name)
    theirs = NVFP4QTensor(weight.shape, torch.float32, stored[name]).dequantize(
        scale=stored[f"{name}_scale"], double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16}
    )
    assert torch.equal(weight, theirs)
    assert weight.requires_grad
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("kind", ["fp8_block", "modelopt_nvfp4"])
def test_the_16_bit_original_gets_the_makers_codes(kind, caplog):
    model = AutoModelForCausalLM.from_pretrained(original())
    assert differing(exported(model, released(kind)), read(released(kind))) == []
    assert not [it for it in caplog.records if it.name.startswith("qexport")]


def test_without_like_the_codes_and_scales_are_the_same():
    folder = released("int4_32")
    model = qexport.quantize(by_transformers(folder), str(folder))
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    assert differing(export, read(folder)) == []


def test_a_recipe_of_the_same_format_takes_the_checkpoints_dtypes():
    folder = released("fp8_block_bf16")
    model = qexport.quantize(by_transformers(folder), "fp8_block")
    with pytest.raises(qexport.UnsupportedError, match=rf"{makers.SKIPPED}.*is unquantized in"):
        exported(model, folder)
    mtq.disable_quantizer(model, f"{makers.SKIPPED}.*")
    forms = [
        {name: (it.dtype, it.shape) for name, it in dict(tensors).items()}
        for tensors in (exported(model, folder), read(folder))
    ]
    assert forms[0] == forms[1]


def test_a_saved_export_is_a_release_too(tmp_path):
    folder = released("modelopt_nvfp4", "qwen3_moe")
    saved = exported(qexport.load_dequantized(folder), folder).save(tmp_path / "saved")
    assert differing(read(saved), read(folder)) == []
    ours, theirs = (json.loads((it / "hf_quant_config.json").read_text()) for it in (saved, folder))
    assert ours["quantization"] == theirs["quantization"]
    config = json.loads((folder / "config.json").read_text())
    check_config(read_plan(saved), config | {"quantization_config": theirs})
    assert exported(qexport.load_dequantized(saved), saved).verify(qexport.LocalEngine(saved)).ok


def test_modelopts_file_as_the_quantization_config(tmp_path):
    folder = shutil.copytree(released("modelopt_nvfp4"), tmp_path / "release")
    config, file = json.loads((folder / "config.json").read_text()), folder / "hf_quant_config.json"
    config["quantization_config"] = json.loads(file.read_text())
    (folder / "config.json").write_text(json.dumps(config))
    file.unlink()
    export = exported(qexport.load_dequantized(folder), folder)
    assert differing(export, read(folder)) == []
    check_config(export.plan, config)


@pytest.mark.parametrize(
    ("kind", "family"),
    slow_but(
        [("fp8_block_ue8m0", "deepseek_v32"), ("fp8_block", "deepseek_v3"), ("int4_32", "kimi_k2")],
        ("fp8_block_ue8m0",),
        ("int4_32",),
    ),
)
def test_deepseeks_own_config_and_its_mtp_layer(kind, family, tmp_path, caplog):
    folder = makers.deepseek_release(kind, family, tmp_path)
    export = exported(qexport.load_dequantized(folder), folder)
    assert differing(export, read(folder)) == sorted(it for it in read(folder) if "layers.2." in it)
    check_config(export.plan, json.loads((folder / "config.json").read_text()))
    check_layout(export.plan, "vLLM")
    assert "cannot serve" not in caplog.text
    if family == "deepseek_v32":
        assert export.plan.by_name["model.layers.0.self_attn.indexer.wk.weight"].role == "codes"
        assert "indexer.wk" in check_server(export.plan, server_info("hopper", **ALLOWED))[-1]
        with pytest.raises(qexport.UnsupportedError, match=r"indexer\.wk.*before 0\.35"):
            check_server(export.plan, server_info("hopper", **ALLOWED), (0, 24))


def test_a_cache_without_scales_has_a_scale_of_one(tmp_path):
    folder = makers.release("modelopt_nvfp4", original(), tmp_path / "release")
    kept = {
        name: it.clone()
        for name, it in read(folder).items()
        if name[-7:] not in ("k_scale", "v_scale")
    }
    makers.write(folder, kept)
    model = qexport.quantize(qexport.load_dequantized(folder), folder)
    values = torch.tensor([0.3, 17.0, 1000.0])
    cached = model.model.layers[0].self_attn.k_bmm_quantizer(values)
    assert torch.equal(cached, values.clamp(max=448).to(torch.float8_e4m3fn).float())
    export = exported(model, folder)
    assert differing(export, kept) == []
    with torch.no_grad():
        served = qexport.LocalEngine(folder).model(tokens()).logits
        assert torch.equal(served, model(tokens()).logits)


def test_fused_layers_with_scales_of_their_own_bring_a_warning(caplog):
    exported(qexport.load_dequantized(released("fp8_static")), released("fp8_static"))
    assert "q_proj.weight and model.layers.0.self_attn.k_proj.weight different" in caplog.text


def test_only_scales_are_read(monkeypatch):
    folder, names = released("ct_nvfp4"), []
    model = by_transformers(folder)

    class Watched:
        def __init__(self, *arguments):
            self.file = safe_open(*arguments)
            self.keys, self.get_slice = self.file.keys, self.file.get_slice

        def get_tensor(self, name):
            names.append(name)
            return self.file.get_tensor(name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

    monkeypatch.setattr(quantized_files, "safe_open", Watched)
    exported(qexport.quantize(model, folder), folder)
    assert set(names) == {name for name in read(folder) if name.endswith("_scale")}


def test_a_name_on_the_hub_is_found_in_the_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--maker--tiny-FP8"
    makers.release("fp8_block", original(), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    name = "maker/tiny-FP8"
    export = exported(qexport.quantize(qexport.load_dequantized(name), name), name)
    assert differing(export, read(released("fp8_block"))) == []
    assert export.send(qexport.LocalEngine(name)).version == 1
    with pytest.raises(qexport.InputError, match="no folder named 'maker/other', and the hub"):
        qexport.load_dequantized("maker/other")

    # A download that was cut short goes on.
    shard = next(repository.glob("snapshots/*/model-00002*"))
    shard.rename(tmp_path / "on the hub")

    def download(name, local_files_only=False, **patterns):
        if not local_files_only:
            (tmp_path / "on the hub").rename(shard)
        return shard.parent

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert export.verify(qexport.LocalEngine(name)).ok


@pytest.mark.gpu
def test_on_a_gpu():
    folder = released("ct_nvfp4")
    model = qexport.quantize(qexport.load_dequantized(folder, device="cuda"), folder)
    assert differing(exported(qexport.recalibrate(model), folder), read(folder)) == []


@pytest.mark.gpu
@pytest.mark.simulated
def test_looking_for_outgrown_scales_takes_the_same_launches_for_more_experts(tmp_path):
    def launches(experts):
        source = shrunk_folder("qwen3_moe", num_local_experts=experts)
        folder = makers.release("fp8_block", source, tmp_path / str(experts))
        model = qexport.quantize(qexport.load_dequantized(folder).cuda(), folder)
        assert len(model.model.layers[-1].mlp.experts.down_proj) == experts
        qexport.recalibrate(model)
        simulator.counts.clear()
        qexport.recalibrate(model)
        return simulator.totals()["launch"]

    assert launches(2) == launches(4) > 0
