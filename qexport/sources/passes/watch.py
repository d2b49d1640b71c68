"""Decides, from the passes that were seen, whether a model trains the weights that it exports."""

import logging
import weakref
from collections.abc import Iterator
from itertools import chain, repeat
from operator import attrgetter, contains, itemgetter
from typing import Any, get_args

import torch
from torch import nn

from qexport.sources import lora, wrappers
from qexport.sources.megatron.chunks import bare_chunks, is_megatron
from qexport.sources.passes import hooks, probe
from qexport.sources.passes.code import CodeOf
from qexport.sources.passes.weights import PassKind, WatchedWeight, inventory
from qexport.sources.source import Bypass, PassesSeen
from qexport.sources.walk import UNQUANTIZED

log = logging.getLogger(__name__)

TWIN = "_qexport_twin"
"""On the modules of a `qexport.training.twin.QuantizedTwin`."""

_settled: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def watch_passes(model: Any) -> None:
    """From now on, see what the model's forward passes do with its quantized weights."""
    for root in _roots(model):
        found = inventory(root)
        hooks.install(root, found)
        if isinstance(model, nn.Module):
            lora.expect_autocast(found.modules, wrappers.autocast_dtype(model))


def forget(models: list[nn.Module]) -> None:
    """They have lost their quantizers."""
    for model in models:
        _settled.discard(wrappers.unwrap(model))
        hooks.forget(model)


def settle_unquantized(model: Any) -> list[Bypass]:
    """Find the weights that the model trains unquantized, unless that has been done.

    Returns those that a pass has read without their quantizers, for the caller to report.
    """
    roots = _roots(model)
    weights = (it for root in roots for it in inventory(root).weights)
    read = (it.history.reader and not it.is_sent_unquantized for it in weights)
    if all(root in _settled for root in roots) and not any(read):
        return []
    watch = Watch(model)
    watch.watch_next()
    watch.reported()
    return [it for it in watch.bypasses() if it.reader]


class Watch:
    """Made before a model is read, since it settles which weights the model trains unquantized.

    Args:
        dtype: The dtype that the caller says the forward pass computes in.
    """

    def __init__(self, model: Any, dtype: torch.dtype | None = None) -> None:
        self._model = model
        self._weights: list[WatchedWeight] = []
        self._entries: list[nn.Module] = []
        self._can_probe, self._autocast, self._has_trained = False, None, False
        for root in _roots(model):
            found = inventory(root)
            self._weights += found.weights
            self._entries += hooks.install(root, found)
        self._histories = [(it, it.history) for it in self._weights]
        self._unquantized: set[WatchedWeight] = set()
        if not self._weights or is_megatron(model):
            return
        if TWIN in vars(root):  # its trainer was probed, and it cannot run
            self._mark(set(), set())
            return
        _settled.add(root)
        self._autocast = _autocast(model, dtype)
        lora.expect_autocast(found.modules, self._autocast)
        self._can_probe = probe.can_run(model, found)
        if self._can_probe:
            self._code = CodeOf(found.modules)
            self._probe()
        else:
            self._mark(probe.unquantized_in_blank_copy(root, self._weights), set())

    def changed(self) -> bool:
        """Probe again if code was replaced, or was at fault. Whether the plan is outdated then."""
        if not self._can_probe:
            return False
        if self._code.fingerprint() == self._probed and not self.bypasses():
            return False
        before = self.skips()
        if probe.can_run(self._model, inventory(self._model)):
            self._probe()
        return self.skips() != before

    def skips(self) -> dict[str, str]:
        """The quantizers that are left out of the export, with the reason."""
        reason = "the model's forward pass never calls it"
        unquantized = (it for it in self._weights if it in self._unquantized)
        return {f"{it.name}_quantizer": reason for it in unquantized}

    def bypasses(self) -> list[Bypass]:
        found: list[Bypass] = []
        readers = chain.from_iterable(map(dict.values, self._readers()))
        if not self._unquantized and not any(readers):
            return found
        for weight, history in self._histories:
            if weight not in self._unquantized:
                if any(history.readers.values()):
                    found.append(Bypass(weight.name, history.reader))
            elif None in history.readers.values():
                found.append(Bypass(weight.name, None))
        return found

    def reported(self) -> None:
        """The caller has been told of the bypasses, so one sound pass in training ends them."""
        for weight in self._weights:
            weight.history.reported = weight.history.reader is not None

    def watch_next(self) -> None:
        hooks.watch_next(self._entries)
        if not self._has_trained and any(map(contains, self._readers(), repeat("training"))):
            self._has_trained = True
            self._warn_of_unreached()

    def seen(self) -> PassesSeen:
        """On this rank."""
        histories = [it.history.readers for it in self._weights if not it.is_sent_unquantized]
        kinds = {kind for each in histories for kind in each}
        best = next((it for it in get_args(PassKind) if it in kinds), None)
        by = best and best.removeprefix("no_grad ")
        return PassesSeen(by, len(histories), sum(best not in each for each in histories))

    def _readers(self) -> Iterator[dict[PassKind, str | None]]:
        """Of each weight. Every send asks, so no line of Python runs for each."""
        return map(attrgetter("readers"), map(itemgetter(1), self._histories))

    def _warn_of_unreached(self) -> None:
        """What a probe or an evaluation did with a weight says nothing of the trainer's loss."""
        unreached = (it for it, history in self._histories if "training" not in history.readers)
        if names := [it.name for it in unreached if it not in self._unquantized]:
            log.warning(
                "%s%s: exported quantized, but no training pass was seen to use it. That is right"
                " for a layer that the batches do not reach. If a fused loss or a compiled function"
                " takes the weight, it may train unquantized: leave it out of the recipe then.",
                names[0],
                f" and {len(names) - 1} more" if len(names) > 1 else "",
            )

    def _probe(self) -> None:
        self._probed = self._code.fingerprint()
        found = probe.probe(wrappers.unwrap(self._model), self._weights, self._autocast)
        self._mark(found.unquantized, found.quantized)
        for weight in self._weights:
            reader = found.readers.get(weight)
            if reader is not None or weight in found.quantized:
                weight.history.note("probe", reader and reader.name)
            else:
                weight.history.readers.pop("probe", None)

    def _mark(self, unquantized: set[WatchedWeight], quantized: set[WatchedWeight]) -> None:
        """What an earlier probe found holds for the weights that this one did not reach."""
        earlier = {it for it in self._weights if it.is_sent_unquantized}
        self._unquantized = unquantized = unquantized | (earlier - quantized)
        news = [it for it in self._weights if (it in unquantized) != it.is_sent_unquantized]
        for weight in news:
            marks = vars(weight.module).get(UNQUANTIZED, frozenset())
            vars(weight.module)[UNQUANTIZED] = marks ^ {weight.attr}
            if weight not in unquantized:
                weight.history.readers.clear()
        if names := [it.name for it in news if it in unquantized]:
            log.warning(
                "%s%s: the model multiplies by the weight without calling its quantizer. So it"
                " trains unquantized, and is exported so.",
                names[0],
                f" and {len(names) - 1} more" if len(names) > 1 else "",
            )


def _roots(model: Any) -> list[nn.Module]:
    return bare_chunks(model) if is_megatron(model) else [wrappers.unwrap(model)]


def _autocast(model: nn.Module, asked: torch.dtype | None) -> torch.dtype | None:
    """The autocast that the trainer is expected to run under."""
    device = next(model.parameters()).device
    found = wrappers.autocast_dtype(model) or lora.current_autocast(device) or asked
    return found if found in (torch.bfloat16, torch.float16) else None
