"""Where each tensor of a model's checkpoint lies in the model, by Transformers' own rules.

The rules are run once on tensors without storage. Most give views, which are then taken of the
real tensors at no cost.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion

from qexport.compat.dequantized import forget_dequantizing
from qexport.layouts.transposed import is_transposed_stack
from qexport.sources.transformers.spelling import names_among, true_names
from qexport.sources.transformers.stacks import ExpertStack, stack_of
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
    """Whole rows of a tensor, or of one matrix of a stack.

    Attributes:
        transposed: They are rows of that matrix's transpose.
    """

    expert: int | None
    first: int
    last: int
    transposed: bool = False


@dataclass(frozen=True, slots=True)
class CheckpointTensor:
    """One tensor of the checkpoint.

    Attributes:
        params: The model's tensors that it is made from.
        view: Where it lies in the only one of those. `None` if it is computed, as by concatenation.
        span: The same, if the view is a run of rows.
        reverted_name: What Transformers would save it as, which may be a mistake.
    """

    name: str
    shape: tuple[int, ...]
    params: tuple[Param, ...]
    view: StridedView | None
    span: RowSpan | None
    reverted_name: str

    @property
    def is_whole(self) -> bool:
        return self.span is not None and self.shape == self.params[0].shape

    def extract(self, model: Any, values: Callable[[Param], Tensor]) -> Tensor:
        """Its values, given those of each of `params`."""
        if self.view is not None:
            return self.view.of(values(self.params[0]))
        state = {param.name: _as_saved(param, values(param)) for param in self.params}
        return _reverted(model, state)[self.reverted_name]

    def quantizer_name(self, ref: QuantizerRef) -> str:
        """The engine's name for a quantizer of one of `params`."""
        module, _, leaf = self.name.rpartition(".")
        param = self.params[0]
        if len(self.params) > 1:
            return ref.name
        if leaf == "weight" and len(self.shape) == 3 and param.stacked and ref.is_weight:
            return join(module, f"weight_quantizers.{ref.attr}")
        if leaf == "weight":
            return join(module, "input_quantizer" if ref is param.input_ref else "weight_quantizer")
        if self.shape and math.prod(self.shape) < math.prod(param.shape):
            return f"{self.name}_{'input' if ref is param.input_ref else 'weight'}_quantizer"
        return join(module, ref.name.removeprefix(param.name.rpartition(".")[0] + "."))


def checkpoint_tensors(
    model: Any, params: list[Param], known: Collection[str] | None = None, per_expert: bool = False
) -> list[CheckpointTensor]:
    """The checkpoint's tensors, in the order of `params`.

    Args:
        known: The names of an export that the model is to load. By default, the maker's are used.
        per_expert: Name each expert's matrices as quantized releases do, also where the
            checkpoint keeps them stacked. Otherwise that is done where `known` has such names.
    """
    forget_dequantizing(model)
    with torch.inference_mode(False), torch.no_grad():
        blanks = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in params]
        tracer = _Tracer(blanks)
        with tracer:
            state = {s.name: _as_saved(s, blank) for s, blank in zip(params, blanks, strict=True)}
            saved = _reverted(model, state)
    names = true_names(model, saved) if known is None else names_among(model, saved, known)
    found = []
    for name, tensor in saved.items():
        indices = sorted(tracer.sources[id(tensor)])
        origins, shape = tuple(params[i] for i in indices), tuple(tensor.shape)
        view = span = None
        base = tensor._base  # noqa: SLF001
        if (tensor if base is None else base) is blanks[indices[0]]:
            view = StridedView(shape, tensor.stride(), int(tensor.storage_offset()))
            span = _span(view, origins[0].shape) if tensor.is_contiguous() else None
        found.append(
            (
                (indices[0], view.offset if view else 0),
                CheckpointTensor(names[name], shape, origins, view, span, name),
            )
        )
    tensors = [each for _, each in sorted(found, key=lambda pair: pair[0])]
    return _unstacked(tensors, None if per_expert else set(known or ()))


def as_engines_read(model: Any, saved: CheckpointTensor) -> CheckpointTensor:
    """Transposed, if it is a stack that its maker stores so and Transformers would not.

    Transformers goes by the shape when it loads one, so a square one stays as it was read.
    """
    if len(saved.shape) != 3 or saved.shape[1] == saved.shape[2] or not saved.is_whole:
        return saved
    if not is_transposed_stack(saved.name, {"model_type": model.config.model_type}):
        return saved
    experts, rows, cols = saved.shape
    view = StridedView((experts, cols, rows), (rows * cols, 1, cols), 0)
    return replace(saved, shape=view.shape, view=view, span=None)


def as_linear(saved: CheckpointTensor) -> CheckpointTensor:
    """The [output, input] matrix that ModelOpt has made of a `Conv1D`'s weight."""
    rows, cols = saved.params[0].shape
    view = StridedView((rows, cols), (cols, 1), 0)
    return replace(saved, shape=view.shape, view=view, span=RowSpan(None, 0, rows))


def _unstacked(tensors: list[CheckpointTensor], known: set[str] | None) -> list[CheckpointTensor]:
    """With each stack replaced by its experts' matrices, unless `known` lacks those."""
    found, done = [], set()
    for saved in tensors:
        param = saved.params[0]
        if param in done:  # the checkpoint has it as several stacks
            continue
        stack = stack_of(param) if len(saved.shape) == 3 and len(saved.params) == 1 else None
        if stack is not None:
            first = f"{_experts_name(saved)}.0.{stack.projections[0]}.weight"
            if known is None or first in known:
                found += expert_tensors(saved, stack)
                done.add(param)
                continue
        found.append(saved)
    return found


def expert_tensors(saved: CheckpointTensor, stack: ExpertStack) -> list[CheckpointTensor]:
    """Each projection of each expert in the parameter behind `saved`, as [output, input]."""
    experts, rows, cols = saved.params[0].shape
    strides = (1, cols) if stack.transposed else (cols, 1)
    outputs, inputs = (cols, rows) if stack.transposed else (rows, cols)
    height, module = outputs // len(stack.projections), _experts_name(saved)
    found = []
    for expert in range(experts):
        for first, projection in zip(range(0, outputs, height), stack.projections, strict=True):
            name, shape = f"{module}.{expert}.{projection}.weight", (height, inputs)
            view = StridedView(shape, strides, expert * rows * cols + first * strides[0])
            span = RowSpan(expert, first, first + height, stack.transposed)
            found.append(CheckpointTensor(name, shape, saved.params, view, span, name))
    return found


def _experts_name(saved: CheckpointTensor) -> str:
    """`mlp.experts` for `mlp.experts.down_proj`, and `moe.experts` for `moe.down_proj.weight`."""
    module = saved.name.removesuffix(".weight").rpartition(".")[0]
    return module if module.endswith("experts") else f"{module}.experts"


def module_renames(found: list[CheckpointTensor]) -> dict[str, str]:
    """The checkpoint's name for each module that it calls otherwise."""
    renames: dict[str, str] = {}
    for tensor in found:
        own, saved = tensor.params[0].name.split("."), tensor.name.split(".")
        while tensor.is_whole and own != saved and min(len(own), len(saved)) > 1:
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


def _reverted(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A rule may look a parameter up for its shape, and would not find it inside peft's layers."""

    def get_parameter(name: str) -> Tensor:
        return shapes[name] if name in shapes else model.get_parameter(name)

    shapes, stand_in = dict(state), object.__new__(type(model))
    vars(stand_in).update(vars(model), get_parameter=get_parameter)
    return revert_weight_conversion(stand_in, state)


def _as_saved(param: Param, tensor: Tensor) -> Tensor:
    return tensor.t() if param.attr == "weight" and was_conv1d(param.module) else tensor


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
