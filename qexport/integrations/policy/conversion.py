"""Takes the quantizers out of a Megatron model for a while.

slime and NeMo RL run their reference policy by swapping its weights into the policy's modules, and
they resume by loading into a model that has no quantizers yet. Disabling the quantizers would serve
neither: their amax and ModelOpt's `_extra_state` would still be in every state dict.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from qexport.compat.torch import own_modules


class _ModuleChange(NamedTuple):
    """A module's class before it was quantized, and the names that it has gained since."""

    module: nn.Module
    kind: type
    attributes: set[str]
    children: set[str]


class Conversion:
    """Calls `quantize`, and remembers what that did to the chunks.

    Attributes:
        is_undone: Whether the quantizers are out now.
    """

    def __init__(self, chunks: Sequence[nn.Module], quantize: Callable[[], object]) -> None:
        self._chunks, self.is_undone = chunks, False
        modules = [module for chunk in chunks for module in chunk.modules()]
        before = [(it, type(it), set(vars(it)), set(own_modules(it))) for it in modules]
        configs = {id(it.config): it.config for it in modules if "config" in vars(it)}
        settings = [(it, dict(vars(it))) for it in configs.values()]
        with _gather_hooks_renewed(chunks):
            quantize()
        # ModelOpt sets one that changes the names in a distributed checkpoint.
        self._settings = [
            (config, name, value)
            for config, values in settings
            for name, value in values.items()
            if vars(config)[name] is not value
        ]
        self._changes = [
            _ModuleChange(it, kind, vars(it).keys() - names, own_modules(it).keys() - children)
            for it, kind, names, children in before
        ]

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Inside, the chunks have Megatron's own classes and state, around the same parameters."""
        reverts = contextlib.ExitStack()
        try:
            with _gather_hooks_renewed(self._chunks):
                for change in self._changes:
                    reverts.enter_context(_reverted(change))
            for config, name, value in self._settings:
                reverts.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, value)
            self.is_undone = True
            yield
        finally:
            with _gather_hooks_renewed(self._chunks):
                reverts.close()
            self.is_undone = False


@contextlib.contextmanager
def _reverted(change: _ModuleChange) -> Iterator[None]:
    module, kind = change.module, type(change.module)
    state, children = vars(module), own_modules(module)
    attributes = {name: state.pop(name) for name in change.attributes & state.keys()}
    all_children = dict(children)
    for name in change.children:
        del children[name]
    object.__setattr__(module, "__class__", change.kind)
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", kind)
        state.update(attributes)
        children.clear()  # to keep their order
        children.update(all_children)


@contextlib.contextmanager
def _gather_hooks_renewed(chunks: Sequence[Any]) -> Iterator[None]:
    """With `overlap_param_gather`, Megatron's DDP needs exactly one hook on each module."""
    hooked = [it for it in chunks if getattr(it, "remove_forward_pre_hook_handles", None)]
    for chunk in hooked:
        chunk.disable_forward_pre_hook(param_sync=False)
    try:
        yield
    finally:
        for chunk in hooked:
            chunk.enable_forward_pre_hook()
