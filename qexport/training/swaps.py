"""Changes to a model that can be taken back, and made again, by each rank on its own."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

_SAVE = "save_pretrained"


class Swaps:
    """Each swap holds whichever of two states the model does not."""

    def __init__(self) -> None:
        self._swaps: list[Callable[[], None]] = []

    def replace(self, store: MutableMapping[str, Any], key: str, value: Any) -> None:
        def swap() -> None:
            nonlocal value
            store[key], value = value, store[key]

        swap()
        self._swaps.append(swap)

    def keep_values(self, tensor: Tensor) -> None:
        """Call it before the tensor is written."""
        other = tensor.clone()

        def swap() -> None:
            nonlocal other
            now = tensor.clone()
            tensor.copy_(other)
            other = now

        self._swaps.append(swap)

    def keep_attributes(self, module: nn.Module) -> None:
        """Call it before the module's attributes are set."""
        state, other = vars(module), dict(vars(module))

        def swap() -> None:
            nonlocal other
            now = dict(state)
            state.clear()
            state.update(other)
            other = now

        self._swaps.append(swap)

    @torch.no_grad()
    def exchange(self) -> None:
        self._swaps.reverse()
        for swap in self._swaps:
            swap()

    @contextlib.contextmanager
    def undone_while_saving(self, model: nn.Module) -> Iterator[None]:
        """Inside, `save_pretrained` writes the model as it was."""
        savers = [it for it in model.modules() if hasattr(type(it), _SAVE) and it not in _OPEN]
        own = {each: vars(each)[_SAVE] for each in savers if _SAVE in vars(each)}
        for each in savers:
            _OPEN[each] = self
            # No closure, so that a copy of the model saves itself.
            vars(each)[_SAVE] = functools.partial(_save, each, own.get(each))
        try:
            yield
        finally:
            for each in savers:
                del _OPEN[each], vars(each)[_SAVE]
            for each, method in own.items():
                vars(each)[_SAVE] = method


_OPEN: MutableMapping[nn.Module, Swaps] = weakref.WeakKeyDictionary()


def _save(model: Any, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    save = own or getattr(type(model), _SAVE).__get__(model)
    swaps = _OPEN.get(model)
    if swaps is None:
        return save(*args, **kwargs)
    savers = [each for each, its in _OPEN.items() if its is swaps]
    swaps.exchange()
    try:
        for each in savers:  # one may call another's
            del _OPEN[each]
        return save(*args, **kwargs)
    finally:
        _OPEN.update(dict.fromkeys(savers, swaps))
        swaps.exchange()
