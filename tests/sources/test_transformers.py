"""Model families, tied heads, wrappers and LoRA. Transformers' own checkpoint is the reference."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

import qexport
from tests.support.exports import (
    PACKED_LAYOUTS,
    by_modelopt,
    calibrate,
    logits,
    quantized,
    rule,
    served,
    trained_weights,
)
from tests.support.models import FAMILIES, VOCABULARY, tiny, tiny_config, train
from tests.support.numbers import same_bits

CT = "compressed-tensors"
Q_PROJ = "model.layers.0.self_attn.q_proj"
OTHER_FAMILIES = {
    "gpt2": {"n_inner": 128},
    "gpt_neox": {},
    "phi3": {"pad_token_id": 0},
    "gemma3_text": {"head_dim": 32, "tie_word_embeddings": True},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "intermediate_size": 128,
    },
    "llama4_text": {
        "num_local_experts": 2,
        "intermediate_size_mlp": 128,
        "head_dim": 32,
        "intermediate_size": 128,
    },
    "granitemoe": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "qwen3_5_moe_text": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
    },
}


def vision_language(kind):
    torch.manual_seed(0)
    if kind == "llava":
        vision = transformers.CLIPVisionConfig(
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            image_size=28,
            patch_size=14,
        )
        config = transformers.LlavaConfig(
            vision_config=vision,
            text_config=tiny_config(),
            image_token_index=0,
            vision_feature_layer=-1,
        )
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
        vision = {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 128,
        }
        config = transformers.Qwen2_5_VLConfig(
            vision_config=vision, text_config={**FAMILIES["qwen2"], "rope_parameters": rope}
        )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()


def build(family):
    if family in ("llava", "qwen2_5_vl"):
        return vision_language(family)
    return tiny(family, **OTHER_FAMILIES.get(family, {}))


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES, "llava", "qwen2_5_vl"])
def test_names_are_the_checkpoints_and_the_engine_equals_the_trainer(family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path / "theirs")
    theirs = load_file(tmp_path / "theirs/model.safetensors")
    ours = dict(qexport.export_for_rollout(model))
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[name], theirs[name]) for name in ours)

    unquantized = logits(model)
    qexport.quantize(model, "int4_w4a16")
    assert not torch.equal(logits(model), unquantized)
    export = qexport.export_for_rollout(model, keep_attrs=False)
    assert {n: t.shape for n, t in export} == {n: t.shape for n, t in theirs.items()}
    export.save(tmp_path / "ours")
    loaded = type(build(family)).from_pretrained(tmp_path / "ours")
    loaded.config._experts_implementation = model.config._experts_implementation
    # Transposed storage sums in another order, which costs a bf16 rounding.
    exact = {"atol": 0.04 if family in ("gpt2", "gpt_oss", "llama4_text") else 0, "rtol": 0}
    for engine in (loaded, qexport.LocalEngine(tmp_path / "ours").model):
        torch.testing.assert_close(logits(engine), logits(model), **exact)


@pytest.mark.parametrize(
    "family", ["mixtral", "deepseek_v3", "gpt2", "gpt_oss", "llava", "qwen3_5_moe_text"]
)
def test_kept_attributes_find_their_modules(family, tmp_path):
    model = qexport.quantize(build(family), "fp8", calibration=calibrate)
    export = qexport.export_for_rollout(model)
    assert export.verify().ok
    assert torch.equal(logits(served(export, tmp_path).model), logits(model))


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_vision_tower_stays_unquantized(family, tmp_path):
    model = qexport.quantize(vision_language(family), "int4_w4a16")
    export = qexport.export_for_rollout(model, layout=CT)
    packed = [name for name, _ in export if name.endswith("weight_packed")]
    assert len(packed) == 14
    assert not any("vis" in name or "projector" in name for name in packed)
    export.save(tmp_path)
    loaded, info = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(info.values())
    torch.testing.assert_close(logits(loaded), logits(model), atol=0.05, rtol=0)


@pytest.mark.parametrize("recipe", ["fp8_channel", "mxfp4"])
def test_gpt2_packs_with_only_its_weight_transposed(recipe, tmp_path):
    model = qexport.quantize(build("gpt2"), recipe)
    export = qexport.export_for_rollout(model, layout=CT)
    name, sent = "transformer.h.0.attn.c_proj.weight", dict(export)  # it is square
    if recipe == "fp8_channel":
        values = sent[name].float().T * sent[f"{name}_scale"]
        assert torch.equal(values.bfloat16(), trained_weights(model)[name])
    else:
        assert sent[f"{name}_packed"].shape == (128, 128 // 2)
    engine = served(export, tmp_path)
    torch.testing.assert_close(logits(engine.model), logits(model), atol=0.04, rtol=0)
    assert export.verify(engine).ok


def test_stacked_experts_give_the_right_halves():
    model = tiny("qwen3_moe", hidden_size=6, moe_intermediate_size=4, num_experts=2)
    stack = model.model.layers[0].mlp.experts.gate_up_proj
    stack.data.copy_(torch.arange(16.0).view(2, 8, 1).expand(2, 8, 6))
    tensors = dict(qexport.export_for_rollout(model))
    rows = {
        (e, half): tensors[f"model.layers.0.mlp.experts.{e}.{half}_proj.weight"][:, 0].tolist()
        for e in (0, 1)
        for half in ("gate", "up")
    }
    assert list(rows.values()) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]


@pytest.mark.parametrize("layout", ["folded", CT])
def test_a_stack_is_never_copied(layout):
    model = quantized("int4_w4a16", "qwen3_moe", num_experts=16)
    export, sizes = qexport.export_for_rollout(model, layout=layout), []
    list(export.buckets(100_000))

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not func.is_view and not func._schema.is_mutable:
                sizes.append(result.nbytes)
            return result

    with Allocations():
        list(export.buckets(100_000))
    # The largest is the sample of values that shows whether the weights stood still.
    assert max(sizes) < model.model.layers[0].mlp.experts.down_proj.nbytes / 2


@pytest.mark.parametrize("recipe", [r for r in PACKED_LAYOUTS if r != "int4_awq"])
def test_deepseek_packs_in_every_recipe(recipe):
    model = quantized(recipe, "deepseek_v3")
    for layout in PACKED_LAYOUTS[recipe]:
        export = qexport.export_for_rollout(model, layout=layout)
        assert export.verify().ok
        tensors = dict(export)
        assert same_bits(
            tensors["model.layers.1.mlp.gate.weight"], model.model.layers[1].mlp.gate.weight
        )
        assert "model.layers.1.mlp.gate.e_score_correction_bias" in tensors


def test_a_tied_head_is_sent_once_also_when_its_weight_is_none():
    model = quantized("fp8_channel", tie_word_embeddings=True)
    for _ in range(2):
        export = qexport.export_for_rollout(model, layout=CT)
        assert "lm_head.weight" not in dict(export)
        assert export.plan.aliases == {"lm_head.weight": "model.embed_tokens.weight"}
        assert export.config["tie_word_embeddings"]
        model.lm_head._parameters["weight"] = None


@pytest.mark.parametrize("layout", ["folded", CT])
def test_a_tied_head_that_is_quantized_is_sent_untied(layout, tmp_path):
    head = rule("lm_head.weight_quantizer", num_bits=4, block_sizes={-1: 32})
    model = by_modelopt(tiny(dtype=torch.float32, tie_word_embeddings=True), [head])
    export = qexport.export_for_rollout(model, layout=layout)
    assert export.config["tie_word_embeddings"] is False
    assert same_bits(dict(export)["model.embed_tokens.weight"], model.model.embed_tokens.weight)
    torch.testing.assert_close(logits(served(export, tmp_path).model), logits(model))


def test_a_head_that_came_loose_from_its_embedding_is_sent():
    model = tiny(tie_word_embeddings=True)
    export = qexport.export_for_rollout(model)
    model.lm_head.weight = torch.nn.Parameter(torch.ones(VOCABULARY, 128, dtype=torch.bfloat16))
    assert (dict(export)["lm_head.weight"] == 1).all()
    assert export.config["tie_word_embeddings"] is False


def lora(model, **options):
    options = {
        "r": 4,
        "target_modules": ["q_proj", "down_proj"],
        "init_lora_weights": False,
    } | options
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def checkpointed(model):
    layers = next(m for name, m in model.named_modules() if name.endswith("layers"))
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    return model


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


WRAPPERS = {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "compile": torch.compile,
    "checkpoint": checkpointed,
    "peft": lambda model: lora(model, init_lora_weights=True),
}


@pytest.mark.parametrize(
    "order",
    ["ddp compile", "compile ddp", "checkpoint peft compile ddp", "peft checkpoint ddp compile"],
)
@pytest.mark.usefixtures("one_rank")
def test_wrappers_leave_no_trace(order):
    model = quantized("fp8")
    expected = dict(qexport.export_for_rollout(model))
    for name in order.split():
        model = WRAPPERS[name](model)
    tensors = dict(qexport.export_for_rollout(model))
    assert list(tensors) == list(expected)
    assert all(torch.equal(tensors[name], expected[name]) for name in expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_lora_then_quantize_gives_q_of_the_sum(dtype, tmp_path):
    model = qexport.quantize(lora(tiny(dtype=dtype, tie_word_embeddings=True)), "int4_w4a16")
    export = qexport.export_for_rollout(model)
    train(model)
    trained = trained_weights(model)[f"base_model.model.{Q_PROJ}.weight"]
    assert same_bits(dict(export)[f"{Q_PROJ}.weight"], trained)
    assert torch.equal(logits(served(export, tmp_path).model), logits(model))
    assert qexport.export_for_rollout(model, layout=CT).verify().ok


def test_quantize_then_lora_adds_the_term_and_cannot_be_packed(tmp_path):
    targets = ["q_proj", "down_proj", "embed_tokens"]
    base = quantized("int4_w4a16", dtype=torch.float32)
    model = train(lora(base, target_modules=targets, modules_to_save=["lm_head"], lora_alpha=2))
    export = qexport.export_for_rollout(model)
    engine = served(export, tmp_path)
    torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-4, rtol=0)
    with pytest.raises(
        qexport.UnsupportedError, match=r"q_proj .* Q\(W\) \+ BA has no packed form"
    ):
        qexport.export_for_rollout(model, layout=CT)
    with model.disable_adapter():
        export.send(engine)
        assert torch.equal(logits(engine.model), logits(model))


@pytest.mark.parametrize("keep_attrs", [True, False])
def test_lora_on_a_layer_with_a_pre_quant_scale(keep_attrs, tmp_path):
    model = lora(by_modelopt(tiny(dtype=torch.float32), "INT4_AWQ_CFG"))
    engine = served(qexport.export_for_rollout(model, keep_attrs), tmp_path)
    torch.testing.assert_close(logits(engine.model), logits(model), atol=1e-4, rtol=0)


def test_lora_on_a_conv1d(tmp_path):
    model = lora(
        tiny("gpt2", torch.float32), target_modules=["c_attn", "c_proj"], fan_in_fan_out=True
    )
    engine = served(qexport.export_for_rollout(model), tmp_path)
    torch.testing.assert_close(logits(engine.model), logits(model.eval()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "adapt",
    [
        lambda model: lora(model, use_dora=True),
        lambda model: peft.get_peft_model(
            model, peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
        ),
    ],
)
def test_other_adapters_are_refused_by_name(adapt):
    with pytest.raises(qexport.UnsupportedError, match=f"{Q_PROJ} .*merge_and_unload"):
        qexport.export_for_rollout(adapt(tiny()))


def test_a_model_on_the_meta_device_plans_and_is_refused_for_export():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            tiny_config("qwen3_moe"), dtype=torch.bfloat16
        )
    export = qexport.export_for_rollout(model)
    assert export.plan.tensors == qexport.export_for_rollout(tiny("qwen3_moe")).plan.tensors
    with pytest.raises(qexport.UnsupportedError, match="meta device"):
        iter(export)
