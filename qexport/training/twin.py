"""Quantizes a trainer's twin: other module objects around the trainer's own tensors.

Calibration must run the trainer itself, since FSDP, ZeRO-3 and pipelines know only its modules. So
for the length of `quantize`, each module has a copy of its attributes. The twin then takes those
over, with the quantizers among them, and the trainer gets its own back. The twin is only read.
"""

import contextlib
import copy
import random
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qexport.compat import fsdp1_hooks
from qexport.compat.torch import HOOK_TABLES, is_fsdp1, is_fsdp2, own_modules, own_parameters
from qexport.errors import UnsupportedError
from qexport.sources import flat
from qexport.sources.passes.watch import TWIN, forget
from qexport.sources.walk import was_conv1d
from qexport.training import sharded, unloaded

_TENSORS = ("_parameters", "_buffers")
_CONTAINERS = (dict, OrderedDict, list, set)
_TORCHS = frozenset(vars(nn.Module())) - {"_non_persistent_buffers_set"}


class QuantizedTwin:
    """Its modules have the trainer's own dicts of tensors, so they see whatever is put there.

    Args:
        roots: The trainer, or its chunks.
        change: Gives the trainer quantizers, and changes no weight. It is undone.
        others: Wrappers around the roots that `change` may write to.

    Attributes:
        roots: The twins of those given.
    """

    def __init__(
        self, roots: list[nn.Module], change: Callable[[], object], others: list[nn.Module]
    ) -> None:
        modules = dict.fromkeys([*others, *(it for root in roots for it in root.modules())])
        self._states = list(map(vars, modules))
        self._tables = self._look()
        self._transposed: list[tuple[dict[str, Any], dict[str, Any]]] = []
        with _same_random_state(roots), _same_configs(modules), torch.inference_mode(False):
            _reshard(roots)
            # FSDP1's wrappers get no quantizer, and must remember having set themselves up.
            lent = {it: _Lent(it) for it in modules if _has_plain_dicts(it) and not is_fsdp1(it)}
            try:
                for each in lent.values():
                    each.begin()
                try:
                    change()
                finally:
                    _reshard(roots)
                twins: dict[nn.Module, nn.Module] = {}
                self.roots = [self._twin(root, lent, twins) for root in roots]
            finally:
                _give_back(lent.values())
                forget(roots)
        # A view of a flat parameter would keep its memory when the trainer offloads it.
        for root in self.roots:
            for module, shards in flat.find(root).items():
                for name in shards:
                    fsdp1_hooks.drop_view(module, name)
        self.follow()

    def is_attached(self) -> bool:
        """Whether the trainer still has the dicts that the twin shares. ZeRO-3 replaces them."""
        return all(map(is_, self._look(), self._tables))

    def follow(self) -> None:
        """Before a pass, for the layers whose weight ModelOpt wants transposed."""
        for own, trainers in self._transposed:
            own.update(trainers, weight=nn.Parameter(trainers["weight"].mT, requires_grad=False))

    def _look(self) -> list[object]:
        return [table for name in _TENSORS for table in map(itemgetter(name), self._states)]

    def _twin(
        self, module: Any, lent: dict[nn.Module, "_Lent"], twins: dict[nn.Module, nn.Module]
    ) -> nn.Module:
        if module in twins:
            return twins[module]
        if module not in lent and not is_fsdp1(module):  # a quantizer, or a scripted module
            return module
        twin = twins[module] = object.__new__(type(module))
        state = vars(twin)
        state.update(lent[module].for_twin() if module in lent else vars(module))
        state.update({name: state[name].copy() for name in HOOK_TABLES}, **{TWIN: True})
        state["_modules"] = {
            name: child if child is None else self._twin(child, lent, twins)
            for name, child in own_modules(module).items()
        }
        if is_fsdp2(module):  # FSDP2 looks its state up by the module's identity
            state["_get_fsdp_state"] = module._get_fsdp_state  # noqa: SLF001
        if module in lent and (name := lent[module].replaced()):
            if not was_conv1d(module) or type(own_parameters(module)[name].data) is not Tensor:
                raise UnsupportedError(
                    f"ModelOpt replaces the {name} of a {lent[module].kind.__name__} when it"
                    " quantizes it, so recipe= cannot follow that weight. Call qexport.quantize"
                    " on the model, and export it without recipe=."
                )
            state["_parameters"] = {}
            self._transposed.append((state["_parameters"], own_parameters(module)))
        return twin


class _Lent:
    """One of the trainer's modules. Its dicts of tensors stay in place, as FSDP2 writes to them."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.kind, self._own = module, type(module), vars(module)
        self._tensors = {name: dict(self._own[name].items()) for name in _TENSORS}
        self._copies = {
            name: copy.copy(value)
            for name, value in self._own.items()
            if type(value) in _CONTAINERS and name not in _TENSORS
        }

    def begin(self) -> None:
        object.__setattr__(self._module, "__dict__", self._own | self._copies)

    def end(self) -> None:
        object.__setattr__(self._module, "__class__", self.kind)
        object.__setattr__(self._module, "__dict__", self._own)
        for name, before in self._tensors.items():
            table = self._own[name]
            if list(table) != list(before) or not all(map(is_, table.values(), before.values())):
                table.clear()
                table.update(before)

    def for_twin(self) -> dict[str, Any]:
        """With the trainer's own lists and dicts, so that it follows LoRA's `scaling`, say."""
        shared = self._copies.keys() - _TORCHS
        return vars(self._module) | {name: self._own[name] for name in shared}

    def replaced(self) -> str | None:
        """The name of a parameter that has gone, come or been exchanged for another."""
        before, now = self._tensors["_parameters"], dict(self._own["_parameters"].items())
        if was_conv1d(self._module):
            return "weight"
        for name in before.keys() | now.keys():
            old, new = before.get(name), now.get(name)
            # Accelerate puts a new meta tensor in the place of an offloaded weight after each pass.
            if old is not new and not (old is not None and new is not None and new.is_meta):
                return name
        return None


def _give_back(lent: Collection[_Lent]) -> None:
    """All of them, even if Ctrl-C comes meanwhile, since the caller may then save the trainer."""
    try:
        for each in lent:
            each.end()
    except KeyboardInterrupt:
        _give_back(lent)
        raise


def _has_plain_dicts(module: nn.Module) -> bool:
    return isinstance(own_modules(module), dict)


def _reshard(roots: list[nn.Module]) -> None:
    """So that modules hold FSDP's shards, and no gathered copies."""
    for root in roots:
        if not unloaded.is_on_meta(root):
            sharded.reshard(root)


@contextlib.contextmanager
def _same_random_state(roots: list[nn.Module]) -> Iterator[None]:
    """A data loader, or the caller's own loop, may draw from any of them."""
    gpus = {it.device.index for root in roots for it in root.parameters() if it.is_cuda}
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(sorted(gpus), device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _same_configs(modules: dict[nn.Module, None]) -> Iterator[None]:
    """ModelOpt writes to configs, as to choose the kernel of a mixture's experts."""
    configs = (vars(module).get("config") for module in modules)
    states = {id(it): (vars(it), dict(vars(it))) for it in configs if hasattr(it, "__dict__")}
    try:
        yield
    finally:
        for state, before in states.values():
            state.clear()
            state.update(before)
