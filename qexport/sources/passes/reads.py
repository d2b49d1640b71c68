"""Sees every operation of one forward pass that reads a quantized weight, and who asked for it.

No kernel is known by name. Whatever multiplies by a weight must compute with it, copy it, take its
address or put it into the autograd graph, and only ModelOpt's quantizers may do any of those.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qexport.compat.modelopt import MODELOPT, QUANTIZER_MODULES
from qexport.compat.torch import (
    custom_functions,
    forward_hook_code,
    is_alias,
    is_module_call,
    leaves_dynamo,
    next_node_number,
    own_parameters,
)
from qexport.sources.passes.weights import WatchedWeight

_METADATA = frozenset((bool, int, torch.Size, torch.dtype, torch.device))
_DATA_PTR = Tensor.data_ptr
_TAKE_NO_VALUES = frozenset(("_base", "grad", "_grad", "__set__", "backward", "is_same_size"))
_TAKE_NO_VALUES |= {f"new_{it}" for it in ("empty", "zeros", "ones", "full", "tensor")}
_TAKE_NO_VALUES |= {f"{it}_like" for it in ("empty", "zeros", "ones", "full", "rand", "randn")}
_READ_FIRST_ONLY = frozenset(("to", "type_as", "view_as", "expand_as", "reshape_as"))
_TAKE_ADDRESS = frozenset(("data_ptr", "__dlpack__", "__cuda_array_interface__"))
_LEAVE_TORCH = _TAKE_ADDRESS | {"numpy", "tolist", "__array__"}
_DISPATCH = frozenset(
    f"torch.{it}" for it in ("overrides", "_tensor", "_ops", "functional", "nn.functional")
)
"""These pass a call on."""
_MOVE_WEIGHTS = (
    "torch.distributed.fsdp",
    "deepspeed.runtime.zero.partition",
    "deepspeed.runtime.zero.parameter_offload",
    "accelerate.utils.modeling",
    "megatron.core.distributed",
)
"""Trainers gather, cast and free weights in the middle of a pass."""
_ADD_LORA = ("_LoraFactorsProxy", "_LoraParameterProxy")
"""peft's parametrizations of a stack of experts."""
_COMPILER = ("torch._dynamo", "torch._inductor", "torch._functorch")


class Caller(NamedTuple):
    """The code that read a weight.

    Attributes:
        is_the_models: Whether it is in the file that defines the module which was running.
    """

    name: str
    is_the_models: bool = False


class _Derived(NamedTuple):
    """A tensor that holds the values of `weights`: the weight, a view, or a copy."""

    tensor: "weakref.ref[Tensor]"
    weights: tuple[WatchedWeight, ...]
    is_copy: bool


class Reads(TorchFunctionMode):
    """Active for one pass. It changes no operation, and never waits for the device.

    Args:
        quantizing: The modules of Python inside which a weight counts as being quantized.

    Attributes:
        quantized: The weights that went through a quantizer.
    """

    def __init__(
        self, weights: list[WatchedWeight], quantizing: tuple[str, ...] = QUANTIZER_MODULES
    ) -> None:
        super().__init__()
        self.quantized: set[WatchedWeight] = set()
        self._weights, self._quantizing = weights, quantizing
        self._derived: dict[int, _Derived] = {}
        self._used: dict[WatchedWeight, Caller] = {}
        self._copied: dict[WatchedWeight, Caller] = {}
        self._prepared: dict[WatchedWeight, Caller] = {}  # made contiguous, as for a kernel
        self._first_node = next_node_number()
        self.find(weights)

    def find(self, weights: Iterable[WatchedWeight]) -> None:
        """Learn which tensors the weights are now."""
        for weight in weights:
            for tensor in weight.tensors():
                known = self._lookup(tensor)
                shared = () if known is None else known.weights
                if weight not in shared:
                    self._derive(tensor, (*shared, weight), False)

    def reached_quantizer(self, tensor: Tensor) -> None:
        if (source := self._lookup(tensor)) is not None:
            self._quantize(source)

    def readers(self, outputs: Any) -> dict[WatchedWeight, Caller]:
        """After the pass: each weight that was read outside its quantizer."""
        found = {it: by for it, by in self._prepared.items() if it not in self.quantized}
        found |= self._copied | self._used
        idle = {it for it in self._weights if it not in self.quantized and it not in found}
        return found | (self._in_graph(idle, outputs) if idle else {})

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if torch.compiler.is_compiling():
            return result
        if type(result) in _METADATA and len(args) == 1 and func is not _DATA_PTR:
            return result
        derived = self._derived
        for value in (*args, *kwargs.values()) if kwargs else args:
            if id(value) in derived or (
                type(value) in (list, tuple) and not derived.keys().isdisjoint(map(id, value))
            ):
                self._examine(func, (*args, *(kwargs or {}).values()), result)
                break
        return result

    def _examine(self, func: Any, values: tuple[Any, ...], result: Any) -> None:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # of a property
            name = getattr(func.__self__, "__name__", "")
        operands, results = list(_tensors(values)), list(_tensors((result,)))
        if name in _READ_FIRST_ONLY:
            del operands[1:]
        only_asks = not results and len(operands) == 1 and name not in _LEAVE_TORCH
        if only_asks or name in _TAKE_NO_VALUES:
            return
        sources = [(it, known) for it in operands if (known := self._lookup(it)) is not None]
        if not sources:
            return
        frames = _callers(sys._getframe(2))  # noqa: SLF001
        modules = [it.f_globals.get("__name__") or "" for it in frames if not leaves_dynamo(it)]
        mixes = name in _LEAVE_TORCH or any(
            it.is_floating_point() and self._lookup(it) is None for it in operands
        )
        for tensor, source in sources:
            if any(it in self._quantizing for it in modules):
                self._quantize(source)
            elif not mixes and (views := [it for it in results if is_alias(it, tensor)]):
                for view in views:
                    self._derive(view, source.weights, source.is_copy)
                if name == "contiguous" and not _is_trusted(modules):
                    self._prepared |= self._blamed(source, frames)
            elif modules and modules[0].startswith(MODELOPT):
                self._quantize(source)  # on its way there: transposed, stacked, or with LoRA added
            elif _is_trusted(modules):
                continue
            elif type(_running(frames)).__name__ in _ADD_LORA:
                for result in results:  # the sum stands for the weight, until the layer returns
                    self._derive(result, source.weights, source.is_copy)
            elif _in_hook(frames) and (not mixes or _only_compares(name, tensor, results)):
                # It is logging the weight, unless the pass goes on to read what it has made.
                for result in (it for it in results if it.numel() > 1):
                    self._derive(result, source.weights, True)
            else:
                self._read(source, frames, results, mixes)

    def _quantize(self, source: _Derived) -> None:
        self.quantized.update(source.weights)
        self._forget_copy(source)

    def _forget_copy(self, source: _Derived) -> None:
        for weight in source.weights if source.is_copy else ():
            self._copied.pop(weight, None)

    def _read(
        self, source: _Derived, frames: list[FrameType], results: list[Tensor], mixes: bool
    ) -> None:
        """A copy counts as a use, unless it goes on into a quantizer or a statistic."""
        if not (blamed := self._blamed(source, frames)):
            return
        if mixes:
            self._used = blamed | self._used
        elif all(it.numel() == 1 for it in results):
            self._forget_copy(source)
        else:
            for result in results:
                self._derive(result, tuple(blamed), True)
            self._copied = blamed | self._copied

    def _blamed(self, source: _Derived, frames: list[FrameType]) -> dict[WatchedWeight, Caller]:
        """Not a weight whose quantizer has been switched off since the pass began."""
        running, weights = _running(frames), source.weights
        if running is not None and (own := self._held_by(running, weights)) is not None:
            weights = own
        reader = _reader(frames, running)
        return {it: reader for it in weights if it.is_quantized or not it.holders}

    def _held_by(
        self, running: nn.Module, weights: tuple[WatchedWeight, ...]
    ) -> tuple[WatchedWeight, ...] | None:
        """If the tensor is the running module's own too, as a tied embedding's is: its share."""
        for tensor in (*own_parameters(running).values(), *vars(running).values()):
            if (known := self._lookup(tensor)) is not None and weights[0] in known.weights:
                return tuple(it for it in weights if it.module is running)
        return None

    def _in_graph(self, idle: set[WatchedWeight], outputs: Any) -> dict[WatchedWeight, Caller]:
        """An extension in C++ can read a tensor unseen, but must go through autograd to train."""
        held = [
            (tensor, known.weights)
            for known in self._derived.values()
            if not idle.isdisjoint(known.weights) and (tensor := known.tensor()) is not None
        ]
        owners = {id(tensor): weights for tensor, weights in held if tensor.grad_fn is None}
        nodes = {tensor.grad_fn: weights for tensor, weights in held if tensor.grad_fn is not None}
        found: dict[WatchedWeight, Caller] = {}
        for function, inputs in custom_functions(outputs, self._first_node):
            if function.__module__.startswith((MODELOPT, "qexport.", *_MOVE_WEIGHTS, *_COMPILER)):
                continue
            for node in inputs:
                weights = nodes.get(node) or owners.get(id(getattr(node, "variable", None)), ())
                name = f"{function.__module__}.{function.__qualname__}"
                found |= {it: Caller(name) for it in weights if it in idle}
        return found

    def _lookup(self, value: object) -> _Derived | None:
        known = self._derived.get(id(value))
        return known if known is not None and known.tensor() is value else None

    def _derive(self, tensor: Tensor, weights: tuple[WatchedWeight, ...], is_copy: bool) -> None:
        self._derived[id(tensor)] = _Derived(weakref.ref(tensor), weights, is_copy)


def _is_trusted(modules: list[str]) -> bool:
    """Whether the caller only moves weights, or is compiled code of which nothing is known."""
    return not modules or any(it.startswith(_MOVE_WEIGHTS + _COMPILER) for it in modules)


def _in_hook(frames: list[FrameType]) -> bool:
    running = _running(frames)
    return running is not None and frames[-2].f_code in forward_hook_code(running)


def _only_compares(name: str, weight: Tensor, results: list[Tensor]) -> bool:
    """A product with activations has another shape, and a difference or a distance has not."""
    like_it = all(it.shape == weight.shape or it.numel() == 1 for it in results)
    return like_it and name not in _TAKE_ADDRESS


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (it for it in value if isinstance(it, Tensor))


def _callers(frame: FrameType | None) -> list[FrameType]:
    """From the code that asked for an operation, out to torch's call of the running module."""
    frames: list[FrameType] = []
    while frame is not None:
        passes_on = frame.f_code.co_name == "__torch_function__"
        if frames or not (passes_on or frame.f_globals.get("__name__") in _DISPATCH):
            frames.append(frame)
            if is_module_call(frame):
                break
        frame = frame.f_back
    return frames


def _running(frames: list[FrameType]) -> nn.Module | None:
    return frames[-1].f_locals["self"] if len(frames) > 1 and is_module_call(frames[-1]) else None


def _reader(frames: list[FrameType], running: nn.Module | None) -> Caller:
    module = frames[0].f_globals.get("__name__") or ""
    homes = {kind.__module__ for kind in type(running).__mro__}
    is_own = module in homes and not module.startswith("torch.")
    return Caller(f"{module}.{frames[0].f_code.co_qualname}", is_own)
