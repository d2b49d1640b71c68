"""An `Export` of a model that one process holds."""

import copy
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport.errors import InputError
from qexport.export.delta import Deltas
from qexport.export.encoder import quantized_elements
from qexport.export.stream import Stream
from qexport.export.update import DEFAULT_TIMEOUT, Update
from qexport.export.verify import Verification, verify
from qexport.export.weight_source import weight_source
from qexport.planning import checks
from qexport.planning.planner import MTP, BoundPlan
from qexport.transport.buffers import Buffers, HostPool
from qexport.wire import checkpoint
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, Bucket
from qexport.wire.plan import Plan
from qexport.wire.sender import Report, Sender


class Export:
    """A lazy view of a live model in an engine's layout. Make it once, and use it every step.

    Every use reads the weights and ranges as they are then, and changes nothing in the trainer.
    If quantizers or adapters were added, removed or reconfigured, it plans again first.
    """

    def __init__(self, bind_plan: Callable[[], BoundPlan]) -> None:
        self._bind_plan = bind_plan
        self._stream = Stream(bind_plan())
        self._pool = HostPool()
        self._deltas = Deltas()
        self._version = 0
        checks.check_early(self._stream.bound)

    @property
    def plan(self) -> Plan:
        """What will be sent."""
        return self._current().bound.plan

    @property
    def config(self) -> dict[str, Any]:
        """The engine's `config.json`."""
        return copy.deepcopy(self.plan.config)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor under the engine's name, layer by layer. The tensors are the caller's."""
        return self._checked().tensors()

    def __repr__(self) -> str:
        return f"<Export: {self._stream.bound.plan.summary().splitlines()[0]}>"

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
        if ranks is not None and list(ranks) != [own_rank := _own_rank()]:
            raise InputError(f"ranks is {ranks!r}, but only rank {own_rank} holds this model.")
        stream = self._checked()
        stream.runs(bucket_size)
        return self._buckets(stream, bucket_size, bucket_device(stream, device))

    def save(
        self, directory: str | os.PathLike[str], *, shard_size: int = checkpoint.DEFAULT_SHARD_SIZE
    ) -> Path:
        """Write a checkpoint that an engine starts from. It appears whole or not at all.

        An earlier export in `directory` is replaced. Any other folder with files is refused.
        """
        stream = self._checked()
        stream.runs(shard_size)
        buffers = Buffers(HostPool().lease(torch.device("cpu")).allocate)
        source = stream.bound.source
        return checkpoint.write(
            Path(directory),
            stream.bound.plan,
            stream.buckets(shard_size, buffers),
            tokenizer_files=source.tokenizer_files(),
        )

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

        Args:
            sender: With several ranks, `None` on those that feed no engine.
            timeout: The longest that any one wait may take, in seconds.
            version: By default, the last one plus one.
            delta: Send only what changed since the version that the engine holds. An engine that
                cannot take that gets everything, and the report's notes say why.
        """
        started = time.perf_counter()
        check_send_arguments(sender, timeout, version)
        assert sender is not None
        stream = self._checked()
        stream.runs(bucket_size)
        plan = stream.bound.plan
        if version is None:
            version = max(self._version, getattr(sender, "version", None) or 0) + 1
        stages = {"check": time.perf_counter() - started}

        if take_companions := getattr(sender, "take_companions", None):
            take_companions(stream.bound.source.tokenizer_files())
        if delta:
            sender = self._deltas.wrap(sender, bucket_size)
        update = self._update(sender, timeout)
        lease = self._pool.lease(bucket_device(stream, getattr(sender, "device", None)))
        try:
            update.begin(plan, version)
            buffers = Buffers(getattr(sender, "allocate", None) or lease.allocate, 2, update.wait)
            stages["encode"] = update.send_all(stream.buckets(bucket_size, buffers))
            receipt = update.commit()
        except BaseException as error:
            update.abort(error)
            raise
        lease.release()  # only now: after a failure, a late call may still read a buffer
        self._version = version
        stale = [f"MTP head not updated: {plan.skips[MTP]}."] if MTP in plan.skips else []
        return Report(
            version=version,
            bytes_sent=update.bytes_sent if receipt.bytes_sent is None else receipt.bytes_sent,
            seconds=time.perf_counter() - started,
            stages={**stages, **update.seconds},
            clipped=stream.clipped / max(1, quantized_elements(stream.bound.items)),
            paused_seconds=receipt.paused_seconds,
            notes=(*receipt.notes, *stale),
            bytes_saved=receipt.bytes_saved,
            changed=receipt.changed,
        )

    def as_weight_source(self) -> Any:
        """The export as vLLM's `WeightSource`. Each pass reads the weights as they are then.

        With several ranks, all of them iterate it together, and each gets every tensor.
        """
        return weight_source(self)

    def verify(self) -> Verification:
        """Decode the export, and compare it with the output of the trainer's own quantizers."""
        stream = self._checked()
        buckets = self._buckets(stream, DEFAULT_BUCKET_SIZE, bucket_device(stream, None))
        return verify(stream.runs(DEFAULT_BUCKET_SIZE), buckets)

    def _buckets(self, stream: Stream, bucket_size: int, device: torch.device) -> Iterator[Bucket]:
        lease = self._pool.lease(device)
        yield from stream.buckets(bucket_size, Buffers(lease.allocate))
        lease.release()

    def _update(self, sender: Sender, timeout: float) -> Update:
        return Update(sender, timeout)

    def _current(self) -> Stream:
        if self._stream.bound.source.changed():
            self._stream = Stream(self._bind_plan())
        return self._stream

    def _checked(self) -> Stream:
        stream = self._current()
        checks.check(stream.bound)
        return stream


def bucket_device(stream: Stream, asked: torch.device | str | None) -> torch.device:
    if asked is None:
        return stream.bound.source.device()
    try:
        return torch.empty(0, device=asked).device  # with its index filled in
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"Buckets cannot be put on the device {asked!r}: {error}") from None


def _own_rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")


def check_send_arguments(sender: object, timeout: object, version: object) -> None:
    if not isinstance(sender, Sender):
        raise InputError(
            f"send needs a Sender, with begin, send, commit and abort, not {sender!r:.100}."
            " Make one with qexport.connect, qexport.LocalEngine or qexport.Receiver."
        )
    check_timeout(timeout)
    if version is not None and (type(version) is not int or version < 0):
        raise InputError(f"version must be a whole number from 0 up, not {version!r}.")
