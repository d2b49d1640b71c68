"""What an engine says when it compares an export with what it holds."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from qexport.wire.bucket import Bucket
from qexport.wire.plan import Plan, Role

Method = Literal["tensor", "kernel", "outputs", "none"]
"""How an engine's layer was read, from the closest look to none."""

METHODS: dict[Method, str] = {
    "tensor": "read from its tensors",
    "kernel": "read by one-hot inputs to its kernels",
    "outputs": "compared by their outputs only",
    "none": "not checked",
}
PIECE = 1 << 22
"""Elements to compare at once, since an engine has little memory to spare."""


class Reading(NamedTuple):
    """What one worker found for one tensor of the checkpoint.

    Attributes:
        elements: Those that it holds.
        detail: How they differ, or why they could not be checked.
    """

    name: str
    method: Method
    elements: int = 0
    wrong_values: int = 0
    detail: str = ""


Readings = dict[str, list[Reading]]
"""By replica. A tensor has one for each worker that holds some of it."""


@runtime_checkable
class Comparable(Protocol):
    """An engine that can be read."""

    def comparing(
        self, plan: Plan, timeout: float, readings: Readings
    ) -> AbstractContextManager[Callable[[Bucket], None]]:
        """Gives a function to call with every bucket. `readings` is whole after the block."""


def by_weight(plan: Plan, tensors: Mapping[str, Tensor]) -> dict[str, dict[Role, Tensor]]:
    """A bucket's tensors as `decode_weight` takes them, without those that no engine holds."""
    weights: dict[str, dict[Role, Tensor]] = {}
    for name, tensor in tensors.items():
        if (spec := plan.by_name[name]).role != "baked":
            weights.setdefault(spec.weight, {})[spec.role] = tensor
    return weights


class Gap:
    """Sums up how an engine's values differ from an export's, a piece at a time.

    Args:
        relative: The share of a value by which rounding may move it.
        absolute: What rounding may move any value by.
        overall: The share of the norm by which it may move them all, if that is less.
    """

    def __init__(
        self, relative: float = 0.0, absolute: float = 0.0, overall: float | None = None
    ) -> None:
        self._relative, self._absolute, self._overall = relative, absolute, overall
        self._elements, self._sums = 0, torch.zeros(4, dtype=torch.float64)

    def add(self, held: Tensor, sent: Tensor) -> "Gap":
        wide = torch.float32 if sent.is_floating_point() else torch.float64
        held, sent = held.to(wide), sent.to(held.device, wide)
        apart = torch.where(held == sent, 0, held - sent)  # a mask's infinities are equal
        sent = sent.nan_to_num(posinf=0, neginf=0)
        wrong = ~(apart.abs() <= sent.abs() * self._relative + self._absolute)
        terms = (wrong, apart.square(), sent.square(), apart * sent)
        self._sums += torch.stack([each.sum().double() for each in terms]).cpu()
        self._elements += sent.numel()
        return self

    @property
    def error(self) -> float:
        """The norm of the difference, over that of the export's values."""
        _, apart, sent, _ = self._sums
        return float((apart / sent).sqrt()) if apart else 0.0

    def reading(self, name: str, method: Method) -> Reading:
        wrong, apart, sent, along = self._sums
        if not wrong and self._overall is not None:
            allowed = sent.sqrt() * self._overall + self._absolute * self._elements**0.5
            wrong = (apart.sqrt() > allowed) * self._elements
        if not wrong:
            return Reading(name, method, self._elements)
        detail = f"off by {self.error:.2%} of its norm"
        if along.square() > 0.9 * apart * sent:
            detail = f"{float(1 + along / sent):.4g} times the export's"
        return Reading(name, method, self._elements, int(wrong), detail)


def compare_exactly(name: str, held: Tensor, sent: Tensor) -> Reading:
    if held.numel() != sent.numel():
        return Reading(name, "tensor", sent.numel(), sent.numel(), "it has another shape")
    gap = Gap()
    for pair in zip(*(each.reshape(-1).split(PIECE) for each in (held, sent)), strict=True):
        gap.add(*pair)
    return gap.reading(name, "tensor")
