"""An `Export` of a model that several ranks hold. Every rank makes the same calls."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport.errors import InputError, QExportError, TransferError
from qexport.export.delta import Deltas
from qexport.export.export import Export, bucket_device, check_send_arguments
from qexport.export.sharded_stream import ShardedStream
from qexport.export.sharded_verify import verify
from qexport.export.stream import Stream
from qexport.export.update import DEFAULT_TIMEOUT, Update
from qexport.export.verify import Verification
from qexport.planning import amax, checks
from qexport.planning.planner import BoundPlan
from qexport.planning.shard_map import assemble, manifest
from qexport.sources.source import Source
from qexport.transport.buffers import Buffers, HostPool
from qexport.transport.ranks import Call, Team
from qexport.wire import checkpoint
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE, Bucket, bucket_layouts
from qexport.wire.sender import Receipt, Report, Sender

_ITERATION_RUN = 64 << 20


class ShardedExport(Export):
    """`plan` and `config` are as of the last call that all ranks made: one alone may read them."""

    def __init__(
        self,
        team: Team,
        read: Callable[[], Source],
        plan: Callable[[Source], BoundPlan],
        options: str,
        timeout: float,
    ) -> None:
        self._team, self._read, self._plan, self._timeout = team, read, plan, timeout
        self._options = options
        self._pool, self._deltas, self._version = HostPool(), Deltas(), 0
        self._sending: ShardedStream | None = None
        with team.together("export_for_rollout", timeout) as call:
            self._agree_on_plan(call)
            if self._sharded.bound.source.is_loaded():
                self._check(call)
            call.meet("the end")

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        with self._team.together("the iteration", self._timeout) as call:
            self._begin(call)
            stream = self._sharded.during(call, range(self._team.size), _ITERATION_RUN)
            for bucket in self._buckets(stream, _ITERATION_RUN, self._team.device):
                for name, view in bucket.tensors():
                    yield name, view.clone()

    def buckets(
        self,
        bucket_size: int = DEFAULT_BUCKET_SIZE,
        *,
        device: torch.device | str | None = None,
        ranks: Sequence[int] | None = None,
    ) -> Iterator[Bucket]:
        with self._team.together("buckets", self._timeout) as call:
            receivers = self._positions(ranks)
            self._begin(call, f"bucket_size={bucket_size!r}, ranks={receivers}")
            stream = self._sharded.during(call, receivers, bucket_size)
            yield from self._buckets(stream, bucket_size, self._device(stream, device))

    def save(
        self, directory: str | os.PathLike[str], *, shard_size: int = checkpoint.DEFAULT_SHARD_SIZE
    ) -> Path:
        with self._team.together("save", self._timeout) as call:
            self._begin(call, f"shard_size={shard_size!r}")
            stream, path = self._sharded.during(call, [0], shard_size), Path(directory)
            buffers = Buffers(HostPool().lease(torch.device("cpu")).allocate)
            buckets, bound = stream.buckets(shard_size, buffers), stream.bound
            if self._team.rank == 0:
                path = checkpoint.write(path, bound.plan, buckets, bound.source.tokenizer_files())
            else:
                list(buckets)
            call.meet("the end")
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
        started = time.perf_counter()
        usable = isinstance(timeout, int | float) and 0 < timeout < float("inf")
        with self._team.together("send", timeout if usable else self._timeout) as call:
            check_send_arguments(_Nobody() if sender is None else sender, timeout, version)
            bucket_layouts((), bucket_size)
            last = max(self._version, getattr(sender, "version", None) or 0)
            options = f"bucket_size={bucket_size}, version={version}"
            said = self._begin(call, options, [sender is not None, last])
            receivers = [rank for rank, (sends, _) in enumerate(said) if sends]
            if not receivers:
                raise InputError("No rank passed a sender to send, and at least one must.")
            version = max(last for _, last in said) + 1 if version is None else version
            # Two buckets, the staging buffer and the routes then fit in two of the size asked for.
            bucket_size = max(1, bucket_size // 2)
            stream = self._sending = self._sharded.during(call, receivers, bucket_size)
            checked = time.perf_counter() - started
            try:
                report = super().send(
                    _Nobody() if sender is None else sender,
                    bucket_size=bucket_size,
                    timeout=timeout,
                    version=version,
                    delta=delta and sender is not None,
                )
            finally:
                self._sending = None
            counts = _finish(stream, None)
        clipped, encoded = map(sum, zip(*counts, strict=True))
        return dataclasses.replace(
            report,
            seconds=time.perf_counter() - started,
            stages=report.stages | {"check": checked},
            clipped=clipped / max(1, encoded),
        )

    def verify(self) -> Verification:
        with self._team.together("verify", self._timeout) as call:
            self._begin(call)
            stream = self._sharded.during(call, range(self._team.size), DEFAULT_BUCKET_SIZE)
            buckets = self._buckets(stream, DEFAULT_BUCKET_SIZE, self._team.device)
            return verify(stream, DEFAULT_BUCKET_SIZE, buckets)

    def _current(self) -> Stream:
        return self._sharded

    def _checked(self) -> Stream:
        assert self._sending is not None
        return self._sending

    def _update(self, sender: Sender, timeout: float) -> Update:
        assert self._sending is not None
        return _TeamUpdate(sender, timeout, self._sending)

    def _device(self, stream: Stream, asked: torch.device | str | None) -> torch.device:
        return self._team.device if asked is None else bucket_device(stream, asked)

    def _agree_on_plan(self, call: Call) -> None:
        source = self._read()
        shared = call.share(f"the plan ({self._options})", manifest(source))
        whole, shard_map = assemble(source, shared, self._team.name)
        bound = self._plan(whole)
        self._replicated_amax = amax.ReplicatedAmax(bound, shard_map)
        self._stream = self._sharded = ShardedStream(bound, shard_map)
        self._stale = False

    def _begin(self, call: Call, options: str = "", say: Any = None) -> list[Any]:
        """Plan again if any rank's model has changed, and check. Returns what each rank said."""
        bound = self._sharded.bound
        label = f"plan {bound.plan.fingerprint[:8]} ({options})"
        said = call.meet(label, [self._stale or bound.source.changed(), say])
        if any(changed for changed, _ in said):
            self._stale = True
            self._agree_on_plan(call)
        self._check(call)
        return [each for _, each in said]

    def _check(self, call: Call) -> None:
        bound, shard_map = self._sharded.bound, self._sharded.shard_map
        bound.source.prepare()
        amax.measure_together(call, bound, shard_map)
        checks.check_shared_scales(bound)
        self._replicated_amax.require_equal(call)
        call.meet("the checks")

    def _positions(self, ranks: Sequence[int] | None) -> list[int]:
        known = self._team.ranks
        if ranks is None:
            return list(range(len(known)))
        if not isinstance(ranks, Sequence) or not ranks or any(it not in known for it in ranks):
            raise InputError(
                f"ranks must list some of the global ranks that hold the model, {known}, not"
                f" {ranks!r}."
            )
        return sorted({known.index(rank) for rank in ranks})


class _Nobody:
    """The sender of a rank that has none."""

    def begin(self, plan: Any, version: int) -> None: ...
    def send(self, bucket: Bucket) -> None: ...
    def commit(self) -> None: ...
    def abort(self, error: BaseException) -> None: ...


class _TeamUpdate(Update):
    """No engine commits until every engine has all its buckets."""

    def __init__(self, sender: Sender, timeout: float, stream: ShardedStream) -> None:
        super().__init__(sender, timeout)
        self._stream = stream

    def commit(self) -> Receipt:
        self.wait()
        self._stream.call.meet("the commit")
        try:
            return super().commit()
        except QExportError as error:
            _finish(self._stream, error)
            raise

    def abort(self, error: BaseException) -> None:
        self._stream.call.fail(error)  # first, since the sender may be slow to answer this too
        super().abort(error)


def _finish(stream: ShardedStream, error: QExportError | None) -> list[list[int]]:
    """Learn which engines committed. Raises unless all did, or this rank has `error` to raise."""
    team = stream.call.team
    said = stream.call.meet("the end", [error and str(error), stream.clipped, stream.encoded])
    failed = [rank for rank, (message, *_) in enumerate(said) if message is not None]
    if failed:
        done = [rank for rank in stream.receivers if rank not in failed]
        note = (
            f"The sender on {team.name(done)} did commit." if done else "No other sender committed."
        )
        if error is None:
            raise TransferError(
                f"The commit failed on {team.name(failed)}: {said[failed[0]][0]} {note}"
            )
        if done:
            error.add_note(note)
    return [counts for _, *counts in said]
