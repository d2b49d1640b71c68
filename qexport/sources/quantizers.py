"""ModelOpt's quantizers. Only this file and `qexport.compat` use their private attributes."""

import contextlib
import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import repeat
from typing import Any

import torch
from modelopt.torch.quantization.calib import MaxCalibrator
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import SequentialQuantizer, TensorQuantizer
from torch import Tensor

from qexport.compat import modelopt as compat
from qexport.errors import UnsupportedError
from qexport.formats import FORMATS, WHOLE, Scheme, StoredScheme, codec
from qexport.formats.dtypes import dtype_name, dtype_named
from qexport.formats.nvfp4 import Nvfp4
from qexport.kernels.selfcheck import Reference

Quantizer = Any
"""A `TensorQuantizer`, or a `SequentialQuantizer` of them."""

BACKEND = "qexport"
GROUP_SIZE = "group_size"
"""In `backend_extra_args`: measure an amax per this many columns, or per token if it is 0."""
SCALE_FMT = "scale_fmt"
"""In `backend_extra_args`: a format's `scale_fmt`. ModelOpt has no setting for it."""

STORED = "stored"
"""In `backend_extra_args`: the scales are a checkpoint's. It has the fields of a `StoredScheme`."""
STORED_VERSION = 1
STORED_SCALE, DOUBLINGS = "_stored_scale", "_stored_doublings"
"""Such a quantizer's buffers: the bits of its block scales, which as integers no cast of the model
rounds, and for NVFP4 a copy of `StoredScheme.doublings`, so that a state dict is complete."""
_BITS = {2: torch.int16, 4: torch.int32}

ARITHMETIC: ContextVar[Callable[[Tensor, Quantizer], Tensor] | None] = ContextVar(
    "arithmetic", default=None
)
"""While set, `apply` and `reference` round with it, in place of a quantizer's backend."""

AMAX, GLOBAL_AMAX, PRE_QUANT_SCALE = "_amax", "_global_amax", "_pre_quant_scale"
LOW_RANK_A, LOW_RANK_B = "_svdquant_lora_a", "_svdquant_lora_b"

_PLAIN_FORMATS = {
    (it.num_bits, it.scale_fmt): it.name for it in FORMATS.values() if it.scale_bits is None
}
_MICROSCALED_FORMATS = {
    (it.num_bits, it.scale_bits): it.name for it in FORMATS.values() if it.scale_bits is not None
}
_PLACEHOLDERS: dict[object, torch.Size] = {}
SETTINGS = operator.itemgetter(
    "_disabled", "_if_quant", "_num_bits", "_axis", "_block_sizes", "_dynamic", "_narrow_range",
    "_unsigned", "_fake_quant", "_enable_pre_quant_scale", "_rotate", "_bias", "backend",
    "backend_extra_args", "_use_constant_amax",
)  # fmt: skip
"""Takes what a stage's arithmetic depends on from its `vars`."""


def is_quantizer(module: object) -> bool:
    return isinstance(module, TensorQuantizer | SequentialQuantizer)


def is_stage(module: object) -> bool:
    return isinstance(module, TensorQuantizer)


def is_enabled_stage(module: object) -> bool:
    """Whether it is one enabled quantizer, rather than a chain of them."""
    return isinstance(module, TensorQuantizer) and module.is_enabled


def stages(quantizer: Quantizer) -> list[Quantizer]:
    return list(quantizer) if isinstance(quantizer, SequentialQuantizer) else [quantizer]


def quantizes(quantizer: Quantizer) -> bool:
    return any(not stage._disabled and stage._if_quant for stage in stages(quantizer))


def rotates(quantizer: Quantizer) -> bool:
    return any(stage.rotate_is_enabled for stage in stages(quantizer))


def is_active(quantizer: Quantizer) -> bool:
    """Whether it does more than apply a pre-quant scale."""
    return quantizes(quantizer) or rotates(quantizer)


def changes_values(quantizer: Quantizer) -> bool:
    """A disabled quantizer still applies its pre-quant scale and its rotation."""
    if is_active(quantizer):
        return True
    return any(pre_quant_scale(stage) is not None for stage in stages(quantizer))


def is_real(quantizer: Quantizer) -> bool:
    """Whether it holds a compressed weight, as after `mtq.compress`."""
    return any(not stage._disabled and not stage._fake_quant for stage in stages(quantizer))


def stored_amax(quantizer: Quantizer) -> Tensor | None:
    """The static amax that the forward pass uses, or `None` if the quantizer is dynamic.

    For a `StoredScheme`, its block scales.
    """
    if STORED_SCALE in quantizer._buffers:
        dtype = dtype_named(quantizer.backend_extra_args[STORED]["dtype"])
        return quantizer._buffers[STORED_SCALE].view(dtype)
    if quantizer._use_constant_amax:
        return torch.tensor(torch.finfo(torch.float8_e4m3fn).max)
    return None if quantizer.is_mx_format else attribute(quantizer, AMAX)


def stored_scheme(quantizer: Quantizer) -> StoredScheme | None:
    """Set for one stage that rounds under a checkpoint's scales."""
    fields = _extra_args(quantizer).get(STORED) if is_stage(quantizer) else None
    if fields is None:
        return None
    if fields["version"] != STORED_VERSION:
        raise UnsupportedError("A newer release of qexport quantized this model. Upgrade qexport.")
    rows, cols = fields["block"]
    scales = tuple((first, scale) for first, scale in fields["tensor_scales"])
    rest = scales, fields["inverted"], fields["doublings"]
    return StoredScheme(fields["format"], (rows, cols), False, False, *rest)


def has_stored_scales(stage: Quantizer) -> bool:
    return STORED_SCALE in stage._buffers


def set_stored_scales(quantizer: Quantizer, scheme: StoredScheme, scales: Tensor) -> None:
    """The scheme is kept as plain data, which ModelOpt saves with the quantizer's settings."""
    fields = {
        "version": STORED_VERSION,
        "format": scheme.format,
        "block": list(scheme.block),
        "tensor_scales": [list(each) for each in scheme.tensor_scales],
        "inverted": scheme.inverted,
        "doublings": 0,
        "dtype": dtype_name(scales.dtype),
    }
    extra = {**_extra_args(quantizer), STORED: fields}
    quantizer.set_from_attribute_config({"backend": BACKEND, "backend_extra_args": extra})
    quantizer._buffers[STORED_SCALE] = scales.view(_BITS[scales.element_size()])
    if FORMATS[scheme.format].has_global_scale:
        quantizer._buffers[DOUBLINGS] = torch.zeros((), dtype=torch.int32, device=scales.device)
        set_doublings(quantizer, 0)


def set_doublings(quantizer: Quantizer, count: int) -> None:
    # New dicts, since those who watch for changes hold the old ones.
    extra = quantizer.backend_extra_args
    quantizer.backend_extra_args = {**extra, STORED: {**extra[STORED], "doublings": count}}
    quantizer._buffers[DOUBLINGS].fill_(count)
    if _after_load not in quantizer._load_state_dict_post_hooks.values():
        quantizer.register_load_state_dict_post_hook(_after_load)


def _after_load(quantizer: Quantizer, _: object) -> None:
    if (count := quantizer._buffers.get(DOUBLINGS)) is not None and not count.is_meta:
        set_doublings(quantizer, int(count))


def attribute(quantizer: Quantizer, name: str) -> Tensor | None:
    """A tensor of the quantizer's, detached. `name` is one of `attribute_names`."""
    if isinstance(quantizer, SequentialQuantizer):
        index, _, name = name.partition(".")
        return attribute(quantizer[int(index)], name) if name else None
    value = quantizer._buffers.get(name)
    if value is None:
        value = quantizer._parameters.get(name, quantizer.__dict__.get(name))
    if value is None and name in (LOW_RANK_A, LOW_RANK_B):
        # A quantizer with static blocks holds SVDQuant's factors outside its state dict.
        value = quantizer.__dict__.get(name.removeprefix("_"))
    return value.detach() if value is not None and value.requires_grad else value


def attribute_names(quantizer: Quantizer) -> list[str]:
    """The tensors that take part in its forward pass, named as in a state dict."""
    if isinstance(quantizer, SequentialQuantizer):
        return [f"{i}.{name}" for i, one in enumerate(quantizer) for name in attribute_names(one)]
    names = [
        name
        for name, value in (*quantizer._buffers.items(), *quantizer._parameters.items())
        if value is not None and name not in (STORED_SCALE, DOUBLINGS)
    ]
    if low_rank(quantizer) is not None:
        names += [name for name in (LOW_RANK_A, LOW_RANK_B) if name not in names]
    if not quantizer._enable_pre_quant_scale:
        names = [name for name in names if name != PRE_QUANT_SCALE]
    if not compat.is_nvfp4_static(quantizer) and not getattr(quantizer, "_lsq", False):
        # `Module.to` gives fused integer layers one, which they never read.
        names = [name for name in names if name != GLOBAL_AMAX]
    return names


def pre_quant_scale(quantizer: Quantizer) -> Tensor | None:
    first = stages(quantizer)[0]
    return attribute(first, PRE_QUANT_SCALE) if first._enable_pre_quant_scale else None


def low_rank(quantizer: Quantizer) -> tuple[Tensor, Tensor] | None:
    """SVDQuant's factors A and B. The layer adds `x @ A.T @ B.T` to its output."""
    a, b = attribute(quantizer, LOW_RANK_A), attribute(quantizer, LOW_RANK_B)
    return None if a is None or b is None else (a, b)


def weight_scheme(quantizer: Quantizer) -> Scheme | str:
    """What the quantizer does to a matrix, or why qexport's formats cannot say."""
    found = _format_and_block(quantizer)
    if isinstance(found, str):
        return found
    if pre_quant_scale(quantizer) is not None:
        return "it scales the weight before it quantizes it"
    if (stored := stored_scheme(quantizer)) is not None:
        return stored
    number, block = found
    if block is None:
        axis = quantizer._axis
        axes = {each % 2 for each in ((axis,) if isinstance(axis, int) else axis or ())}
        if 1 in axes:
            return "it has an amax per input column"
        block = (1, WHOLE) if axes else (WHOLE, WHOLE)
    return _scheme(quantizer, number, block)


def activation_scheme(quantizer: Quantizer) -> Scheme | None:
    """What the quantizer does to rows of tokens, after any pre-quant scale, if a format says."""
    found = _format_and_block(quantizer)
    if isinstance(found, str):
        return None
    number, block = found
    if block is None and quantizer._axis is not None:
        return None
    scheme = _scheme(quantizer, number, block or (WHOLE, WHOLE))
    stored = stored_amax(quantizer)
    by_position = stored is not None and stored.numel() > 1
    return None if by_position or scheme.granularity == "block" else scheme


def apply(quantizer: Quantizer, tensor: Tensor) -> Tensor:
    """What the trainer's forward pass makes of `tensor`. The quantizer is left as it was."""
    for stage in stages(quantizer):
        tensor = _forward(_shallow_copy(stage, tensor.device), tensor)
    return tensor


def reference(quantizer: Quantizer) -> Reference:
    """A function that applies the quantizer to a matrix of any shape, under a given amax."""
    return functools.partial(_apply_with_amax, quantizer)


def signature(quantizer: Quantizer) -> object:
    """A cheap value that changes when the quantizer's settings or set of attributes do."""
    state = quantizer.__dict__
    if "_disabled" not in state:
        return [signature(stage) for stage in quantizer]
    return SETTINGS(state), *state["_buffers"]


def set_attribute(quantizer: Quantizer, name: str, value: Tensor) -> None:
    if isinstance(quantizer, SequentialQuantizer):
        index, _, name = name.partition(".")
        quantizer = quantizer[int(index)]
    quantizer._buffers[name] = value


def pop_attribute(quantizer: Quantizer, name: str) -> Tensor:
    return quantizer._buffers.pop(name)


def switch_off(quantizer: Quantizer, keep_attrs: bool) -> None:
    """Make one stage pass values through. Kept low-rank factors still apply.

    In place, since some of ModelOpt's modules hold on to their quantizer objects.
    """
    state = quantizer.__dict__
    state.update(_disabled=True, _rotate=False)
    if not keep_attrs:
        state.update(_buffers={}, _parameters={})
    if pre_quant_scale(quantizer) is not None:
        state["_enable_pre_quant_scale"] = False


def has_format(quantizer: Quantizer) -> bool:
    """Whether it rounds to one of qexport's formats."""
    return quantizer._fake_quant and not isinstance(_format_and_block(quantizer), str)


def dynamic_group_size(quantizer: Quantizer) -> int | None:
    """For an activation quantizer that measures an amax per group, its size; per token, 0."""
    found = _format_and_block(quantizer)
    if isinstance(found, str) or not quantizer._fake_quant:
        return None
    number, block = found
    dynamic = quantizer._dynamic or (quantizer._block_sizes or {}).get("type") == "dynamic"
    by_rows = block is not None and block[0] == 1 and number in _PLAIN_FORMATS.values()
    return block[1] if block and dynamic and by_rows else None


def use_backend(quantizer: Quantizer, group_size: int | None = None) -> None:
    config: dict[str, Any] = {"backend": BACKEND}
    if group_size is not None:
        extra = {**_extra_args(quantizer), GROUP_SIZE: group_size}
        config |= {
            "backend_extra_args": extra,
            "type": "dynamic",
            "block_sizes": None,
            "axis": None,
        }
    quantizer.set_from_attribute_config(config)


def check_extra_args(quantizer: Quantizer) -> None:
    """Refuse settings for qexport's backend that it would ignore."""
    extra, found = _extra_args(quantizer), _format_and_block(quantizer)
    applied = None if isinstance(found, str) else FORMATS[found[0]].scale_fmt
    if extra.keys() - {GROUP_SIZE, SCALE_FMT, STORED} or extra.get(SCALE_FMT) != applied:
        raise UnsupportedError(
            f"qexport's backend cannot apply backend_extra_args={extra} to a quantizer with"
            f" num_bits={quantizer._num_bits}. It takes {{{SCALE_FMT}: ue8m0}}, for FP8 (e4m3)"
            " with no scale_bits, rotation or offset."
        )


def scale_fmt(quantizer: Quantizer) -> str | None:
    return _extra_args(quantizer).get(SCALE_FMT)


def rounded_amax(quantizer: Quantizer, amax: Tensor) -> Tensor:
    """`amax` as the quantizer's format rounds it."""
    found = _format_and_block(quantizer)
    return amax if isinstance(found, str) else FORMATS[found[0]].rounded_amax(amax)


def needs_backend(quantizer: Quantizer) -> bool:
    """Whether ModelOpt alone would compute something else."""
    return GROUP_SIZE in quantizer.backend_extra_args or STORED in quantizer.backend_extra_args


def loses_small_blocks(quantizer: Quantizer) -> bool:
    """Whether ModelOpt's own GPU kernel would turn its smallest blocks into zeros."""
    return compat.DROPS_SMALL_NVFP4_BLOCKS and _format_and_block(quantizer)[0] == Nvfp4.name


def passes_gradient(quantizer: Quantizer) -> bool:
    """Whether clipped values get a gradient too."""
    return quantizer._pass_through_bwd


def as_matrix(quantizer: Quantizer, inputs: Tensor) -> tuple[Tensor, Scheme, Tensor | None] | None:
    """What a backend is given, as a matrix with its scheme and static amax, if it has a scheme.

    ModelOpt has by then reshaped static blocks to `[blocks, size]` or `[down, rows, across, cols]`.
    """
    found = _format_and_block(quantizer)
    if isinstance(found, str) or inputs.ndim == 0 or not inputs.is_floating_point():
        return None
    number, block = found
    axis, shape = quantizer._axis, inputs.shape
    if (stored := stored_scheme(quantizer)) is not None:
        cols = shape[-2] * shape[-1] if stored.granularity == "block" else shape[-1]
        scales: Any = stored_amax(quantizer)
        return inputs.reshape(-1, cols), stored, scales.to(inputs.device)
    axes = sorted(each % inputs.ndim for each in ((axis,) if isinstance(axis, int) else axis or ()))
    if block is not None and (needs_backend(quantizer) or number not in _PLAIN_FORMATS.values()):
        cols = shape[-1]
    elif not axes:
        cols, block = shape[-1], (WHOLE, WHOLE)
    elif axes == list(range(len(axes))):
        cols, block = math.prod(shape[len(axes) :]), (1, WHOLE)
    elif axes == [0, 2] and inputs.ndim == 4:
        cols, block = shape[2] * shape[3], (shape[1], shape[3])
    else:
        return None
    amax = stored_amax(quantizer)
    amax = None if amax is None else amax.to(inputs.device)
    return inputs.reshape(-1, cols), _scheme(quantizer, number, block), amax


def without_backend(quantizer: Quantizer, inputs: Tensor) -> Tensor:
    """ModelOpt's own fake quantization of what a backend is given."""
    shallow = object.__new__(type(quantizer))
    shallow.__dict__.update(quantizer.__dict__, backend=None)
    if scale_fmt(quantizer) is not None:
        amax = rounded_amax(quantizer, shallow._get_amax(inputs))
        shallow.__dict__.update(_buffers={**quantizer._buffers, AMAX: amax})
    return shallow._fake_quantize(inputs)


def by_rows(quantizer: Quantizer, matrix: Tensor) -> Tensor:
    """ModelOpt's own fake quantization of a matrix, with an amax measured on each row."""
    shallow = object.__new__(type(quantizer))
    shallow.__dict__.update(quantizer.__dict__, _axis=(0,), _block_sizes=None, _buffers={})
    return without_backend(shallow, matrix)


def is_calibrating(quantizer: Quantizer) -> bool:
    return quantizer._if_calib


def calibrates(quantizer: Quantizer) -> bool:
    """Whether calibration gives it an amax."""
    fixed = compat.has_constant_amax(quantizer)
    learnt = quantizer.__dict__.get("_lsq", False)
    stored = STORED in (quantizer.backend_extra_args or ())
    return not (quantizer._dynamic or quantizer.is_mx_format or fixed or learnt or stored)


def fixed_amax(states: list[dict[str, Any]]) -> list[object]:
    """What else than `SETTINGS` decides `calibrates`, from the `vars` of many quantizers."""
    return [list(map(dict.get, states, repeat(key))) for key in ("_constant_amax", "_lsq")]


def config_calibrates(config: Any) -> bool:
    """`config` is the `cfg` of a recipe's rule."""
    quantizer = TensorQuantizer(QuantizerAttributeConfig(**config))
    return calibrates(quantizer) and dynamic_group_size(quantizer) is None


def measure(quantizer: Quantizer, tensor: Tensor) -> Tensor:
    """The amax that max calibration on `tensor` alone would give, NaN included."""
    shallow = _shallow_copy(quantizer, tensor.device)
    shallow.__dict__.update(_if_quant=True, _fake_quant=True)
    seen = []

    def note(inputs: Tensor) -> Tensor:
        seen.append(shallow._get_amax(inputs))
        return inputs

    shallow._buffers.pop(AMAX, None)
    shallow.__dict__["_fake_quantize"] = note
    shallow.forward(tensor)
    return seen[0]


def set_placeholder_amax(quantizer: Quantizer, weight: Tensor) -> None:
    """Give it a meta tensor shaped like the amax of the meta tensor `weight`."""
    key = (repr(signature(quantizer)), weight.shape, weight.dtype)
    if key not in _PLACEHOLDERS:  # operations on meta tensors are slow, and layers repeat
        _PLACEHOLDERS[key] = measure(quantizer, weight).shape
    integer = quantizer.is_static_block_quant and isinstance(quantizer._num_bits, int)
    dtype = torch.float32 if integer or compat.is_nvfp4_static(quantizer) else weight.dtype
    set_attribute(quantizer, AMAX, torch.empty(_PLACEHOLDERS[key], dtype=dtype, device="meta"))


def try_out(quantizer: Quantizer, tensor: Tensor) -> None:
    """Calibrate and run a copy of an uncalibrated quantizer, to see whether it raises."""
    trial = copy.deepcopy(quantizer)
    trial.__dict__.update(_calibrator=MaxCalibrator(axis=trial._axis), _bias=None)
    if compat.is_nvfp4_static(trial):
        trial.amax = measure(trial, tensor)
        compat.StaticBlockScaleQuantizer.from_tensor_quantizer(trial, tensor.abs().max())
    trial(tensor)


@contextlib.contextmanager
def calibrating_afresh(enabled: list[Quantizer]) -> Iterator[None]:
    """Make calibrators forget earlier data, and put back the flags that calibration sets."""
    flags = [(quantizer._if_quant, quantizer._if_calib) for quantizer in enabled]
    for quantizer in enabled:
        for calibrator in (quantizer._calibrator, quantizer._bias_calibrator):
            if calibrator is not None:
                calibrator.reset()
    try:
        yield
    finally:
        for quantizer, before in zip(enabled, flags, strict=True):
            quantizer._if_quant, quantizer._if_calib = before


def _format_and_block(quantizer: Quantizer) -> tuple[str, tuple[int, int] | None] | str:
    """The block is `None` where the quantizer has an axis instead."""
    if isinstance(quantizer, SequentialQuantizer):
        return "it chains several quantizers, as W4A8 does"
    bits = quantizer._num_bits
    bits = tuple(bits) if isinstance(bits, list) else bits
    blocks = quantizer._block_sizes or compat.consumed_block_sizes(quantizer) or {}
    causes = {
        f"it uses the backend {quantizer.backend!r}": quantizer.backend not in (None, BACKEND),
        "it rotates its input": quantizer.rotate_is_enabled,
        "it has an offset": quantizer._bias is not None,
        "it is unsigned": quantizer._unsigned,
        "it learns its scales": getattr(quantizer, "_lsq", False),
        "it is disabled": not quantizes(quantizer),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        return cause

    sizes = {axis: size for axis, size in blocks.items() if isinstance(axis, int)}
    extra = _extra_args(quantizer)
    if blocks.get("type") == "dynamic" and any(sizes.values()):
        number = _MICROSCALED_FORMATS.get((bits, tuple(blocks.get("scale_bits") or ())))
    else:
        number = (
            None if blocks.get("scale_bits") else _PLAIN_FORMATS.get((bits, extra.get(SCALE_FMT)))
        )
    if number is None:
        return f"no layout has its format (num_bits={bits}, block_sizes={blocks or None})"
    if GROUP_SIZE in extra:
        return number, (1, extra[GROUP_SIZE])
    if not sizes:
        return number, None
    by_side = {axis % 2: size for axis, size in sizes.items() if -2 <= axis < 2}
    if len(by_side) != len(sizes) or 1 not in by_side:
        return f"its blocks ({sizes}) do not run along the rows"
    return number, (by_side.get(0, 1) or WHOLE, by_side[1] or WHOLE)


def _extra_args(quantizer: Quantizer) -> dict[str, Any]:
    """Those of qexport's backend."""
    return (quantizer.backend == BACKEND and quantizer.backend_extra_args) or {}


def _scheme(quantizer: Quantizer, number: str, block: tuple[int, int]) -> Scheme:
    narrow = FORMATS[number].is_integer and bool(quantizer._narrow_range)
    return Scheme(number, block, dynamic=stored_amax(quantizer) is None, narrow=narrow)


def _shallow_copy(quantizer: Quantizer, device: torch.device) -> Quantizer:
    """Shares the quantizer's tensors. A forward pass on it leaves the quantizer as it was."""
    shallow = object.__new__(type(quantizer))
    shallow.__dict__.update(quantizer.__dict__, _if_calib=False)
    shallow.__dict__["_calibrator"] = copy.copy(quantizer.__dict__.get("_calibrator"))
    shallow.__dict__["_buffers"] = {
        name: value if value is None else value.to(device)
        for name, value in quantizer._buffers.items()
    }
    return shallow


def _forward(shallow: Quantizer, tensor: Tensor) -> Tensor:
    if (arithmetic := ARITHMETIC.get()) is not None and shallow.backend in (None, BACKEND):

        def once(inputs: Tensor) -> Tensor:
            del shallow.__dict__["_fake_quantize"]
            return arithmetic(inputs, shallow)

        shallow.__dict__["_fake_quantize"] = once
        return shallow.forward(tensor)
    if shallow.backend is None and not tensor.is_cuda and not shallow._disabled:
        scheme = weight_scheme(shallow)
        if isinstance(scheme, Scheme) and scheme.format in _MICROSCALED_FORMATS.values():
            if loses_small_blocks(shallow):
                raise UnsupportedError(
                    "ModelOpt before 0.48 rounds small NVFP4 blocks in a way that only its GPU"
                    " kernel repeats, and the weights are on the CPU. Move them to the GPU,"
                    " quantize with qexport.quantize, or install 'nvidia-modelopt>=0.48'."
                )
            # ModelOpt has these formats on CUDA only, and a trainer may offload its weights.
            folded = codec.fold(tensor.reshape(-1, tensor.shape[-1]), scheme, stored_amax(shallow))
            return folded.to(tensor.dtype).reshape(tensor.shape)
    return shallow.forward(tensor)


def _apply_with_amax(quantizer: Quantizer, matrix: Tensor, amax: Tensor | None) -> Tensor:
    shallow, scheme = _shallow_copy(quantizer, matrix.device), weight_scheme(quantizer)
    assert isinstance(scheme, Scheme)
    for cached in ("_block_reshape_size", "_original_shape", "_padding", "_slices"):
        shallow.__dict__.pop(cached, None)
    shallow._buffers.pop(AMAX, None)
    if amax is not None:
        down, across = scheme.grid(*matrix.shape)
        shape = (down, 1, across, 1) if scheme.granularity == "block" else (-1, 1)
        shallow._buffers[AMAX] = amax.reshape(() if amax.numel() == 1 else shape)
    return _forward(shallow, matrix)
