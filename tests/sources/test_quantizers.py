import itertools
import json

import pytest
import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.model_calib import max_calibrate
from modelopt.torch.quantization.nn import SequentialQuantizer, TensorQuantizer

from qexport.formats import Scheme, codec
from qexport.sources import quantizer_settings, quantizers
from qexport.training import backend
from tests.support.numbers import SCHEMES, awkward, calibrated_amax, same_bits
from tests.support.quantizers import modelopt_quantizer

MATRIX = awkward(130, 160, torch.bfloat16)


def quantizer(**config):
    return TensorQuantizer(QuantizerAttributeConfig(**config))


# ModelOpt's own quantizer cannot say that its scales are powers of two. See `test_ue8m0.py`.
@pytest.mark.parametrize("scheme", [it for it in SCHEMES if it.format != "fp8_ue8m0"], ids=str)
def test_a_scheme_is_read_back_before_and_after_a_forward_pass(scheme):
    amax = calibrated_amax(MATRIX, scheme, 0.8)
    each = modelopt_quantizer(scheme, amax)
    assert quantizers.weight_scheme(each) == scheme
    before = dict(vars(each))
    expected = codec.fold(MATRIX, scheme, amax).bfloat16()
    assert same_bits(quantizers.apply(each, MATRIX), expected)
    assert vars(each) == before

    backend.install(each, MATRIX.device, is_weight=True)
    assert same_bits(each(MATRIX), expected)
    assert quantizers.weight_scheme(each) == scheme
    other = awkward(256, 256, torch.bfloat16, seed=1)
    amax = calibrated_amax(other, scheme)
    assert same_bits(
        quantizers.reference(each)(other, amax), codec.fold(other, scheme, amax).bfloat16()
    )


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"axis": 1}, "per input column"),
        ({"unsigned": True}, "unsigned"),
        ({"num_bits": 6}, "no layout has its format"),
        ({"rotate": True}, "rotates"),
        ({"block_sizes": {-2: 32}}, "do not run along the rows"),
        ({"backend": "other"}, "backend 'other'"),
        ({"enable": False}, "disabled"),
    ],
)
def test_what_has_no_scheme_says_why(config, reason):
    assert reason in quantizers.weight_scheme(quantizer(**config))


@pytest.mark.parametrize(
    "config",
    [
        {"axis": None},
        {"axis": 1},
        {"block_sizes": {-1: None}},
        {"block_sizes": {-1: 128}},
        {"block_sizes": {-1: 128, -2: 128}},
    ],
    ids=str,
)
def test_measure_is_a_max_calibration_that_leaves_no_trace(config):
    each = quantizer(**config)
    each.pre_quant_scale = torch.linspace(1, 2, 160).bfloat16()
    max_calibrate(each, lambda each: each(MATRIX))
    expected = each.amax.clone()
    assert torch.equal(quantizers.measure(each, MATRIX / 2).float(), expected.float() / 2)
    assert torch.equal(each.amax, expected)


def test_settings_survive_json():
    per_token = quantizer(num_bits=(4, 3), type="dynamic", block_sizes={-1: None})
    backend.install(per_token, MATRIX.device, is_weight=False)
    assert quantizers.activation_scheme(per_token) == Scheme("fp8", (1, 0), dynamic=True)
    chained = SequentialQuantizer(
        quantizer(num_bits=4, block_sizes={-1: 32}), quantizer(num_bits=(4, 3))
    )
    for each in (per_token, chained, quantizer(block_sizes={-1: None}, narrow_range=True)):
        expected = each(MATRIX)
        again = quantizer_settings.from_settings(
            json.loads(json.dumps(quantizer_settings.settings(each)))
        )
        assert same_bits(again(MATRIX), expected)


def test_a_signature_follows_settings_and_attributes_but_not_values():
    each = quantizer()
    signatures = [quantizers.signature(each)]
    for change in (
        lambda: setattr(each, "amax", 1.0),
        lambda: setattr(each, "amax", 2.0),
        each.disable,
    ):
        change()
        signatures.append(quantizers.signature(each))
    assert [a == b for a, b in itertools.pairwise(signatures)] == [False, True, False]
