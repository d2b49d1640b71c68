"""Block FP8 with power-of-two scales. The oracle is ModelOpt's FP8 under an amax rounded here."""

import copy

import modelopt.torch.opt as mto
import pytest
import torch

import qexport
from qexport.formats import Scheme
from tests.support.exports import logits, quantized, rule, trained_weights
from tests.support.models import tiny, tokens, train
from tests.support.numbers import awkward, calibrated_amax
from tests.support.quantizers import modelopt_quantizer, power_of_two_amax

RECIPE = "fp8_block_ue8m0"
BLOCKS, GROUPS = Scheme("fp8_ue8m0", (128, 128)), Scheme("fp8_ue8m0", (1, 128))


def by_modelopt(matrix, scheme):
    return modelopt_quantizer(scheme, calibrated_amax(matrix, scheme))(matrix)


def assert_exact(model):
    masters = dict(model.named_parameters())
    trained = trained_weights(model)
    export = qexport.export_for_rollout(model, layout="fp8")
    tensors = dict(export)
    assert len(trained) == 14
    for name, weight in trained.items():
        assert torch.equal(weight, by_modelopt(masters[name].detach(), BLOCKS)), name
        scales = tensors[f"{name}_scale_inv"]
        assert (torch.frexp(scales).mantissa == 0.5).all(), name
        wide = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight)]
        assert torch.equal(tensors[name].float() * wide, weight.float()), name
    assert export.config["quantization_config"]["scale_fmt"] == "ue8m0"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_it_trains_with_such_scales_and_recalibrate_keeps_them(dtype):
    model = quantized(RECIPE, dtype=dtype)
    assert_exact(model)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data[:128] *= 3
    mlp.down_proj.weight.data[:, :128] *= 1e-5  # below DeepGEMM's smallest amax
    assert_exact(qexport.recalibrate(model))
    stored = mlp.up_proj.weight_quantizer.amax.float()
    assert torch.equal(stored, power_of_two_amax(stored))


def test_a_checkpoint_that_was_trained_with_free_scales_resumes_with_powers_of_two():
    earlier = qexport.recalibrate(train(quantized("fp8_block")))
    model = quantized(RECIPE)
    model.load_state_dict(earlier.state_dict())
    assert_exact(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_activations_get_such_scales_too(dtype):
    quantizer = quantized(RECIPE).model.layers[0].mlp.down_proj.input_quantizer
    for shape in ((2, 20), (7,)):
        inputs = awkward(torch.Size(shape).numel(), 256, dtype, size=30.0)
        found = quantizer(inputs.view(*shape, 256))
        assert torch.equal(found.view(inputs.shape), by_modelopt(inputs, GROUPS))


def test_modelopt_saves_and_restores_it(tmp_path):
    model = quantized(RECIPE)
    mto.save(model, tmp_path / "saved.pt")
    restored = mto.restore(tiny(seed=1), tmp_path / "saved.pt")
    assert torch.equal(logits(restored), logits(model))
    assert not torch.equal(logits(restored), logits(quantized("fp8_block")))
    assert_exact(qexport.recalibrate(restored))


@pytest.mark.parametrize(
    ("bits", "extra"),
    [(8, {"scale_fmt": "ue8m0"}), ((4, 3), {"scale_fmt": "e8m0"}), ((4, 3), {"fmt": "ue8m0"})],
)
def test_a_setting_that_would_be_ignored_is_refused(bits, extra):
    settings = {"num_bits": bits, "backend": "qexport", "backend_extra_args": copy.copy(extra)}
    rules = [rule("*"), rule("*q_proj.weight_quantizer", **settings)]
    with pytest.raises(qexport.UnsupportedError, match="scale_fmt: ue8m0"):
        qexport.quantize(tiny(), {"quant_cfg": rules, "algorithm": "max"}, calibration=tokens())
