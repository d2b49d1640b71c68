"""Every recipe in every layout, on real weights, read back by other projects' decoders."""

import functools
from importlib.metadata import version

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from packaging.version import Version

import qexport
from tests.support.exports import (
    PACKED_LAYOUTS,
    calibrate,
    logits,
    quantized,
    trained_experts,
    trained_weights,
)
from tests.support.models import VOCABULARY, smollm, tiny

CELLS = [(recipe, layout) for recipe, layouts in PACKED_LAYOUTS.items() for layout in layouts]


def real_model(recipe):
    """One layer of SmolLM2; for experts, a small mixture cut from the same weights."""
    model = smollm(torch.float32, layers=1)
    if recipe != "nvfp4_experts":
        model.resize_token_embeddings(VOCABULARY)
        return model
    mixture, real = tiny("qwen3_moe", torch.float32), model.model.layers[0].mlp.up_proj.weight
    for name, parameter in mixture.named_parameters():
        if ".experts." in name:
            parameter.data.view(-1).copy_(real.data.view(-1)[: parameter.numel()])
    return mixture


@functools.cache
def hard_case(recipe):
    """Zero rows, a zero layer, tiny blocks beside large ones, and an amax gone stale."""
    model = real_model(recipe)
    matrices = [p.data for n, p in model.named_parameters() if "proj" in n]
    for matrix in matrices:
        matrix[..., 3, :] = 0
        matrix[..., 5, :32] *= 1e-9
        matrix[..., 7, :] *= 1e-9
    matrices[-1].zero_()
    qexport.quantize(model, recipe, calibration=calibrate)
    for matrix in matrices:
        matrix *= 1.05
        matrix[..., 9, :] = 0
    return model, trained_weights(model) | trained_experts(model)


def by_compressed_tensors(config, tensors, shape):
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    name = getattr(scheme.format, "value", scheme.format)
    return BaseCompressor.get_value_from_registry(name).decompress(tensors, scheme)["weight"]


def by_modelopt(config, tensors, shape):
    algorithm, scale = config.get("quant_algo", "FP8"), tensors.get("weight_scale")
    if "NVFP4" in algorithm:
        kind = NVFP4QTensor
        options = {
            "double_scale": tensors["weight_scale_2"],
            "block_sizes": {-1: config["group_size"]},
        }
    elif algorithm == "MXFP8":
        kind, options = MXFP8QTensor, {}
    elif algorithm == "FP8_PB_WO":
        kind, options, scale = FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, scale[:, 0, :, 0]
    elif config.get("weight_block_size"):
        sizes = dict(zip((-2, -1), config["weight_block_size"], strict=True))
        kind, options, scale = FP8QTensor, {"block_sizes": sizes}, tensors["weight_scale_inv"]
    else:
        kind, options, scale = FP8QTensor, {}, scale.reshape(-1, 1)
    return kind(shape, torch.float32, tensors["weight"]).dequantize(scale=scale, **options)


@pytest.mark.parametrize(("recipe", "layout"), CELLS)
def test_another_decoder_reads_the_trainers_weights(recipe, layout):
    guesses_blocks = Version(version("compressed-tensors")) < Version("0.20")
    if guesses_blocks and recipe.startswith("fp8_block") and layout == "compressed-tensors":
        pytest.skip("this compressed-tensors cannot decode a short last block")
    model, trained = hard_case(recipe)
    export = qexport.export_for_rollout(model, layout=layout)
    tensors, config = dict(export), export.config["quantization_config"]
    decode = by_compressed_tensors if layout == "compressed-tensors" else by_modelopt
    assert len(trained) >= 7
    for name, weight in trained.items():
        prefix = name.removesuffix("weight")
        own = {
            key.removeprefix(prefix): it for key, it in tensors.items() if key.startswith(prefix)
        }
        decoded = decode(config, own, weight.shape)
        # Either tolerance is far below the distance between two codes or two block scales.
        rtol = 2**-6 if decoded.dtype == torch.bfloat16 else 1e-6
        torch.testing.assert_close(decoded.float(), weight, rtol=rtol, atol=1e-30, msg=name)
    for name, tensor in tensors.items():
        if "scale" in name and tensor.is_floating_point():
            assert tensor.float().reciprocal().isfinite().all(), name
            assert tensor.float().isfinite().all(), name
    assert export.verify().ok


@pytest.mark.parametrize("recipe", PACKED_LAYOUTS)
def test_the_same_weights_fold_exactly(recipe):
    model, trained = hard_case(recipe)
    tensors = dict(qexport.export_for_rollout(model))
    assert all(torch.equal(tensors[name], weight) for name, weight in trained.items())


@pytest.mark.parametrize("recipe", PACKED_LAYOUTS)
def test_any_other_pair_is_refused_with_those_that_work(recipe):
    for layout in {"compressed-tensors", "modelopt", "fp8"} - set(PACKED_LAYOUTS[recipe]):
        works = ", ".join(("folded", *PACKED_LAYOUTS[recipe]))
        with pytest.raises(qexport.UnsupportedError, match=rf"_proj .*that work: {works}\.$"):
            qexport.export_for_rollout(hard_case(recipe)[0], layout=layout)


@pytest.mark.parametrize(
    ("recipe", "layout", "family"),
    [
        ("fp8_channel", "compressed-tensors", "llama"),
        ("fp8_block", "compressed-tensors", "llama"),
        ("int8_w8a8", "compressed-tensors", "qwen2"),
        ("int4_w4a16", "compressed-tensors", "qwen3"),
        ("int4_w4a16", "compressed-tensors", "qwen3_moe"),
        ("nvfp4_w4a16", "compressed-tensors", "llama"),
        ("mxfp4", "compressed-tensors", "llama"),
        ("fp8_block", "fp8", "llama"),
        ("fp8_block", "fp8", "deepseek_v3"),
    ],
)
def test_transformers_loads_a_packed_export(recipe, layout, family, tmp_path):
    # Transformers takes the size of native FP8 blocks from the shapes, so none may be short.
    sizes = {"num_key_value_heads": 4} | ({"kv_lora_rank": 96} if family == "deepseek_v3" else {})
    model = quantized(recipe, family, tie_word_embeddings=True, **sizes)
    qexport.export_for_rollout(model, layout=layout).save(tmp_path)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not info["missing_keys"]
    logits(loaded)  # it decompresses on its first forward pass
    state, trained = loaded.state_dict(), trained_weights(model)
    assert trained
    for name, weight in trained.items():
        torch.testing.assert_close(
            state[name].to(weight.dtype), weight, rtol=2**-6, atol=0, msg=name
        )
    for name, module in model.named_modules():
        for e, quantizer in enumerate(getattr(module, "gate_up_proj_weight_quantizers", ())):
            expected = quantizer(module.gate_up_proj[e])
            torch.testing.assert_close(
                state[f"{name}.gate_up_proj"][e], expected, rtol=2**-6, atol=0
            )
