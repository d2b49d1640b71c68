"""One send, from the checks to the report. `Update.run` has its steps in order.

It is the same for one process as for many ranks, and for a delta as for a full update.
"""

import dataclasses
import time
from collections.abc import Iterator
from typing import Annotated

import pydantic
import torch

from qexport.arguments import ByteCount, MustBe, Timeout, timeout_or, usable_device, validated
from qexport.engines.connection import Connection
from qexport.errors import InputError, QExportError, TransferError
from qexport.export.baseline import Baseline
from qexport.export.outcome import UpdateOutcome
from qexport.export.replay import BaselineReplay, ExportReplay
from qexport.export.sender_thread import SenderThread
from qexport.export.sole_send import sole_send
from qexport.export.state import ExportState
from qexport.export.stream import Counts, Stream
from qexport.sources.source import MTP, SPLIT_INPUT
from qexport.transport.buffers import Buffers, Lease, buffer_sizes
from qexport.transport.gpu_memory import asked_device
from qexport.transport.ranks import Ranks
from qexport.wire.bucket import Bucket
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Receipt, Report, Sender, SenderOptions
from qexport.wire.target import SenderTarget, Target

HIGHEST_VERSION = 2**63 - 1
Version = Annotated[
    Annotated[int, pydantic.Field(ge=0, le=HIGHEST_VERSION)] | None,
    MustBe("a whole number from 0 up to 2**63 - 1"),
]

_MAKE_ONE = "Make one with qexport.connect, qexport.LocalEngine or qexport.Receiver."


def send_update(
    state: ExportState,
    sender: Sender | None,
    bucket_size: int,
    timeout: float,
    version: int | None,
    delta: bool,
) -> Report:
    started, outcome = time.perf_counter(), UpdateOutcome(state, sender)
    seconds = timeout_or(timeout, state.timeout)
    try:
        # The arguments are checked inside, so that one rank's mistake is raised on all.
        with state.ranks.collective("send", seconds) as call, sole_send(sender):
            return Update(state, call, outcome, bucket_size, timeout, version, delta).run(started)
    except BaseException as error:
        outcome.note_on(error)
        raise


class Update:
    """Every rank makes one, within `call`. Ranks that feed no engine have no sender."""

    @validated
    def __init__(
        self,
        state: ExportState,
        call: Ranks,
        outcome: UpdateOutcome,
        bucket_size: ByteCount,
        timeout: Timeout,
        version: Version,
        delta: bool,
    ) -> None:
        self._state, self._call, self._timeout = state, call, timeout
        self._bucket_size, self._asked_version = bucket_size, version
        self._outcome, sender = outcome, outcome.sender
        self._options = SenderOptions(sender)
        target, self._why_full = _as_target(sender, delta)
        self._has_target = target is not None
        self._wait = not isinstance(sender, Target)  # ours read buckets on the caller's stream
        self._is_delta = delta and self._has_target and self._why_full is None
        if self._is_delta:
            asked_device()  # a mistake in it is raised before any engine hears of the update
        self._thread = SenderThread(target, timeout)
        self._baseline: Baseline | None = None
        self._replay: BaselineReplay | ExportReplay | None = None
        self._counts, self._bytes_sent, self._encode_seconds = Counts(), 0, 0.0

    def run(self, started: float) -> Report:
        call, thread = self._call, self._thread
        self._agree()
        stream, check_seconds = self._state.stream, time.perf_counter() - started
        plan = stream.bound.plan
        try:
            self._outcome.open(self._receivers)
            receipt = self._transfer(stream)
            counts = self._share_outcome(None)
        except BaseException as error:
            thread.interrupt()
            call.fail(error)  # first, since the target may be slow to answer the abort too
            self._outcome.abort(error, call, thread)
            if self._baseline is not None and not self._outcome.committed:
                self._baseline.gpu.free()  # its memory may be what the update lacked
            raise

        in_full = [f"Sent in full: {self._why_full}."] if self._why_full else []
        stale = [f"MTP head not updated: {plan.skips[MTP]}."] if MTP in plan.skips else []
        split = [f"{name}: {SPLIT_INPUT}." for name in stream.bound.source.split_inputs[:1]]
        return Report(
            version=self._outcome.version,
            bytes_sent=self._bytes_sent if receipt.bytes_sent is None else receipt.bytes_sent,
            seconds=time.perf_counter() - started,
            stages={"check": check_seconds, "encode": self._encode_seconds, **thread.seconds},
            clipped=counts.clipped / max(1, counts.encoded),
            paused_seconds=receipt.paused_seconds,
            notes=(*in_full, *receipt.notes, *stale, *split),
            bytes_saved=receipt.bytes_saved,
            changed=receipt.changed,
            outgrown=self._outgrown[0] or None,
            most_outgrown=self._outgrown[1] or None,
        )

    def _agree(self) -> None:
        """On the plan, the version and the ranks that receive. Refusals come here."""
        state, asked = self._state, self._asked_version
        given = state.given, self._outcome.sent.given
        last = max(*given, self._options.version()) if asked is None else None
        mine = [self._has_target, last]
        options = f"bucket_size={self._bucket_size}, version={asked}"
        values, self._guard, self._addresses = state.check(self._call, options, mine)
        self._receivers = [rank for rank, (has_target, _) in enumerate(values) if has_target]
        if not self._receivers:
            raise InputError(f"No rank passed a sender to send, and at least one must. {_MAKE_ONE}")
        self._outcome.version = _after(max(it for _, it in values)) if asked is None else asked
        if self._call.size > 1:
            # Two buckets, the scratch buffer and the routes then fit in two of the size asked for.
            self._bucket_size = max(1, self._bucket_size // 2)

    def _transfer(self, stream: Stream) -> Receipt:
        state, call, thread = self._state, self._call, self._thread
        self._outgrown = _most_outgrown(stream)
        routes = stream.routes(call, self._receivers, self._bucket_size)
        sizes = [route.layout.nbytes for route in routes]
        self._options.expect_buffers(buffer_sizes(sizes, self._bucket_size, 2))
        self._options.before_begin(self._timeout, stream.bound.source.tokenizer_files)
        on_gpu = stream.encoding_device(call).type == "cuda"
        lease = state.pool.lease(self._bucket_device(), pinned=on_gpu)
        holds_all = call.size == 1 or stream.bound.source.sharding is None
        if isinstance(self._outcome.sender, Connection) and holds_all and not self._is_delta:
            routing = call.rank, self._receivers, self._bucket_size
            self._replay = ExportReplay(stream, self._guard, *routing)
        self._begin_everywhere(stream.bound.plan)
        for number, bucket in enumerate(self._buckets(lease), 1):
            thread.start("send", f"bucket {number}", self._send, bucket)
        thread.wait()
        self._outcome.agree_to_commit(call)
        try:
            thread.start("commit", "the commit", self._commit)
            receipt: Receipt = thread.wait() or Receipt()
        except QExportError as error:
            self._share_outcome(error)
            raise
        lease.release()  # only now: after a failure, a late call may still read a buffer
        state.version = self._outcome.version
        return receipt

    def _begin_everywhere(self, plan: Plan) -> None:
        """Only `begin` shows that an engine holds the number that was chosen, or a later one."""
        call, thread, outcome = self._call, self._thread, self._outcome
        is_ours, is_first = isinstance(outcome.sender, Target), True
        while True:
            thread.start("begin", "the start of the update", self._begin, plan)
            held = thread.wait()
            # A user's sender is asked once, since it may answer with the number that it was given.
            newest = outcome.share_held(call, held if is_ours or is_first else None)
            if self._asked_version is not None or newest < outcome.version:
                return
            if not is_ours:  # ours begin afresh, and keep their hold on the engine
                why = TransferError(f"An engine holds version {newest}, so this one begins again.")
                thread.start("abort", "the abort", lambda target, why: target.abort(why), why)
                thread.wait()
            call.barrier("a new version")
            outcome.version, is_first = _after(newest), False

    def _bucket_device(self) -> torch.device:
        stream, asked = self._state.stream, self._options.device()
        if self._is_delta:  # the baseline brings to the host what is needed there
            return stream.encoding_device(self._call)
        return stream.device(self._call) if asked is None else usable_device(asked)

    def _buckets(self, lease: Lease) -> Iterator[Bucket]:
        """In two buffers, so that a bucket is encoded while the last one travels."""
        allocate = None if self._is_delta else self._options.allocate()
        buffers = Buffers(allocate or lease.allocate, 2, self._thread.wait)
        started = time.perf_counter()
        buckets = self._state.stream.buckets(
            self._call,
            self._receivers,
            self._bucket_size,
            buffers,
            self._counts,
            wait=self._wait,
            addresses=self._addresses,
            guard=self._guard,
            paced=True,
        )
        self._addresses = None  # they keep the model's tensors alive
        if isinstance(self._replay, ExportReplay):
            buckets = map(self._replay.record, buckets)
        for bucket in buckets:
            self._encode_seconds += time.perf_counter() - started
            yield bucket
            started = time.perf_counter()

    # The next three run on the sender's thread, so that finding a delta overlaps encoding too.

    def _begin(self, target: Target, plan: Plan) -> int | None:
        if self._is_delta:
            self._baseline = self._state.baselines.find(target, plan)
            self._replay = BaselineReplay(self._baseline, self._bucket_size)
        target.take_replay(self._replay)
        base = None if self._baseline is None else self._baseline.held
        why_full = target.begin_update(plan, self._outcome.version, base)
        self._why_full = why_full if self._is_delta else self._why_full
        return target.version

    def _send(self, target: Target, bucket: Bucket) -> None:
        payload: Bucket | Patch = bucket
        if self._baseline is not None:
            self._state.baselines.remove(self._baseline)
            listing, from_gpu = self._why_full is None, target.reads_from_gpu()
            version = self._outcome.version
            payload = self._baseline.diff(bucket, version, listing=listing, from_gpu=from_gpu)
        self._bytes_sent += len(payload.data)
        if isinstance(payload, Patch):
            target.send_patch(payload)
        else:
            target.send(payload)

    def _commit(self, target: Target) -> Receipt:
        baseline, replay = self._baseline, self._replay
        if baseline is None or not isinstance(replay, BaselineReplay):
            return self._outcome.commit(target.commit_update)
        changed = baseline.finish(self._outcome.version)
        replay.held = held = baseline.held
        try:
            receipt = self._outcome.commit(lambda: target.commit_update(held.hash, replay))
        finally:  # after a failure too: some replicas may have committed
            self._state.baselines.add(baseline, target)
        saved = baseline.index.nbytes - self._bytes_sent
        why = baseline.gpu.why_not
        notes = (*receipt.notes, f"Compared on the host: {why}.") if why else receipt.notes
        return dataclasses.replace(receipt, bytes_saved=saved, changed=changed, notes=notes)

    def _share_outcome(self, error: QExportError | None) -> Counts:
        """Learn which engines committed. Raises unless all did, or this rank has an `error`."""
        call, counts = self._call, self._counts
        mine = [error and str(error), counts.encoded, counts.clipped, self._outgrown]
        messages, encoded, clipped, outgrown = zip(*call.barrier("the end", mine), strict=True)
        self._outgrown = max((ratio, name) for ratio, name in outgrown)
        if failed := [rank for rank, message in enumerate(messages) if message is not None]:
            done = [rank for rank in self._receivers if rank not in failed]
            note = "No other sender committed."
            if done:
                note = f"The sender on {call.name(done)} did commit."
            if error is None:
                raise TransferError(
                    f"The commit failed on {call.name(failed)}: {messages[failed[0]]} {note}"
                )
            if done:
                error.add_note(note)
        return Counts(sum(encoded), sum(clipped))


def _after(version: int) -> int:
    if version >= HIGHEST_VERSION:
        raise InputError(f"No version follows {version}: the highest is 2**63 - 1. Pass version=.")
    return version + 1


def _as_target(sender: Sender | None, delta: bool) -> tuple[Target | None, str | None]:
    """The target, and why it gets a full update although a delta was asked for."""
    if sender is None:
        return None, None
    if not isinstance(sender, Sender):
        raise InputError(
            f"send needs a Sender, with begin, send, commit and abort, not {sender!r:.100}."
            f" {_MAKE_ONE}"
        )
    # A full update goes through the public methods, which a user's subclass may have overridden.
    public = SenderTarget(sender)
    if not delta:
        return public, None
    target = sender if isinstance(sender, Target) else public
    reason = target.why_no_deltas()
    return (target, None) if reason is None else (public, reason)


def _most_outgrown(stream: Stream) -> tuple[float, str]:
    """This rank's largest activation over its static amax, and the quantizer's name."""
    if not stream.static_activations:
        return 0.0, ""
    from qexport.sources import peaks  # it loads ModelOpt, which a saved export does not need

    found = peaks.outgrown(stream.static_activations)
    return max(((ratio, name) for name, ratio in found.items()), default=(0.0, ""))
