"""`export_for_rollout`, and the `Export` that it returns."""

import copy
import difflib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport import checkpoint, preflight
from qexport.delta.sender import Deltas
from qexport.dtypes import COMPUTE_DTYPES
from qexport.encoder import quantized_elements
from qexport.errors import InputError
from qexport.layouts import FOLDED, LAYOUTS
from qexport.plan import Plan
from qexport.planner import MTP, Program, make_program
from qexport.sharded.assemble import alone
from qexport.sharded.team import team_of
from qexport.sources import read_source
from qexport.sources.base import Request
from qexport.stream import Stream
from qexport.transfer.bucket import DEFAULT_BUCKET_SIZE, Bucket
from qexport.transfer.buffers import Buffers, HostPool
from qexport.transfer.sender import Report, Sender
from qexport.transfer.update import DEFAULT_TIMEOUT, Update
from qexport.verify import Verification, verify


def export_for_rollout(
    model: Any,
    keep_attrs: bool = True,
    *,
    layout: str = FOLDED,
    hf_config: Any = None,
    dtype: torch.dtype | None = None,
    group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> "Export":
    """Plan the export of a model's weights to an inference engine.

    Args:
        model: A Transformers or Megatron-Core model, wrapped or not, or a list of Megatron's
            virtual-pipeline chunks.
        keep_attrs: In the folded layout, send the quantizers' attributes so that the engine can
            quantize activations as the trainer does. Otherwise the export is a plain checkpoint.
        layout: `"folded"`, `"compressed-tensors"`, `"modelopt"` or `"fp8"`.
        hf_config: The Transformers config of a Megatron model.
        dtype: What the engine computes in. By default, what the forward pass computes in.
        group: The process group of the ranks that hold this model. By default, all. Each
            of them makes this call, and every later one.
        timeout: The longest that a rank waits for the others, in seconds. `send` has its own.

    Raises:
        UnsupportedError: The layout cannot hold this model exactly.
    """
    if not isinstance(keep_attrs, bool):
        raise InputError(f"keep_attrs must be True or False, not {keep_attrs!r}.")
    if layout not in LAYOUTS:
        close = difflib.get_close_matches(str(layout), LAYOUTS, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"There is no layout {layout!r}.{hint} Layouts: {', '.join(LAYOUTS)}.")
    if dtype is not None and dtype not in COMPUTE_DTYPES:
        raise InputError(f"dtype must be one of {COMPUTE_DTYPES}, not {dtype!r}.")
    request = Request(absorb=layout == FOLDED and not keep_attrs, dtype=dtype, hf_config=hf_config)
    _check_timeout(timeout)
    read = functools.partial(read_source, model, request)
    plan = functools.partial(make_program, layout=layout, keep_attrs=keep_attrs)
    if (team := team_of(group)) is None:
        return Export(lambda: plan(alone(read())))
    from qexport.sharded.export import ShardedExport

    return ShardedExport(team, read, plan, f"{layout=}, {keep_attrs=}, {dtype=}", timeout)


class Export:
    """A lazy view of a live model in an engine's layout. Make it once, and use it every step.

    Every use reads the weights and ranges as they are then, and changes nothing in the trainer.
    If quantizers or adapters were added, removed or reconfigured, it plans again first.
    """

    def __init__(self, make_program: Callable[[], Program]) -> None:
        self._make_program = make_program
        self._stream = Stream(make_program())
        self._pool = HostPool()
        self._deltas = Deltas()
        self._version = 0
        if self._stream.program.source.device().type != "meta":
            preflight.check(self._stream.program)

    @property
    def plan(self) -> Plan:
        """What will be sent."""
        return self._current().program.plan

    @property
    def config(self) -> dict[str, Any]:
        """The engine's `config.json`."""
        return copy.deepcopy(self.plan.config)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor under the engine's name, layer by layer. The tensors are the caller's."""
        return self._checked().tensors()

    def __repr__(self) -> str:
        return f"<Export: {self._stream.program.plan.summary().splitlines()[0]}>"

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
        source = stream.program.source
        return checkpoint.write(
            Path(directory),
            stream.program.plan,
            stream.buckets(shard_size, buffers),
            companions=source.companions(),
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
        plan = stream.program.plan
        if version is None:
            version = max(self._version, getattr(sender, "version", None) or 0) + 1
        stages = {"check": time.perf_counter() - started}

        if take_companions := getattr(sender, "take_companions", None):
            take_companions(stream.program.source.companions())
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
            stages=stages | update.seconds,
            clipped=stream.clipped / max(1, quantized_elements(stream.program.jobs)),
            paused_seconds=receipt.paused_seconds,
            notes=(*receipt.notes, *stale),
            bytes_saved=receipt.bytes_saved,
            changed=receipt.changed,
        )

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
        if self._stream.program.source.changed():
            self._stream = Stream(self._make_program())
        return self._stream

    def _checked(self) -> Stream:
        stream = self._current()
        preflight.check(stream.program)
        return stream


def bucket_device(stream: Stream, asked: torch.device | str | None) -> torch.device:
    if asked is None:
        return stream.program.source.device()
    try:
        return torch.empty(0, device=asked).device  # with its index filled in
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"Buckets cannot be put on the device {asked!r}: {error}") from None


def _own_rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")


def check_send_arguments(sender: object, timeout: object, version: object) -> None:
    if not isinstance(sender, Sender):
        raise InputError(
            f"send needs a Sender, with begin, send, commit and abort, not {sender!r:.100}."
            " Make one with qexport.connect, qexport.LocalEngine or qexport.Receiver."
        )
    _check_timeout(timeout)
    if version is not None and (type(version) is not int or version < 0):
        raise InputError(f"version must be a whole number from 0 up, not {version!r}.")
