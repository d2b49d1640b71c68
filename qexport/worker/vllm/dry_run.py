# ruff: noqa: SLF001  (a module's parameters and children are copied behind torch's back)
"""Asks a running model where a plan's tensors would go, and leaves it as it is.

Only a model's own `load_weights` knows how it renames, fuses and drops tensors. So that runs on a
twin of the model, whose parameters have no memory and whose loaders only take notes.
"""

import copy
import logging
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import to_meta_tensor

from qexport.formats.dtypes import dtype_named
from qexport.wire.plan import ATTRIBUTE_ROLES, Plan

log = logging.getLogger(__name__)

_NO_PARAMETER = re.compile(r"no module or parameter named|has no parameter")


@dataclass
class Destinations:
    """Attributes:
    layers: For each of vLLM's layers, the plan's tensors that it takes, and the dtype of the
        parameter that each goes into, or `None` if the loader converts it first. vLLM drops the
        other tensors, or loads them on another pipeline stage.
    unknown: The first tensor for which the model has no parameter.
    failure: Why the model gave no answer. `layers` is empty then.
    """

    layers: dict[nn.Module, dict[str, torch.dtype | None]] = field(default_factory=dict)
    unknown: str | None = None
    failure: str | None = None


def find_destinations(model: nn.Module, plan: Plan) -> Destinations:
    run = _DryRun(plan)
    try:
        with torch.no_grad(), _NoWrites():
            run.twin(model).load_weights(run.tensors())
    except Exception as error:  # a model's loader may raise anything
        log.debug("The dry run of load_weights stopped at %s.", run.current, exc_info=True)
        if run.current and (isinstance(error, KeyError) or _NO_PARAMETER.search(str(error))):
            return Destinations(unknown=run.current)
        return Destinations(failure=f"{type(error).__name__}: {error!s:.200}")
    return Destinations(run.layers)


class _DryRun:
    def __init__(self, plan: Plan) -> None:
        self.layers: dict[nn.Module, dict[str, torch.dtype | None]] = {}
        self.current: str | None = None
        self._specs = [spec for spec in plan.tensors if spec.role not in ATTRIBUTE_ROLES]
        self._elements = torch.ones(len(self._specs), dtype=torch.float64, device="cpu")
        self._twins: dict[int, Any] = {}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each is one element, expanded. Its address tells which tensor a view was made from."""
        for index, spec in enumerate(self._specs):
            self.current = spec.name
            element = self._elements[index : index + 1].view(dtype_named(spec.dtype))[0]
            yield spec.name, element.expand(spec.shape)
        self.current = None

    def twin(self, value: Any) -> Any:
        if id(value) in self._twins:
            return self._twins[id(value)]
        if isinstance(value, nn.Module):
            return self._twin_module(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.twin(value.__self__))
        if isinstance(value, Tensor):
            return to_meta_tensor(value)
        if type(value) in (list, tuple, set):
            return type(value)(map(self.twin, value))
        if isinstance(value, dict):  # such as the halves of a weight that a loader holds back
            twin = copy.copy(value)
            twin.update({key: self.twin(member) for key, member in value.items()})
            return twin
        return value

    def _twin_module(self, layer: nn.Module) -> nn.Module:
        twin = self._twins[id(layer)] = object.__new__(type(layer))
        state = dict(vars(layer))
        if getattr(state.get("load_weights"), "_tracks_loads", False):
            del state["load_weights"]  # it closes over the model itself
        # As they were made, before a kernel renamed, repacked or deleted them.
        parameters, buffers = get_layerwise_info(layer).restore_metadata
        state["_parameters"] = {**layer._parameters, **parameters}
        state["_buffers"] = {**layer._buffers, **buffers}
        vars(twin).update({name: self.twin(value) for name, value in state.items()})
        for tensor in (*twin._parameters.values(), *twin._buffers.values()):
            if tensor is not None:
                tensor.weight_loader = self._recorder(layer, tensor.dtype)  # type: ignore[attr-defined]
        return twin

    def _recorder(self, layer: nn.Module, dtype: torch.dtype) -> Any:
        def record(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
            index = (loaded_weight.data_ptr() - self._elements.data_ptr()) // 8
            if 0 <= index < len(self._specs):
                self.layers.setdefault(layer, {})[self._specs[index].name] = dtype
            elif self.current is None:
                raise NotImplementedError("it loads tensors that it has computed, at the end")
            else:  # computed from the last tensor, so its dtype says nothing of the plan's
                self.layers.setdefault(layer, {})[self.current] = None
            return True

        return record


class _NoWrites(TorchDispatchMode):
    """A loader could still reach the real weights through an object that the twin shares."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_place = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if in_place and args and isinstance(args[0], Tensor) and not args[0].is_meta:
            return (kwargs or {}).get("out", args[0])
        return func(*args, **(kwargs or {}))
