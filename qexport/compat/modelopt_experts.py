"""One expert's share of a quantizer that ModelOpt gives a whole stack, as for GPT-OSS."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

_SHAPED_BY_THE_STACK = ("_block_reshape_size", "_original_shape", "_padding", "_slices")


def stack_axes(quantizer: Any) -> set[int] | None:
    """The axes of [experts, output, input] along which its amax varies. `None` if it has blocks."""
    axis = quantizer._axis
    if quantizer._block_sizes:
        return None
    return {each % 3 for each in ((axis,) if isinstance(axis, int) else axis or ())}


def expert_quantizer(quantizer: Any, expert: int, experts: int, inputs: int) -> Any:
    """Does to one matrix what `quantizer` does to it in the stack, under the amax of the moment."""
    share = object.__new__(type(quantizer))
    state = {key: it for key, it in vars(quantizer).items() if key not in _SHAPED_BY_THE_STACK}
    vars(share).update(state, _buffers=_Shares(quantizer, expert, experts))
    if axes := stack_axes(quantizer):
        has_amax = quantizer._dynamic or "_amax" in quantizer._buffers  # else a checkpoint's scales
        vars(share)["_axis"] = None if has_amax and axes == {0} else 0
    blocks = {axis: it for axis, it in (quantizer._block_sizes or {}).items() if it != "static"}
    if blocks == {-1: inputs} and quantizer._num_bits in (8, (4, 3), [4, 3]):
        vars(share).update(_block_sizes=None, _axis=0)  # engines have 8 bits by rows, not in groups
    return share


class _Shares(Mapping[str, Tensor | None]):
    """A view of each of the quantizer's buffers, whose first axis follows the experts."""

    def __init__(self, quantizer: Any, expert: int, experts: int) -> None:
        self._quantizer, self._expert, self._experts = quantizer, expert, experts

    def __getitem__(self, name: str) -> Tensor | None:
        value = self._quantizer._buffers[name]
        if value is None or value.ndim < 2:
            return value
        if value.ndim > 2:
            return value[self._expert % len(value)]  # the experts may all have one
        count = len(value) // self._experts  # ModelOpt lists the groups of a row one after another
        return value.narrow(0, self._expert * count, count) if count else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._quantizer._buffers)

    def __len__(self) -> int:
        return len(self._quantizer._buffers)
