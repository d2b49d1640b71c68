"""A tiny forward pass of qexport's own, for when the trainer has not yet made one."""

import contextlib
import functools
import logging
import random
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from qexport.compat.modelopt import QUANTIZER_MODULES
from qexport.compat.torch import HOOK_TABLES, is_fsdp1, own_buffers
from qexport.sources import deferred, flat, quantizers, wrappers
from qexport.sources.blank import blank_copy
from qexport.sources.passes import idle_quantizer
from qexport.sources.passes.reads import Caller, Reads
from qexport.sources.passes.weights import Inventory, WatchedWeight

log = logging.getLogger(__name__)

_TOKENS = 8
_IN_PLACE = re.compile(r"\w*[^_]_|__set(item)?__|__i(add|sub|mul|truediv|div)__")
_SETTINGS = {"gradient_checkpointing": False, "max_norm": None}
"""The first would hide the graph, and with the second an embedding rewrites its rows."""


class Probe(NamedTuple):
    """What a pass in training mode did, as far as it came.

    Attributes:
        unquantized: The weights that the model's own code reads, in evaluation mode too, without
            ever calling their quantizers.
    """

    quantized: set[WatchedWeight]
    readers: dict[WatchedWeight, Caller]
    unquantized: set[WatchedWeight]


def can_run(wrapped: nn.Module, found: Inventory) -> bool:
    """Not if it would wait for other ranks, or have a trainer move the weights."""
    model = wrappers.unwrap(wrapped)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return False
    managed = any(is_fsdp1(it) or wrappers.is_deepspeed(it) for it in wrappers.chain(wrapped))
    if managed or found.units or deferred.calibration_of(model) is not None:
        return False
    return not any(
        it.is_meta
        or hasattr(it, "placements")
        or flat.is_partitioned(it)
        or it.untyped_storage().nbytes() < it.element_size() * min(1, it.numel())
        for it in model.parameters()
    )


def probe(model: Any, weights: list[WatchedWeight], dtype: torch.dtype | None) -> Probe:
    """Run the model itself under the autocast `dtype`, and leave it as it was."""
    return _probe(model, weights, dtype, (*QUANTIZER_MODULES, idle_quantizer.__name__))


def unquantized_in_blank_copy(model: Any, weights: list[WatchedWeight]) -> set[WatchedWeight]:
    """`Probe.unquantized`, from a model of the same class and config that has no storage."""
    if (blank := blank_copy(model)) is None:
        return set()
    places = _read_without_module(blank)
    return {it for it in weights if it.attr == "weight" and _place(it.path) in places}


@functools.lru_cache(maxsize=4)
def _read_without_module(blank: nn.Module) -> set[str]:
    """With no quantizers, calling the layer stands for quantizing its weight."""
    plain = (nn.Linear.forward, nn.Conv1d.forward)  # ModelOpt may quantize a subclass's own, too
    layers = (it for it in blank.named_modules() if type(it[1]).forward in plain)
    weights = [WatchedWeight(path, module, "weight", ()) for path, module in layers]
    with _WithoutValues():
        found = _probe(blank, weights, None, (nn.Linear.__module__, nn.Conv1d.__module__))
    # With no values a pass may end early, as at experts, so a layer speaks for later ones.
    called = {_place(it.path) for it in found.quantized}
    return {_place(it.path) for it in found.unquantized} - called


class _WithoutValues(TorchFunctionMode):
    """Takes the general branch where a model asks of a meta tensor whether a short cut applies.

    It ends a pass that takes such a tensor's address. That is 0, with which Triton does launch a
    kernel, and the illegal access would leave the trainer's GPU unusable.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__bool__" and args[0].is_meta:
            return False
        if name == "data_ptr" and args[0].is_meta:
            raise RuntimeError("a kernel needs tensors that have storage")
        return func(*args, **(kwargs or {}))


def _place(path: str) -> str:
    return ".".join(part for part in path.split(".") if not part.isdigit())


def _probe(
    model: Any, weights: list[WatchedWeight], dtype: torch.dtype | None, quantizing: tuple[str, ...]
) -> Probe:
    quantized, readers = _run(model, Reads(weights, quantizing), dtype, training=True)
    unquantized: set[WatchedWeight] = set()
    if readers.keys() - quantized:
        also, others = _run(model, Reads(weights, quantizing), dtype, training=False)
        own = {it for it, reader in others.items() if reader.is_the_models}
        unquantized = own - quantized - also
    return Probe(quantized, readers, unquantized)


def _run(
    model: Any, reads: Reads, dtype: torch.dtype | None, training: bool
) -> tuple[set[WatchedWeight], dict[WatchedWeight, Caller]]:
    outputs = None
    try:
        with _unchanged(model, training), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = _call(model, reads, dtype)
    except Exception as error:  # noqa: BLE001 - the trainer's own passes will tell instead
        log.info("A trial forward pass of the %s ended early: %r", type(model).__name__, error)
    return reads.quantized, reads.readers(outputs)


class _ReadOnly(TorchFunctionMode):
    """Ends a pass that is about to write to a parameter, as RWKV's does when its mode changes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._storages = {it.untyped_storage().data_ptr() for it in model.parameters()} - {0}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "set_" and args[1:] and args[1] is args[0]:  # as a parametrization is added
            return args[0]
        for target in tree_leaves(args[:1] if _IN_PLACE.fullmatch(name) else kwargs.get("out")):
            if isinstance(target, Tensor) and target.untyped_storage().data_ptr() in self._storages:
                raise RuntimeError(f"the pass would change a parameter, with {name}")
        return func(*args, **kwargs)


def _call(model: Any, reads: Reads, dtype: torch.dtype | None) -> Any:
    """With gradients, as in training, but with nothing kept for a backward pass."""
    device = next(model.get_input_embeddings().parameters()).device
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, _never))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if dtype is not None:
            stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
        ids = torch.arange(_TOKENS, device=device)[None]
        labels = {} if model.get_output_embeddings() is None else {"labels": ids}
        with _ReadOnly(model), reads:
            return model(input_ids=ids, use_cache=False, **labels)


@contextlib.contextmanager
def _unchanged(model: nn.Module, training: bool) -> Iterator[None]:
    """Inside, modules have no hooks and copies of their buffers, and quantizers do no work."""
    states = [(vars(module), dict(vars(module))) for module in model.modules()]
    classes = [(module, type(module)) for module in model.modules()]
    gpus = sorted({it.device.index for it in model.parameters() if it.is_cuda})
    python, numpy = random.getstate(), np.random.get_state()
    try:
        for module in list(model.modules()):
            state = vars(module)
            state.update({name: OrderedDict() for name in HOOK_TABLES}, training=training)
            state.update({name: _SETTINGS[name] for name in _SETTINGS.keys() & state.keys()})
            state.update({name: state[name].copy() for name in ("_parameters", "_modules")})
            if quantizers.is_quantizer(module):
                state["forward"] = idle_quantizer.forward
            elif buffers := own_buffers(module):
                with torch.inference_mode(False):
                    state["_buffers"] = {
                        k: v if v is None else v.clone() for k, v in buffers.items()
                    }
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        for state, before in states:
            state.clear()
            state.update(before)
        for module, kind in classes:
            if type(module) is not kind:  # the pass ended inside one of peft's parametrizations
                module.__class__ = kind
        random.setstate(python)
        np.random.set_state(numpy)


def _never(saved: None) -> Tensor:
    raise AssertionError("a probe has no backward pass")
