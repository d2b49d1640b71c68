"""Keeps a module's tensors at the addresses that CUDA graphs have captured."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qexport.errors import TransferError

Path = tuple[str | int, ...]

# Quantization methods, their kernels and the experts' dispatchers also hold tensors.
_HELPERS = "sglang.srt.layers."
_DEEPEST = 5
_NO_TENSORS = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}


class CapturedTensors:
    """Those of one module, without its children's, as they are before a reload."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self._name, self._module = name, module
        # Views, since SGLang points a parameter that it keeps at other memory.
        self._homes = {path: tensor.data for path, tensor in _walk(vars(module), ())}

    def restore(self) -> None:
        """Copy each tensor that has moved into its old memory, and point it there."""
        moves = []
        for path, tensor in _walk(vars(self._module), ()):
            home = self._homes.get(path)
            if home is None or _place(tensor) == _place(home):
                continue
            if _form(tensor) != _form(home):
                raise TransferError(
                    f"{self._name}.{path[-1]} was {_form(home)} and is {_form(tensor)} after the"
                    " reload, so a CUDA graph could not read it. Restart SGLang from this export"
                )
            moves.append((tensor, home))
        # A result may still lie in another's home, which was lent to the load.
        lent = {home.untyped_storage().data_ptr() for _, home in moves}
        results = [
            it.data.clone() if it.untyped_storage().data_ptr() in lent else it.data
            for it, _ in moves
        ]
        for (tensor, home), result in zip(moves, results, strict=True):
            # An expanded tensor has one element for a whole dimension.
            stored = tuple(slice(None if step else 1) for step in home.stride())
            with torch.inference_mode():
                home[stored].copy_(result[stored])
            tensor.data = home


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _walk(members: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    for key, value in members.items() if isinstance(members, dict) else enumerate(members):
        if isinstance(value, Tensor):
            if value.numel() and not value.is_meta:
                yield (*path, key), value
        elif value is None or key in _NO_TENSORS or len(path) == _DEEPEST:
            continue
        elif isinstance(value, dict | list | tuple):
            # Long lists are of names, such as the layers that a config leaves unquantized.
            if isinstance(value, dict) or (value and not isinstance(value[0], str)):
                yield from _walk(value, (*path, key))
        elif _is_helper(value):
            yield from _walk(vars(value), (*path, key))


def _is_helper(value: object) -> bool:
    kind = type(value)
    shared = isinstance(value, nn.Module) or kind.__name__.endswith("Config")
    return not shared and kind.__module__.startswith(_HELPERS) and hasattr(value, "__dict__")
