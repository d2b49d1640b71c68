"""Humming, which vLLM 0.35 prefers to Marlin on Hopper, with stand-ins for its compiled code."""

import contextlib
import functools
import sys
import types
from unittest import mock

import torch
from pretend_gpu import Library, shuffled


def repack_weight(inputs, weight_bits, activation_bits, use_packed_k_layout=False, **_):
    depth = 64 if use_packed_k_layout else 256 // activation_bits
    return shuffled(inputs).view(
        *inputs.shape[:-2], inputs.shape[-1] * 32 // weight_bits // depth, -1
    )


def convert_weight(words, source, target, inplace=False, check_only=False):
    """From offset codes of 4 bits to sign and magnitude, which has no -8."""
    assert (source, target) == ("uint4", "float4e0m3")
    levels = torch.stack([(words >> shift & 15) - 8 for shift in range(0, 32, 4)])
    if check_only:
        return (levels > -8).all()
    codes = levels.abs() | (levels < 0) * 8
    return sum(codes[index] << 4 * index for index in range(8)).int()


@functools.cache
def _load():
    ops = sys.modules["humming.ops"] = Library("humming.ops")
    ops.repack_weight, ops.convert_weight = repack_weight, convert_weight
    ops.process_mxfp4_w4a8_weight = shuffled
    import humming.config.config
    import humming.device
    import humming.transform
    import humming.tune

    humming.ops = ops
    hopper = types.SimpleNamespace(
        sm_version=90,
        sm_major=9,
        sm_minor=0,
        sm_count=132,
        is_ppu=False,
        index=0,
        name="NVIDIA H100",
    )
    humming.device.current_device._value = hopper
    humming.transform.DeviceInfo = humming.config.config.DeviceInfo = lambda *_: hopper
    humming.config.config._cuda_compiler_version = lambda _: (13, 0)
    humming.tune.get_heuristics_config = lambda **_: []  # tile sizes
    return humming


@contextlib.contextmanager
def installed(libraries):
    """Outside of this, vLLM finds no Humming."""
    from vllm.utils.import_utils import _has_module

    del sys.modules["humming"]
    sys.path.append(libraries)
    try:
        sys.modules["humming"] = _load()
        _has_module.cache_clear()
        with mock.patch("torch.cuda.device", contextlib.nullcontext):
            yield
    finally:
        sys.modules["humming"] = None
        sys.path.remove(libraries)
        _has_module.cache_clear()
