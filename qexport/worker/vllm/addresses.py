"""Keeps the tensors that a CUDA graph has captured where they are, across a layerwise reload.

vLLM copies reloaded parameters and buffers into their old storage. But its kernels also make
plain tensors, such as Marlin's workspace and the scales that fused experts derive, and make them
anew at each reload. A captured graph would go on reading the old ones: stale, or freed.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

Path = tuple[str | int, ...]
"""A module's name, and then attribute names, keys and indices."""

_KERNELS_HOME = "vllm.model_executor."
_DEEPEST = 8
_MODULE_STATE = frozenset(vars(nn.Module()))


class CapturedAddresses:
    """Call `note` before a reload and `restore` after it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._captured: dict[Path, Tensor] | None = None
        self._expanded: list[tuple[Tensor, Tensor]] = []

    def note(self) -> None:
        if self._captured is None:  # graphs are captured before the first reload only
            modules = self._model.named_modules()
            self._captured = dict(each for name, it in modules for each in _walk(it, (name,)))
        # vLLM 0.24 expands the one input scale of NVFP4 experts, and then cannot copy into it.
        for parameter in self._model.parameters():
            steps = zip(parameter.shape, parameter.stride(), strict=True)
            if not parameter.is_meta and any(size > 1 and not step for size, step in steps):
                self._expanded.append((parameter, parameter.data))
                parameter.data = parameter.data.contiguous()

    @torch.inference_mode()
    def restore(self) -> None:
        """Copy each new tensor into the captured one, and put that back in its place."""
        while self._expanded:
            parameter, old = self._expanded.pop()
            _copy(old, parameter.data)
            parameter.data = old
        modules = dict(self._model.named_modules())
        for path, old in (self._captured or {}).items():
            holder, new = _find(modules, path)
            alike = isinstance(new, Tensor) and _kind(new) == _kind(old)
            if alike and new.data_ptr() != old.data_ptr():
                _copy(old, new)
                if isinstance(holder, dict | list):
                    holder[path[-1]] = old.detach()  # type: ignore[index]


def _copy(old: Tensor, new: Tensor) -> None:
    """An expanded tensor has one element for a whole dimension."""
    stored = tuple(slice(None if step else 1) for step in old.stride())
    old[stored].copy_(new[stored])


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _walk(owner: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(owner, list | tuple):
        members: Any = enumerate(owner)
    else:
        members = (owner if isinstance(owner, dict) else vars(owner)).items()
    for key, value in members:
        if key in _MODULE_STATE:
            continue
        if isinstance(value, Tensor):
            if value.numel() and not value.is_meta:
                # Detached, since a kernel may point a tensor that it keeps at other storage.
                yield (*path, key), value.detach()
        elif len(path) < _DEEPEST and _may_hold_tensors(value):
            yield from _walk(value, (*path, key))


def _may_hold_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return isinstance(first, Tensor)
    is_layer = isinstance(value, nn.Module) and next(value.parameters(), None) is not None
    of_a_kernel = type(value).__module__.startswith(_KERNELS_HOME)
    return of_a_kernel and hasattr(value, "__dict__") and not is_layer


def _find(modules: dict[str, nn.Module], path: Path) -> tuple[Any, Any]:
    """What is at `path`, or `None`, and the container that holds it."""
    holder: Any = None
    value: Any = modules
    for key in path:
        holder = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
        try:
            value = holder[key]
        except (LookupError, TypeError):
            return None, None
    return holder, value
