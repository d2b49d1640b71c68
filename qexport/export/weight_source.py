"""An export as vLLM's `WeightSource`, which vLLM's trainer-side engines and SkyRL read."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from qexport.errors import UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.wire.config import check_no_activations
from qexport.wire.plan import Plan

_HOME = "vllm.distributed.weight_transfer.base"
_READER = "A reader of vLLM's WeightSource"


class Tensors(Protocol):
    @property
    def plan(self) -> Plan: ...
    def __iter__(self) -> Iterator[tuple[str, Tensor]]: ...


class WeightSource(Protocol):
    """What every release of vLLM's class has. docs/api.md lists the rest."""

    def __iter__(self) -> Iterator[tuple[str, Tensor]]: ...


class ParamMeta(NamedTuple):
    """In place of vLLM's, where that is not installed."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


def weight_source(export: Tensors) -> WeightSource:
    """An instance of the installed vLLM's class, or else a look-alike of the newest."""
    try:
        vllm = importlib.import_module(_HOME)
    except ModuleNotFoundError as error:
        if not f"{_HOME}.".startswith(f"{error.name}."):
            raise
        return _Source(export, None)
    if not hasattr(vllm, "WeightSource"):  # before 0.26
        return _Source(export, None)
    form = _Source if hasattr(vllm.WeightSource, "iter_full") else _SourceBefore033
    return type("ExportSource", (form, vllm.WeightSource), {})(export, vllm)


class _Passes:
    """Every rank gets every tensor whole, so all ranks iterate together."""

    def __init__(self, export: Tensors, vllm: Any) -> None:
        self._export, self._plan = export, export.plan
        check_no_activations(self._plan, _READER)
        self._meta = getattr(vllm, "ParamMeta", ParamMeta)
        self._order = [spec.name for spec in self._plan.tensors if spec.role != "baked"]
        if groups := getattr(vllm, "layerwise_groups", None):
            # `sharded_rdt` wants what lies between two stacks of layers to come after both.
            self._order = [name for group in groups(self._order) for name in group]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        incoming, early = iter(self._export), dict[str, Tensor]()
        stream = None
        for index, name in enumerate(self._order):
            stream = _after(stream)
            while name not in early:
                arrived, tensor = next(incoming)
                if index == 0 and not early:  # by now the export has planned again, if it had to
                    self._require_same_plan()
                if self._plan.by_name[arrived].role != "baked":
                    early[arrived] = tensor
            if index == len(self._order) - 1:
                # A reader may stop at the last tensor, and several ranks must all reach the end.
                for _ in incoming:
                    pass
            tensor = early.pop(name)
            if tensor.is_cuda:
                stream = torch.cuda.current_stream(tensor.device)
                tensor.record_stream(stream)
            yield name, tensor.view(self._shape(name))

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._plan.by_name[name].shape

    def _describe(self) -> list[Any]:
        specs = (self._plan.by_name[name] for name in self._order)
        return [self._meta(it.name, dtype_named(it.dtype), self._shape(it.name)) for it in specs]

    def _require_same_plan(self) -> None:
        plan = self._export.plan
        if plan is not self._plan and (problem := self._plan.difference(plan)):
            raise UnsupportedError(
                f"The model has changed since `as_weight_source`: {problem}. Restart the engine"
                " from what `save` writes, and make another source."
            )


class _Source(_Passes):
    @functools.cached_property
    def metadata(self) -> list[Any]:
        return self._describe()

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self)

    def iter_local(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self)


class _SourceBefore033(_Passes):
    def metadata(self) -> list[Any]:
        return self._describe()

    def _shape(self, name: str) -> tuple[int, ...]:
        """These versions cannot pack a tensor without dimensions. Their loaders take either."""
        return super()._shape(name) or (1,)


def _after(earlier: Any) -> Any:
    """vLLM changes CUDA streams between tensors, and an export reuses its buffers."""
    if earlier is None:
        return None
    current = torch.cuda.current_stream(earlier.device)
    if current != earlier:
        current.wait_stream(earlier)
    return current
