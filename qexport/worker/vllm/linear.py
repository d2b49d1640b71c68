"""Reads a linear layer through its own kernel, whatever layout that keeps its weight in.

A row that is zero but for one value gives one column of the weight, with no sum to round.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.parameter import ModelWeightParameter

from qexport.formats import Scheme, codec
from qexport.wire.comparison import PIECE, Gap, Reading
from qexport.worker.vllm.placement import Place, UnreadableLayerError

_MOST_ROWS, _LARGE_INPUT = 256, 2.0**10
_BELOW, _BEYOND = 2.0**-4, 2.0**3
"""Of a static amax. Powers of two, so that a float format holds the first exactly."""
_FP32_ROUNDING, _SHOWS_IN_OUTPUTS = 2.0**-20, 2.0**-6


class Sent(NamedTuple):
    """What the plan says of a weight's layer.

    Attributes:
        inputs: How the engine's own kernel should quantize its inputs, under a static `amax`
            that the plan calls `amax_name`.
        scale: The one scale of the whole weight, or its inverse, if it has one.
    """

    name: str
    packed: bool
    inputs: Scheme | None = None
    amax: Tensor | None = None
    amax_name: str = ""
    scheme: Scheme | None = None
    scale: float | None = None

    @property
    def level(self) -> float:
        """An input that is not clipped."""
        return 1.0 if self.amax is None else float(self.amax) * _BELOW

    def quantized(self, rows: Tensor) -> Tensor:
        """In fp32."""
        if self.inputs is None:
            return rows.float()
        amax = None if self.amax is None else self.amax.to(rows.device)
        return codec.fold(rows, self.inputs, amax)


def local_weight(place: Place) -> Tensor:
    """This rank's matrix for the whole layer. The rows of layers fused with this one are NaN."""
    layer, loaded = place.layer, place.loaded
    cols = getattr(layer, "input_size_per_partition", layer.input_size)
    rows = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
    data = loaded.new_full((rows, cols), torch.nan)
    parameter = ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=None)
    parameter.tp_rank, parameter.tp_size = layer.tp_rank, layer.tp_size
    return place.load_into(parameter)


def read_linear(layer: Any, sent: Sent, weight: Tensor, device: torch.device) -> Iterator[Reading]:
    """`weight` is what the layer's first outputs should multiply by, with NaN for rows to skip."""
    rows = (~weight[:, 0].isnan()).nonzero().flatten()
    if not len(rows):
        return
    width, dtype = weight.shape[1], _input_dtype(layer, sent)
    step = max(1, min(_MOST_ROWS, PIECE // max(weight.shape)))

    def columns(first: int, value: float) -> Tensor:
        """[columns, rows]: the weight from column `first` on, times the quantized `value`."""
        inputs = torch.zeros(min(step, width - first), width, dtype=dtype, device=device)
        inputs.diagonal(first).fill_(value)
        return _multiply(layer, inputs, sent.packed)[:, rows.to(device)].float()

    def quantized(value: float) -> float:
        return float(sent.quantized(torch.full((1, 1), value, dtype=dtype)))

    level, gap = quantized(sent.level), _gap(dtype, sent.packed, overall=True)
    for first in range(0, width, step):
        gap.add(columns(first, sent.level), weight[rows, first : first + step].T * level)
    found = gap.reading(sent.name, "kernel")
    if not found.wrong_values and (off := _scale_error(layer, sent)):
        found = found._replace(wrong_values=found.elements, detail=f"its scale is off by {off:.2g}")
    yield found

    if sent.amax is not None:  # it shows in where an input is clipped
        beyond = min(float(sent.amax) * _BEYOND, torch.finfo(dtype).max)
        expected = columns(0, sent.level) * (quantized(beyond) / level)
        gap = _gap(dtype, sent.packed, _BEYOND / _BELOW).add(columns(0, beyond), expected)
        found = gap.reading(sent.amax_name, "kernel")
        detail = found.detail and f"an input beyond it is taken for {found.detail}"
        yield found._replace(elements=1, wrong_values=min(1, found.wrong_values), detail=detail)


def first_columns(layer: Any, count: int, device: torch.device) -> Tensor:
    """[rows, count] of this rank's weight, up to the factor by which its kernel rounds a 1."""
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    inputs = torch.eye(count, width, dtype=layer.params_dtype, device=device)
    outputs = _multiply(layer, inputs, packed=False)
    if not outputs.any():  # INT8 under a large static amax
        outputs = _multiply(layer, inputs * _LARGE_INPUT, packed=False)
    return outputs.T


def read_absorbed(attention: Any, sent: Sent, weight: Tensor) -> Reading:
    """While it decodes, MLA multiplies by its own copies of `kv_b_proj`.

    W_UK_T: [heads, key, latent]. W_UV: [heads, latent, value].
    """
    keys, values = getattr(attention, "W_UK_T", None), getattr(attention, "W_UV", None)
    if not isinstance(keys, Tensor) or not isinstance(values, Tensor):
        return Reading(sent.name, "none", detail="the attention keeps a repacked copy of it")
    held = torch.cat([keys, values.mT], dim=1).flatten(0, 1)
    return _gap(held.dtype, sent.packed).add(held, weight).reading(sent.name, "tensor")


def _scale_error(layer: Any, sent: Sent) -> float:
    """A difference in the layer's one scale that is too small to show in a kernel's outputs.

    Kernels may keep it inverted, or times a power of two. One that keeps it far from any of those,
    or in 16 bits, is judged by its outputs alone.
    """
    held = getattr(layer, "weight_global_scale", getattr(layer, "weight_scale", None))
    if not sent.scale or not isinstance(held, Tensor) or held.dtype != torch.float32:
        return 0.0
    held = held.detach().flatten().cpu().double()
    powers = torch.cat([held / sent.scale, held * sent.scale]).log2()
    error = min((torch.exp2(powers - powers.round()) - 1).abs().tolist(), default=0.0)
    return error if _FP32_ROUNDING < error < _SHOWS_IN_OUTPUTS else 0.0


def _multiply(layer: Any, inputs: Tensor, packed: bool) -> Tensor:
    method = layer.quant_method
    # Not the instance's for a folded weight: that is the plugin's, and quantizes the inputs first.
    apply = method.apply if packed else type(method).apply.__get__(method)
    outputs = apply(layer, inputs, None)
    if not isinstance(outputs, Tensor):
        raise UnreadableLayerError("its kernel returns no plain tensor")
    return outputs


def _input_dtype(layer: Any, sent: Sent) -> torch.dtype:
    weight = getattr(layer, "weight", None)
    plain = not sent.packed and weight is not None and weight.dtype.itemsize > 1
    return weight.dtype if plain and weight is not None else layer.params_dtype


def _gap(dtype: torch.dtype, packed: bool, gain: float = 1.0, *, overall: bool = False) -> Gap:
    """A kernel may round a scale, a global scale, a weight and its result, and flush to zero.

    Args:
        overall: Hold the whole matrix to half of that, since not all of them round one way.
    """
    number = torch.finfo(dtype)
    if not packed:
        return Gap(absolute=0.0 if dtype == torch.float16 else number.tiny)
    smallest = number.tiny * (number.eps if dtype == torch.float16 else 1)
    relative = max(2 * number.eps, 2.0**-18)
    return Gap(relative, 2 * smallest * gain, relative / 2 if overall else None)
