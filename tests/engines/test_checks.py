import json

import pytest
import torch

import qexport
from qexport import UnsupportedError
from qexport.engines import checks, plain, swift
from qexport.wire.bucket import BucketLayout
from qexport.wire.config import check_config, check_no_activations
from qexport.wire.plan import TensorSpec
from tests.support.exports import by_modelopt, quantized, rule
from tests.support.models import tiny


def plan(recipe, layout="folded", family="llama", **options):
    return qexport.export_for_rollout(quantized(recipe, family), layout=layout, **options).plan


@pytest.mark.parametrize(
    ("engine", "recipe", "layout", "cause"),
    [
        ("SGLang", "fp8_channel", "modelopt", "compressed-tensors"),
        ("SGLang", "fp8_block", "modelopt", 'layout="fp8"'),
        ("SGLang", "fp8", "modelopt", None),
        ("LMDeploy", "fp8", "modelopt", "no such loader"),
        ("LMDeploy", "int4_w4a16", "compressed-tensors", "only experts"),
        ("LMDeploy", "fp8_block", "fp8", None),
        ("ms-swift", "fp8", "fp8", 'layout="folded"'),
    ],
)
def test_layouts_by_engine(engine, recipe, layout, cause):
    if cause is None:
        checks.check_layout(plan(recipe, layout), engine)
    else:
        with pytest.raises(UnsupportedError, match=cause):
            checks.check_layout(plan(recipe, layout), engine)


def test_sglang_takes_blocks_beside_another_format_as_compressed_tensors_only():
    model = quantized("fp8_block", num_key_value_heads=4)
    mlp, other = model.model.layers[0].mlp, quantized("nvfp4").model.layers[0].mlp
    mlp.down_proj = other.down_proj
    with pytest.raises(UnsupportedError, match=r'another name .*layout="compressed-tensors"'):
        checks.check_layout(qexport.export_for_rollout(model, layout="modelopt").plan, "SGLang")
    packed = qexport.export_for_rollout(model, layout="compressed-tensors")
    checks.check_layout(packed.plan, "SGLang")


def test_lmdeploy_takes_int4_experts_folded_only():
    int4 = rule("*experts*weight_quantizer*", num_bits=4, block_sizes={-1: 32})
    model = by_modelopt(tiny("qwen3_moe"), [int4])
    checks.check_layout(qexport.export_for_rollout(model).plan, "LMDeploy")
    packed = qexport.export_for_rollout(model, layout="compressed-tensors").plan
    assert all(".experts." in name for name in packed.schemes)
    with pytest.raises(UnsupportedError, match='Use layout="folded"'):
        checks.check_layout(packed, "LMDeploy")


@pytest.mark.parametrize(
    "name",
    [
        "down_proj.weight_scale",
        "down_proj.weight_scale_inv",
        "down_proj.weight_packed",
        "down_proj.qweight",
        "experts.w13_weight_scale_inv",
        "experts.w2_qweight",
    ],
)
def test_ms_swift_refuses_a_quantized_server(name):
    names = [f"model.layers.1.{it}" for it in ("mlp.down_proj.weight", "layer_scale")]
    swift._check_parameters(plan("int4_w4a16"), names)
    with pytest.raises(UnsupportedError, match=f"quantized: it has model.layers.0.mlp.{name}"):
        swift._check_parameters(plan("int4_w4a16"), [*names, f"model.layers.0.mlp.{name}"])


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_static_and_dynamic_activations_are_refused_unless_dropped(recipe):
    with pytest.raises(UnsupportedError, match="packed layout, or keep_attrs=False"):
        check_no_activations(plan(recipe), "SGLang")
    check_no_activations(plan(recipe, keep_attrs=False), "SGLang")


def test_a_config_of_another_format():
    ours = plan("fp8", "compressed-tensors")
    check_config(ours, json.loads(json.dumps(ours.config)))
    with pytest.raises(
        UnsupportedError, match=r"q_proj is .*per channel.* in the engine and .*per tensor"
    ):
        check_config(ours, plan("fp8_channel", "compressed-tensors").config)


@pytest.mark.parametrize(
    "content", [None, b"", b"[]", b"\xff\xfe", b'{"text_config": 1, "quantization_config": "x"}']
)
def test_a_model_folder_without_a_usable_config_is_noted(content, tmp_path):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    assert "not checked" in checks.check_folder(plan("int4_w4a16"), [tmp_path])[0]


def test_closing_gaps_keeps_every_tensor_aligned_and_whole():
    tensors = {
        "a": torch.tensor([7], dtype=torch.uint8),
        "b": torch.tensor([1, 2, 3], dtype=torch.bfloat16),
        "c": torch.tensor(0.5),
        "d": torch.tensor([4, 5]),
    }
    specs = [
        TensorSpec(name, tuple(it.shape), str(it.dtype)[6:], "", name, 0)
        for name, it in tensors.items()
    ]
    layout, buffer = BucketLayout(specs), torch.empty(256, dtype=torch.uint8)
    for view, tensor in zip(layout.open(buffer), tensors.values(), strict=True):
        view.copy_(tensor)
    packed = plain.without_gaps(layout.bucket(buffer))
    assert len(packed.data) == 1 + 6 + 4 + 16
    assert {name: it.tolist() for name, it in packed.tensors()} == {
        name: it.tolist() for name, it in tensors.items()
    }
