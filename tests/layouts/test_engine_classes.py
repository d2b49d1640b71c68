"""What vLLM's and SGLang's own config classes and layers make of an export."""

import json
import re

import pytest
import torch
import transformers

import qexport
from qexport.compat.transformers import older_spellings
from qexport.wire.settings import differences
from tests.support.engines import model_files
from tests.support.engines.cases import needs
from tests.support.engines.processes import run_program
from tests.support.exports import by_modelopt, calibrate, quantized, rule
from tests.support.families import family_model
from tests.support.models import tiny

CT = "compressed-tensors"
FP8 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
MIXED = [
    *(rule(f"*self_attn.*{it}_quantizer", **FP8) for it in ("weight", "input")),
    *(rule(f"*mlp.*{it}_quantizer", **NVFP4) for it in ("weight", "input")),
]
OLMO = ("model.layers.0.linear_attn", ["q_proj", "k_proj", "v_proj", "g_proj"])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def save(folder, **exports):
    return [
        qexport.export_for_rollout(model, layout=layout).save(folder / name)
        for name, (model, layout) in exports.items()
    ]


def cache_only():
    return by_modelopt(tiny(), [rule("*[kv]_bmm_quantizer", **FP8)])


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder, olmo = tmp_path_factory.mktemp("exports"), family_model("olmo_hybrid")
    olmo.get_submodule(OLMO[0]).g_proj.weight.data *= 3
    qexport.quantize(olmo, "nvfp4", calibration=calibrate)
    folders = save(
        folder,
        olmo=(olmo, "modelopt"),
        cache=(cache_only(), "modelopt"),
        cache_ct=(cache_only(), CT),
        cache_fp8=(cache_only(), "fp8"),
        kv=(quantized("fp8_kv"), "fp8"),
        ragged=(quantized("fp8_block"), "fp8"),
        whole=(quantized("fp8_block", num_key_value_heads=4), "fp8"),
        mixed=(qexport.recalibrate(by_modelopt(tiny(), MIXED)), "modelopt"),
    )
    inputs = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).bfloat16() / 20
    torch.save((*OLMO, inputs), folder / "olmo/fused.pt")
    with torch.no_grad():
        parts = [olmo.get_submodule(f"{OLMO[0]}.{leaf}")(inputs) for leaf in OLMO[1]]
    return run_program("vllm", "vllm_quant_layers", *folders) | {"trainer": torch.cat(parts, 1)}


class TestVllm:
    pytestmark = needs("vllm")

    def test_a_familys_fused_layer_computes_what_its_parts_did(self, vllm):
        expected = vllm["trainer"].float()
        assert "outputs" in vllm["olmo"], vllm["olmo"]
        error = torch.tensor(vllm["olmo"]["outputs"]) - expected
        assert error.norm() < 0.02 * expected.norm()

    def test_a_recipe_for_the_kv_cache_alone_leaves_the_weights_unquantized(self, vllm):
        assert vllm["cache"] == {"cache": "fp8_e4m3", "parameters": ["weight"]}
        assert vllm["cache_ct"]["parameters"] == vllm["cache_fp8"]["parameters"] == ["weight"]

    def test_the_fp8_layout_cannot_choose_its_cache(self, vllm):
        assert vllm["kv"]["cache"] == "auto"

    def test_blocks_must_not_end_inside_a_fused_layer(self, vllm):
        assert re.search("64 is not divisible|exceeds dimension", vllm["ragged"])
        assert vllm["whole"]["parameters"] == ["weight", "weight_scale_inv"]

    def test_a_mixture_of_formats_loads(self, vllm):
        assert vllm["mixed"]["parameters"] == ["input_scale", "weight", "weight_scale"]

    def test_what_it_rewrites_in_a_config_is_no_difference(self, tmp_path):
        configs = {
            "llama": {"rope_parameters": YARN | {"rope_theta": 1e4}},
            "qwen2": {},
            "qwen3_moe": {},
            "falcon_h1": {},
        }
        assert_no_differences(configs, tmp_path, at_least=4)

    @pytest.mark.slow
    def test_nor_in_any_family(self, tmp_path):
        tables = transformers.models.auto.modeling_auto
        names = tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        names = {**names, **tables.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
        served = model_files.vllm_models()
        configs = {it: {"architectures": [name]} for it, name in names.items() if name in served}
        assert_no_differences(configs, tmp_path, at_least=90)


def assert_no_differences(settings, folder, at_least):
    ours, names = {}, transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for family, changes in settings.items():
        config = transformers.AutoConfig.for_model(family, **changes)
        config.architectures = config.architectures or [names[family]]
        config.save_pretrained(folder / family)
        saved = ours[str(folder / family)] = json.loads(config.to_json_string())
        (folder / family / "config.json").write_text(json.dumps(saved | older_spellings(saved)))
    theirs = {k: v for k, v in run_program("vllm", "vllm_configs", *ours).items() if v}
    found = [
        (it["model_type"], *each) for k, it in theirs.items() for each in differences(ours[k], it)
    ]
    assert not found, "\n".join(map(str, found))
    assert len(theirs) >= at_least


class TestSGLang:
    pytestmark = needs("sglang")

    def test_its_classes_read_the_cache_and_a_mixture(self, tmp_path):
        folders = save(
            tmp_path,
            kv=(quantized("fp8_kv"), "fp8"),
            plain=(quantized("fp8"), "fp8"),
            cache=(cache_only(), "modelopt"),
            mixed=(qexport.recalibrate(by_modelopt(tiny(), MIXED)), "modelopt"),
            ue8m0=(quantized("fp8_block_ue8m0", num_key_value_heads=4), "fp8"),
        )
        found = run_program("sglang", "sglang_quant_configs", *folders)
        assert [found[it]["cache"] for it in ("kv", "plain", "cache")] == ["FP8", None, "FP8"]
        assert found["cache"]["parameters"] == ["weight"]
        assert "weight_scale_2" in found["mixed"]["parameters"]
        assert found["ue8m0"]["scale_fmt"] == "ue8m0"
