"""Names, shapes and configs of the packed layouts, and what they refuse."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import is_match

import qexport
from tests.support.exports import (
    PACKED_LAYOUTS,
    Recorder,
    by_modelopt,
    calibrate,
    logits,
    quantized,
    rule,
    served,
)
from tests.support.models import tiny

CT = "compressed-tensors"
ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"
E4M3, F32 = "float8_e4m3fn", "float32"
CELLS = [
    (r, layout) for r, all_ in PACKED_LAYOUTS.items() for layout in all_ if r != "nvfp4_experts"
]


def refusal(model, layout=CT):
    with pytest.raises(qexport.UnsupportedError) as caught:
        qexport.export_for_rollout(model, layout=layout)
    assert qexport.export_for_rollout(model).verify().ok, "folding is always a way out"
    return str(caught.value)


def config_of(model, layout=CT):
    return qexport.export_for_rollout(model, layout=layout).config["quantization_config"]


@pytest.mark.parametrize(
    ("recipe", "layout", "expected"),
    [
        ("int8_w8a8", CT, {"weight": ("int8", 128, 256), "weight_scale": (F32, 128, 1)}),
        (
            "int4_w4a16",
            CT,
            {
                "weight_packed": ("int32", 128, 32),
                "weight_scale": ("bfloat16", 128, 8),
                "weight_shape": ("int64", 2),
            },
        ),
        (
            "fp8",
            CT,
            {"weight": (E4M3, 128, 256), "weight_scale": (F32, 1), "input_scale": (F32, 1)},
        ),
        (
            "nvfp4",
            CT,
            {
                "weight_packed": ("uint8", 128, 128),
                "weight_scale": (E4M3, 128, 16),
                "weight_global_scale": (F32, 1),
                "input_global_scale": (F32, 1),
            },
        ),
        ("mxfp4", CT, {"weight_packed": ("uint8", 128, 128), "weight_scale": ("uint8", 128, 8)}),
        ("fp8", "fp8", {"weight": (E4M3, 128, 256), "weight_scale": (F32,), "input_scale": (F32,)}),
        ("fp8_block", "fp8", {"weight": (E4M3, 128, 256), "weight_scale_inv": (F32, 1, 2)}),
        ("fp8_channel", "modelopt", {"weight": (E4M3, 128, 256), "weight_scale": (F32, 128)}),
        ("fp8_block", "modelopt", {"weight": (E4M3, 128, 256), "weight_scale": (F32, 1, 1, 2, 1)}),
        (
            "nvfp4",
            "modelopt",
            {
                "weight": ("uint8", 128, 128),
                "weight_scale": (E4M3, 128, 16),
                "weight_scale_2": (F32,),
                "input_scale": (F32,),
            },
        ),
        ("mxfp8", "modelopt", {"weight": (E4M3, 128, 256), "weight_scale": ("uint8", 128, 8)}),
    ],
)
def test_the_tensors_of_one_layer(recipe, layout, expected):
    plan = qexport.export_for_rollout(quantized(recipe), layout=layout).plan
    own = [spec for spec in plan.tensors if spec.name.startswith(DOWN)]
    assert {s.name.removeprefix(f"{DOWN}."): (s.dtype, *s.shape) for s in own} == expected


@pytest.mark.parametrize(
    ("recipe", "layout", "name", "quantizer", "scale_of"),
    [
        ("fp8", "fp8", f"{DOWN}.input_scale", f"{DOWN}.input_quantizer", lambda r: r / 448),
        ("nvfp4", "modelopt", f"{DOWN}.input_scale", f"{DOWN}.input_quantizer", lambda r: r / 2688),
        ("nvfp4", CT, f"{DOWN}.input_global_scale", f"{DOWN}.input_quantizer", lambda r: 2688 / r),
        ("fp8_kv", CT, f"{ATTENTION}.k_scale", f"{ATTENTION}.k_bmm_quantizer", lambda r: r / 448),
        (
            "fp8_kv",
            "fp8",
            f"{ATTENTION}.v_scale",
            f"{ATTENTION}.v_bmm_quantizer",
            lambda r: r / 448,
        ),
        (
            "fp8_kv",
            "modelopt",
            f"{ATTENTION}.v_proj.v_scale",
            f"{ATTENTION}.v_bmm_quantizer",
            lambda r: r / 448,
        ),
    ],
)
def test_scales_of_activations(recipe, layout, name, quantizer, scale_of):
    model = quantized(recipe)
    scale = dict(qexport.export_for_rollout(model, layout=layout))[name]
    assert scale.item() == pytest.approx(scale_of(model.get_submodule(quantizer).amax.item()), 1e-6)


def test_a_constant_kv_amax_gives_a_scale_of_one():
    kv = rule("*[kv]_bmm_quantizer", num_bits=(4, 3), axis=None, use_constant_amax=True)
    model = by_modelopt(tiny(), "FP8_DEFAULT_CFG", kv)
    qexport.recalibrate(model)
    export = qexport.export_for_rollout(model, layout=CT)
    assert dict(export)[f"{ATTENTION}.k_scale"] == 1
    assert export.config["quantization_config"]["kv_cache_scheme"]["type"] == "float"


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_config_selects_exactly_the_quantized_layers(family):
    model = quantized("int4_w4a16", family, num_hidden_layers=11)
    for name, module in model.model.layers[1].self_attn.named_children():
        if name.endswith("proj") or "proj_with" in name:
            module.weight_quantizer.disable()
    config = QuantizationConfig.model_validate(config_of(model))
    (group,) = config.config_groups.values()
    selected = {
        name
        for name, module in tiny(family, num_hidden_layers=11).named_modules()
        if is_match(name, module, group.targets, config.ignore)
    }
    expected = {
        name
        for name, module in model.named_modules()
        if hasattr(module, "weight_quantizer") and module.weight_quantizer.is_enabled
    }
    assert selected == expected
    assert "model.layers.10.self_attn.o_proj" in selected
    assert "model.layers.1.self_attn.o_proj" not in selected


@pytest.mark.parametrize(("layout", "key"), [("modelopt", "ignore"), ("fp8", "ignored_layers")])
def test_the_ignore_list_has_whole_names(layout, key):
    model = quantized("fp8", "qwen3_moe", tie_word_embeddings=True)
    routers = [f"model.layers.{layer}.mlp.gate" for layer in (0, 1)]
    assert config_of(model, layout)[key] == ["model.embed_tokens", *routers, "lm_head"]


def mixed():
    nvfp4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    rules = [
        {"quantizer_name": "*", "enable": False},
        rule("*self_attn.*_proj.weight_quantizer", num_bits=(4, 3), axis=None),
        rule("*self_attn.*_proj.input_quantizer", num_bits=(4, 3), axis=None),
        rule("*mlp.*weight_quantizer", **nvfp4),
    ]
    recipe = {"quant_cfg": rules, "algorithm": "max"}
    return qexport.quantize(tiny(dtype=torch.float32), recipe, calibration=calibrate)


def test_different_formats_in_different_layers(tmp_path):
    model = mixed()
    config = QuantizationConfig.model_validate(config_of(model))
    assert config.format == "mixed-precision"
    bits = {t: g.weights.num_bits for g in config.config_groups.values() for t in g.targets}
    assert (bits[f"{ATTENTION}.q_proj"], bits[DOWN], len(bits)) == (8, 4, 14)
    layers = config_of(model, "modelopt")["quantized_layers"]
    assert layers[DOWN] == {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    assert layers[f"{ATTENTION}.o_proj"] == {"quant_algo": "FP8"}
    assert "that work: folded, compressed-tensors, modelopt" in refusal(model, "fp8")
    engine = served(qexport.export_for_rollout(model, layout=CT), tmp_path)
    assert (logits(engine.model) - logits(model)).abs().amax(-1).median() < 1e-4


def test_the_fp8_layout_holds_one_format():
    model = quantized("fp8")
    model.model.layers[1] = quantized("fp8_block").model.layers[1]
    assert "the layout has one format" in refusal(model, "fp8")


@pytest.mark.parametrize("quantizer", ["weight_quantizer", "input_quantizer"])
@pytest.mark.parametrize(
    ("recipe", "layout"), [cell for cell in CELLS if cell[0] in ("fp8", "nvfp4", "fp8_kv")]
)
def test_fused_layers_with_different_amax_are_refused_before_a_byte_moves(
    recipe, layout, quantizer
):
    model = quantized(recipe)
    export, sender = qexport.export_for_rollout(model, layout=layout), Recorder()
    for name, amax in (("q", 1.0), ("k", 2.0), ("v", 4.0)):
        model.get_submodule(f"{ATTENTION}.{name}_proj.{quantizer}").amax = torch.tensor(amax)
    with pytest.raises(qexport.UnsupportedError, match=r"k_proj.* has 2, .* qexport\.recalibrate"):
        export.send(sender)
    assert sender.calls == []
    qexport.recalibrate(model)
    assert export.verify().ok


def test_a_dynamic_scale_per_tensor_packs_only_where_nothing_is_fused():
    def model(pattern):
        settings = {"num_bits": (4, 3), "axis": None, "type": "dynamic"}
        return by_modelopt(tiny("qwen3_moe"), [rule(pattern, **settings)])

    assert "each measure their own" in refusal(model("*_proj.weight_quantizer"))
    export = qexport.export_for_rollout(model("*experts*weight_quantizers*"), layout=CT)
    tensors, name = dict(export), "model.layers.0.mlp.experts.1.{}_proj.weight_scale"
    assert tensors[name.format("gate")] == tensors[name.format("up")]
    assert export.verify().ok


@pytest.mark.parametrize(("recipe", "layout"), CELLS)
def test_one_of_three_fused_layers_left_unquantized_is_refused(recipe, layout):
    model = quantized(recipe)
    for name in ("weight_quantizer", "input_quantizer"):
        model.get_submodule(f"{ATTENTION}.q_proj.{name}").disable()
    assert f"{ATTENTION}.q_proj has no quantizer" in refusal(model, layout)


def test_one_expert_left_unquantized_is_refused():
    model = quantized("nvfp4_experts", "qwen3_moe")
    model.model.layers[0].mlp.experts.down_proj_weight_quantizers[2].disable()
    assert "experts.2.down_proj cannot be packed" in refusal(model)


def test_ragged_blocks_get_their_own_scales():
    model = quantized(
        "fp8_block", hidden_size=130, intermediate_size=129, head_dim=32, num_attention_heads=2
    )
    export = qexport.export_for_rollout(model, layout="fp8")
    tensors, weight = dict(export), model.get_submodule(DOWN).weight
    assert tensors[f"{DOWN}.weight"].shape == (130, 129)
    assert tensors[f"{DOWN}.weight_scale_inv"].shape == (2, 2)
    corner = weight[128:, 128:].abs().max().item() / 448
    assert tensors[f"{DOWN}.weight_scale_inv"][1, 1].item() == pytest.approx(corner, 1e-6)
    assert export.verify().ok


@pytest.mark.parametrize("recipe", ["int4_w4a16", "nvfp4_w4a16", "mxfp4", "mxfp8"])
def test_a_width_that_the_groups_do_not_divide_is_refused(recipe):
    message = refusal(quantized(recipe, intermediate_size=33))
    assert f"{DOWN} cannot be packed" in message
    assert "width of 33" in message


def test_blocks_that_straddle_gate_and_up_are_refused():
    message = refusal(quantized("fp8_block", "qwen3_moe", moe_intermediate_size=96))
    assert "experts.0.gate_proj cannot be packed" in message
    assert "row 96" in message


@pytest.mark.parametrize(
    ("config", "rules", "cause"),
    [
        ("INT4_AWQ_CFG", [], "input_quantizer._pre_quant_scale cannot be packed"),
        ("INT8_SMOOTHQUANT_CFG", [], "input_quantizer._pre_quant_scale cannot be packed"),
        ("W4A8_AWQ_BETA_CFG", [], "chains several quantizers"),
        (
            "INT8_DEFAULT_CFG",
            [rule("*o_proj.output_quantizer", num_bits=8)],
            "output_quantizer cannot",
        ),
        ("INT8_DEFAULT_CFG", [rule("*o_proj.weight_quantizer")], "o_proj.input_quantizer cannot"),
        (
            "INT8_DEFAULT_CFG",
            [rule("*k_bmm_quantizer", num_bits=(4, 3), axis=None)],
            "v_bmm_quantizer cannot",
        ),
        (
            "INT8_DEFAULT_CFG",
            [rule("*0.self_attn.[kv]_bmm_quantizer", num_bits=(4, 3), axis=None)],
            "layers.1.self_attn.k_bmm",
        ),
        (
            "INT8_DEFAULT_CFG",
            [rule("*embed_tokens.weight_quantizer", num_bits=8, axis=0)],
            "linear layers only",
        ),
    ],
)
def test_no_scale_or_quantizer_is_dropped(config, rules, cause):
    assert cause in refusal(by_modelopt(tiny(), config, *rules))
