"""`Export`: a live model in an engine's layout, and each way to use it."""

import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qexport.arguments import (
    DEFAULT_TIMEOUT,
    ByteCount,
    usable_device,
    user_path,
    validated,
)
from qexport.errors import InputError
from qexport.export.state import ExportState
from qexport.export.step_guard import StepGuard
from qexport.export.update import send_update
from qexport.export.verification import Verification
from qexport.export.weight_source import WeightSource, weight_source
from qexport.sources.tokenizer_files import require_savable, with_tokenizer
from qexport.transport.buffers import Buffers, HostPool
from qexport.transport.ranks import Ranks
from qexport.wire import checkpoint
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, Bucket
from qexport.wire.plan import Plan
from qexport.wire.sender import Report, Sender

if TYPE_CHECKING:
    from qexport.training.types import Calibration, Tokenizer


class Export:
    """A lazy view of a live model in an engine's layout. Make it once, and use it every step.

    Every use reads the weights and their amax as they are then, and changes nothing in the trainer.
    If quantizers or adapters were added, removed or reconfigured, it plans again first. With
    several ranks, all of them make every call.
    """

    def __init__(self, state: ExportState) -> None:
        self._state = state

    @property
    def plan(self) -> Plan:
        """What will be sent. One of several ranks may read it alone, and `config` too."""
        return self._state.current().plan

    @property
    def config(self) -> dict[str, Any]:
        """The engine's `config.json`."""
        return copy.deepcopy(self.plan.config)

    @property
    def base(self) -> "Export":
        """With `adapter_only`, the export of the model without its adapter. All ranks ask."""
        raise InputError("Only an export with adapter_only=True has a base. This one is whole.")

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor under the engine's name, layer by layer. The tensors are the caller's."""
        state = self._state

        def start(call: Ranks) -> Iterator[tuple[str, Tensor]]:
            guard = state.check(call).guard
            return state.stream.tensors(call, guard)

        return state.ranks.iterate("the iteration", state.timeout, start)

    def __repr__(self) -> str:
        return f"<Export: {self._state.stream.bound.plan.summary().splitlines()[0]}>"

    def buckets(
        self,
        bucket_size: int = DEFAULT_BUCKET_SIZE,
        *,
        device: torch.device | str | None = None,
        ranks: Sequence[int] | None = None,
    ) -> Iterator[Bucket]:
        """The export as flat buffers. A bucket is valid until the next is asked for.

        Args:
            bucket_size: In bytes. A fusion group above it gets a larger bucket.
            device: Where the buckets are. By default, where the weights are.
            ranks: The ranks that get the buckets. By default, all.
        """

        def start(call: Ranks) -> Iterator[Bucket]:
            receivers = _within_group(call, ranks)
            guard = self._state.check(call, f"bucket_size={bucket_size!r}, ranks={receivers}").guard
            return self._buckets(call, receivers, bucket_size, device, guard)

        return self._state.ranks.iterate("buckets", self._state.timeout, start)

    def save(
        self,
        directory: str | os.PathLike[str],
        tokenizer: "Tokenizer | None" = None,
        *,
        shard_size: int = checkpoint.DEFAULT_SHARD_SIZE,
    ) -> Path:
        """Write a checkpoint that an engine starts from. No loader ever finds a part of one.

        An earlier export in `directory` is replaced, but for the files that a user added or edited.
        Any other folder with files is refused.

        Args:
            tokenizer: Or a processor. By default, the one given to `quantize`, else the one saved
                beside the model.
        """
        state = self._state
        with state.ranks.collective("save", state.timeout) as call:
            path = _save_path(directory, shard_size)
            require_savable(tokenizer)
            guard = state.check(call, f"shard_size={shard_size!r}").guard
            buffers = Buffers(HostPool().lease(torch.device("cpu")).allocate)  # too large to keep
            buckets, bound = (
                state.stream.buckets(call, [0], shard_size, buffers, guard=guard),
                state.stream.bound,
            )
            if call.rank == 0:
                files = with_tokenizer(bound.source.tokenizer_files(), tokenizer)
                checkpoint.write(path, bound.plan, buckets, files, timeout=state.timeout)
            else:
                list(buckets)  # it gets none, and encodes its share meanwhile
            call.barrier("the end")
        return path

    def send(
        self,
        sender: Sender | None,
        *,
        bucket_size: int = DEFAULT_BUCKET_SIZE,
        timeout: float = DEFAULT_TIMEOUT,
        version: int | None = None,
        delta: bool = False,
    ) -> Report:
        """Update an engine. The next bucket is encoded while the last one travels.

        Weights that change before all are read abort it. After any failure or Ctrl-C, the error's
        notes say which version is served.

        Args:
            sender: With several ranks, `None` on those that feed no engine.
            timeout: The longest that any one wait may take, in seconds.
            version: Up to 2**63 - 1. By default, one above the last that this export or this
                sender was given, or that the engine holds.
            delta: Send only what changed since the version that the engine holds. An engine that
                cannot take that gets everything, and the report's notes say why.
        """
        return send_update(self._state, sender, bucket_size, timeout, version, delta)

    def recalibrate(
        self, calibration: "Calibration | None" = None, *, tokenizer: "Tokenizer | None" = None
    ) -> None:
        """With `recipe=`, measure the static amax of activations afresh, on the current weights.

        That of the weights needs no call, since every pass measures it.

        Args:
            calibration: By default, the data that was last given.
        """
        self._state.recalibrate(calibration, tokenizer)

    def as_weight_source(self) -> WeightSource:
        """The export as vLLM's `WeightSource`. Each pass reads the weights as they are then.

        With several ranks, all of them iterate it together, and each gets every tensor.
        """
        return weight_source(self)

    def verify(self, engine: Sender | None = None) -> Verification:
        """Compare the export, and the trainer's kernels, with an independent reference.

        That is ModelOpt's own arithmetic, or the format's plain definition where ModelOpt's needs a
        GPU. Neither the trainer nor the engine is changed.

        Args:
            engine: A `LocalEngine`, or a connection to vLLM's plugin. What each of its layers
                multiplies by is then compared too, so call this before the next optimizer step.
                With several ranks, `None` on those that feed no engine.
        """
        from qexport.export.verify import verify  # it loads ModelOpt, which a send does not need

        state = self._state
        with state.ranks.collective("verify", state.timeout) as call:
            state.check(call)
            everyone = range(call.size)
            routes = state.stream.routes(call, everyone, DEFAULT_BUCKET_SIZE)
            buckets = self._buckets(call, everyone, DEFAULT_BUCKET_SIZE, None)
            report = verify(call, state.stream, routes, buckets, engine, state.timeout)
            recipe = None if state.recipe is None else state.recipe.name
            return dataclasses.replace(report, passes=state.forward_passes(call), recipe=recipe)

    def _buckets(
        self,
        call: Ranks,
        receivers: Sequence[int],
        bucket_size: int,
        device: torch.device | str | None,
        guard: StepGuard | None = None,
    ) -> Iterator[Bucket]:
        stream = self._state.stream
        lease = self._state.pool.lease(
            stream.device(call) if device is None else usable_device(device),
            pinned=stream.encoding_device(call).type == "cuda",
        )
        buckets = stream.buckets(call, receivers, bucket_size, Buffers(lease.allocate), guard=guard)

        def then_release() -> Iterator[Bucket]:
            yield from buckets
            lease.release()

        return then_release()


def state_of(export: Export) -> ExportState:
    """For the rest of qexport. It is no method, since those of `Export` are public."""
    return export._state  # noqa: SLF001


@validated
def _save_path(directory: str | os.PathLike[str], shard_size: ByteCount) -> Path:
    """Checks `save`'s arguments once the ranks are in step, so that a mistake is raised on all."""
    return user_path(directory)


def _within_group(call: Ranks, global_ranks: Sequence[int] | None) -> list[int]:
    known = call.global_ranks
    if global_ranks is None:
        return list(range(call.size))
    asked = list(global_ranks) if isinstance(global_ranks, Iterable) else []
    if not asked or any(rank not in known for rank in asked):
        raise InputError(
            f"ranks must list some of the global ranks that hold the model, {known}, not"
            f" {global_ranks!r}."
        )
    return sorted({known.index(rank) for rank in asked})
