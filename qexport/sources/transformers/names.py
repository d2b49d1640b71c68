"""Where each tensor of a model's checkpoint lies in the model, by Transformers' own rules.

The rules are run once on tensors without storage. Most give views, which are then taken of the
real tensors at no cost.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion

from qexport.sources.walk import Param, QuantizerRef, join, was_conv1d


class StridedView(NamedTuple):
    """The arguments of `as_strided`, for a contiguous tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


class RowSpan(NamedTuple):
    """Whole rows of a tensor, or of one matrix of a stack."""

    expert: int | None
    first: int
    last: int


@dataclass(frozen=True, slots=True)
class CheckpointTensor:
    """One tensor of the checkpoint.

    Attributes:
        view: Where it lies in its one source. `None` if it is computed, as by concatenation.
        span: The same, if the view is a run of rows.
    """

    name: str
    shape: tuple[int, ...]
    sources: tuple[Param, ...]
    view: StridedView | None
    span: RowSpan | None

    @property
    def is_whole(self) -> bool:
        return self.span is not None and self.shape == self.sources[0].shape

    def extract(self, model: Any, values: Callable[[Param], Tensor]) -> Tensor:
        """The piece, from a tensor for each source."""
        if self.view is not None:
            return self.view.of(values(self.sources[0]))
        state = {source.name: _as_saved(source, values(source)) for source in self.sources}
        return revert_weight_conversion(model, state)[self.name]

    def quantizer_name(self, site: QuantizerRef) -> str:
        """The engine's name for a quantizer of a source."""
        module, _, leaf = self.name.rpartition(".")
        source = self.sources[0]
        if len(self.sources) > 1:
            return site.name
        if leaf == "weight":
            return join(module, "input_quantizer" if site is source.inputs else "weight_quantizer")
        if self.shape and math.prod(self.shape) < math.prod(source.shape):
            return f"{self.name}_{'input' if site is source.inputs else 'weight'}_quantizer"
        return join(module, site.name.removeprefix(source.name.rpartition(".")[0] + "."))


def checkpoint_tensors(model: Any, stored: list[Param]) -> list[CheckpointTensor]:
    """The checkpoint's tensors, in the order of `stored`."""
    with torch.inference_mode(False), torch.no_grad():
        blanks = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in stored]
        tracer = _Tracer(blanks)
        with tracer:
            state = {s.name: _as_saved(s, blank) for s, blank in zip(stored, blanks, strict=True)}
            saved = revert_weight_conversion(model, state)
    found = []
    for name, tensor in saved.items():
        indices = sorted(tracer.sources[id(tensor)])
        sources, shape = tuple(stored[i] for i in indices), tuple(tensor.shape)
        view = span = None
        if (tensor if tensor._base is None else tensor._base) is blanks[indices[0]]:
            view = StridedView(shape, tensor.stride(), int(tensor.storage_offset()))
            span = _span(view, sources[0].shape) if tensor.is_contiguous() else None
        found.append(
            (
                (indices[0], view.offset if view else 0),
                CheckpointTensor(name, shape, sources, view, span),
            )
        )
    return [piece for _, piece in sorted(found, key=lambda pair: pair[0])]


def module_renames(found: list[CheckpointTensor]) -> dict[str, str]:
    """The checkpoint's name for each module that it calls otherwise."""
    renames: dict[str, str] = {}
    for piece in found:
        own, saved = piece.sources[0].name.split("."), piece.name.split(".")
        while piece.is_whole and own != saved and min(len(own), len(saved)) > 1:
            if own.pop() != saved.pop():
                break
            renames.setdefault(".".join(own), ".".join(saved))
    return renames


class _Tracer(TorchFunctionMode):
    """Notes which inputs each tensor comes from, and keeps views from being copied."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.sources = {id(tensor): frozenset([index]) for index, tensor in enumerate(inputs)}
        self._alive: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.contiguous, Tensor.clone, torch.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if outputs:
            known = (self.sources.get(id(leaf), ()) for leaf in tree_leaves((args, kwargs)))
            origins: frozenset[int] = frozenset().union(*known)
            self.sources.update((id(tensor), origins) for tensor in outputs)
            self._alive += outputs
        return result


def _as_saved(stored: Param, tensor: Tensor) -> Tensor:
    return tensor.t() if stored.attr == "weight" and was_conv1d(stored.module) else tensor


def _span(view: StridedView, whole: tuple[int, ...]) -> RowSpan | None:
    if view.shape == whole:
        return RowSpan(None, 0, whole[0] if whole else 0)
    if len(view.shape) != 2 or len(whole) not in (2, 3) or view.shape[1] != whole[-1]:
        return None
    row, within = divmod(view.offset, whole[-1])
    expert, first = divmod(row, whole[-2])
    if within or first + view.shape[0] > whole[-2]:
        return None
    return RowSpan(expert if len(whole) == 3 else None, first, first + view.shape[0])
