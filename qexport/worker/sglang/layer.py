"""One packed layer of SGLang's, taken back to the form in which it can be loaded.

After a load, SGLang repacks a layer: it replaces, renames and deletes parameters, and sets flags.
Nothing here knows how. It notes what the layer was like before, and builds that again in the
memory of the repacked tensors.
"""

import functools
import math
import re
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_ABSENT = object()
# Every export has these. Other parameters may be placeholders that no checkpoint fills.
_ALWAYS_SENT = re.compile(r"(w13_|w2_)?weight(_packed|_scale|_scale_inv)?")
# A NaN as a scale of any dtype, and 16 bytes that codes do not have by chance.
_UNLOADED = (0xFF, 0xFF, 0xFF, 0x7F, *b"not loaded. ")


@dataclass
class _Blank:
    """A parameter as SGLang creates it, without its memory.

    Attributes:
        fill: The bytes of the element that it starts with everywhere. Loaders and repacking
            tell by it which shards and scales a checkpoint had.
        ends: Its first and last bytes, which tell whether the first load wrote to it.
        last: The object that it last was. Some models keep their parameters in a dict.
    """

    kind: type[nn.Parameter]
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    attributes: dict[str, Any]
    fill: Tensor
    ends: Tensor
    last: "weakref.ref[nn.Parameter]"

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "_Blank":
        data = parameter.data
        ends, size = _ends(data), data.itemsize
        uniform = len(ends) and ends[:size].equal(ends[-size:])
        fill = ends[:size] if uniform else ends.new_zeros(size)
        form = data.shape, data.stride(), data.dtype, data.device, dict(vars(parameter))
        return cls(type(parameter), *form, fill, ends, weakref.ref(parameter))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def make(self, memory: Tensor) -> nn.Parameter:
        """`memory`: uint8 [nbytes]."""
        word = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[len(self.fill)]
        memory.view(word).fill_(self.fill.view(word).item())
        data = memory.view(self.dtype).as_strided(self.shape, self.stride)
        parameter = self.last()
        if parameter is None:
            parameter = data.as_subclass(self.kind)
            self.last = weakref.ref(parameter)
        else:
            parameter.requires_grad_(False).data = data
        vars(parameter).clear()
        vars(parameter).update(self.attributes)
        return parameter


class PackedLayer:
    """Made before the layer's first load. It holds no weights."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module
        self._parameters: dict[str, nn.Parameter | None] = vars(module)["_parameters"]
        self._blanks = {
            key: None if it is None else _Blank.of(it) for key, it in self._parameters.items()
        }
        helpers = filter(None, (module.quant_method, getattr(module, "scheme", None)))
        states = (vars(module), vars(module)["_buffers"], *map(vars, helpers))
        self._undo: list[tuple[dict[str, Any], dict[str, Any]]] = [(it, dict(it)) for it in states]
        self._repacked: list[str] = []
        self._marks: dict[str, Tensor] = {}

    def first_load(self) -> dict[str, bool]:
        """Between the first load and its repacking: whether each weight and scale was written."""
        return {
            name: not (len(blank.ends) and blank.ends.equal(_ends(parameter.data)))
            for name, blank in self._blanks.items()
            if blank and _ALWAYS_SENT.fullmatch(name)
            if (parameter := self._parameters.get(name)) is not None
        }

    def note_repacking(self) -> None:
        """After the first load. What is set on the layer later is not a reload's to undo."""
        self._repacked = list(self._parameters)
        self._undo = [(state, _changed(before, state)) for state, before in self._undo]

    def checkpoint_dtype(self, *names: str) -> torch.dtype | None:
        """The dtype in which the first of these parameters is loaded."""
        return next((blank.dtype for name in names if (blank := self._blanks.get(name))), None)

    def memory(self) -> dict[str, Tensor]:
        """The bytes that repacking writes anew, and that a load may use until then."""
        made = {name: self._parameters.get(name) for name in self._repacked}
        made |= {key: state.get(key) for state, before in self._undo for key in before}
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in made.items():
            if isinstance(tensor, Tensor) and (memory := _bytes_of(tensor.data)) is not None:
                found.setdefault(memory.data_ptr(), (name, memory))
        return dict(found.values())

    def unpack(self, memory: dict[str, Tensor]) -> None:
        """Make the layer loadable. This destroys its weights."""
        for state, before in self._undo:
            state.update(before)
            for key in [key for key, value in before.items() if value is _ABSENT]:
                del state[key]
        for name in self._repacked:
            self._parameters.pop(name, None)
        self._parameters.update(dict.fromkeys(self._blanks))
        free = dict(memory)
        blanks = [(name, blank) for name, blank in self._blanks.items() if blank]
        for name, blank in sorted(blanks, key=lambda each: -each[1].nbytes):
            space = _take(free, name, blank)
            self._parameters[name] = blank.make(space)
            if _ALWAYS_SENT.fullmatch(name) and blank.nbytes:
                self._marks[name] = mark = space[: _mark_size(blank)]
                mark.copy_(_unloaded(mark))

    def unloaded(self) -> dict[str, Tensor]:
        """For each weight and scale, a bool on its device: nothing was written since `unpack`."""
        marks, self._marks = self._marks, {}
        return {f"{self.name}.{key}": (it == _unloaded(it)).all() for key, it in marks.items()}


def _mark_size(blank: _Blank) -> int:
    """One element of a scale, since a checkpoint may fill only the first of a fused layer's."""
    return blank.dtype.itemsize if blank.dtype == torch.float32 else len(_UNLOADED)


def _unloaded(like: Tensor) -> Tensor:
    return _mark_on(like.device)[: len(like)]


@functools.cache
def _mark_on(device: torch.device) -> Tensor:
    return torch.tensor(_UNLOADED, dtype=torch.uint8, device=device)


def _take(free: dict[str, Tensor], name: str, blank: _Blank) -> Tensor:
    """The parameter's own memory, else the smallest that is large enough, else new memory."""
    fits = [key for key, it in free.items() if len(it) >= blank.nbytes > 0]
    fits = [key for key in fits if free[key].device == blank.device]
    if not fits:
        return torch.empty(blank.nbytes, dtype=torch.uint8, device=blank.device)
    return free.pop(min(fits, key=lambda key: (key != name, len(free[key]))))[: blank.nbytes]


def _changed(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    old = {key: before.get(key, _ABSENT) for key in (*before, *after) if key != "training"}
    return {key: value for key, value in old.items() if after.get(key, _ABSENT) is not value}


def _ends(tensor: Tensor) -> Tensor:
    """uint8 [128] at most, on the host."""
    if (memory := _bytes_of(tensor)) is None:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.cat([memory[:64], memory[-64:]]).cpu()


def _bytes_of(tensor: Tensor) -> Tensor | None:
    """uint8 [nbytes], for a tensor whose elements start its storage and have no gaps."""
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != expected:
            return None
        expected *= size
    if tensor.is_meta or tensor.storage_offset():
        return None
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
