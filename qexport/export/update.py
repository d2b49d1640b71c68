"""One send, from the checks to the report. `Update.run` has its steps in order.

It is the same for one process as for many ranks, and for a delta as for a full update.
"""

import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Annotated

import pydantic
import torch

from qexport.arguments import ByteCount, MustBe, Timeout, usable_device, validated
from qexport.errors import InputError, QExportError, TransferError
from qexport.export.baseline import Baseline
from qexport.export.sender_thread import SenderThread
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

log = logging.getLogger(__name__)

Version = Annotated[pydantic.NonNegativeInt | None, MustBe("a whole number from 0 up")]

_MAKE_ONE = "Make one with qexport.connect, qexport.LocalEngine or qexport.Receiver."


class Update:
    """Every rank makes one, within `call`. Ranks that feed no engine have no `sender`."""

    @validated
    def __init__(
        self,
        state: ExportState,
        call: Ranks,
        sender: Sender | None,
        bucket_size: ByteCount,
        timeout: Timeout,
        version: Version,
        delta: bool,
    ) -> None:
        self._state, self._call, self._timeout = state, call, timeout
        self._bucket_size, self._asked_version = bucket_size, version
        self._options = SenderOptions(sender)
        target, self._why_full = _as_target(sender, delta)
        self._has_target = target is not None
        self._wait = not isinstance(sender, Target)  # ours read buckets on the caller's stream
        self._is_delta = delta and self._has_target and self._why_full is None
        if self._is_delta:
            asked_device()  # a mistake in it is raised before any engine hears of the update
        self._thread = SenderThread(target, timeout)
        self._baseline: Baseline | None = None
        self._counts, self._bytes_sent, self._encode_seconds = Counts(), 0, 0.0

    def run(self, started: float) -> Report:
        state, call, thread = self._state, self._call, self._thread
        self._agree()
        self._outgrown = _most_outgrown(state.stream)
        stream, check_seconds = state.stream, time.perf_counter() - started
        plan = stream.bound.plan
        self._options.before_begin(self._timeout, stream.bound.source.tokenizer_files)
        on_gpu = stream.encoding_device(call).type == "cuda"
        lease = state.pool.lease(self._bucket_device(), pinned=on_gpu)
        try:
            thread.start("begin", "the start of the update", self._begin, plan)
            thread.wait()
            for number, bucket in enumerate(self._buckets(lease), 1):
                thread.start("send", f"bucket {number}", self._send, bucket)
            thread.wait()
            call.barrier("the commit")  # no engine commits until every engine has all its buckets
            try:
                thread.start("commit", "the commit", self._commit)
                receipt = thread.wait() or Receipt()
            except QExportError as error:
                self._share_outcome(error)
                raise
        except BaseException as error:
            call.fail(error)  # first, since the target may be slow to answer this too
            self._abort(error)
            raise
        lease.release()  # only now: after a failure, a late call may still read a buffer
        state.version = self._version
        counts = self._share_outcome(None)

        in_full = [f"Sent in full: {self._why_full}."] if self._why_full else []
        stale = [f"MTP head not updated: {plan.skips[MTP]}."] if MTP in plan.skips else []
        split = [f"{name}: {SPLIT_INPUT}." for name in stream.bound.source.split_inputs[:1]]
        return Report(
            version=self._version,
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
        """On the plan, the version, the ranks that receive and their routes. Refusals come here."""
        state, asked = self._state, self._asked_version
        last = max(state.version, self._options.version()) if asked is None else None
        options = f"bucket_size={self._bucket_size}, version={asked}"
        values, self._addresses = state.check(self._call, options, [self._has_target, last])
        self._receivers = [rank for rank, (has_target, _) in enumerate(values) if has_target]
        if not self._receivers:
            raise InputError(f"No rank passed a sender to send, and at least one must. {_MAKE_ONE}")
        self._version = max(last for _, last in values) + 1 if asked is None else asked
        if self._call.size > 1:
            # Two buckets, the scratch buffer and the routes then fit in two of the size asked for.
            self._bucket_size = max(1, self._bucket_size // 2)
        routes = state.stream.routes(self._call, self._receivers, self._bucket_size)
        sizes = [route.layout.nbytes for route in routes]
        self._options.expect_buffers(buffer_sizes(sizes, self._bucket_size, 2))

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
        )
        self._addresses = None  # they keep the model's tensors alive
        for bucket in buckets:
            self._encode_seconds += time.perf_counter() - started
            yield bucket
            started = time.perf_counter()

    # The next three run on the sender's thread, so that finding a delta overlaps encoding too.

    def _begin(self, target: Target, plan: Plan) -> None:
        if self._is_delta:
            self._baseline = self._state.baselines.find(target, plan)
        base = None if self._baseline is None else self._baseline.held
        self._why_full = target.begin_update(plan, self._version, base) or self._why_full

    def _send(self, target: Target, bucket: Bucket) -> None:
        payload: Bucket | Patch = bucket
        if self._baseline is not None:
            self._state.baselines.remove(self._baseline)
            listing, from_gpu = self._why_full is None, target.reads_from_gpu()
            payload = self._baseline.diff(bucket, self._version, listing=listing, from_gpu=from_gpu)
        self._bytes_sent += len(payload.data)
        if isinstance(payload, Patch):
            target.send_patch(payload)
        else:
            target.send(payload)

    def _commit(self, target: Target) -> Receipt:
        if (baseline := self._baseline) is None:
            return target.commit_update()
        changed = baseline.finish(self._version)
        try:
            receipt = target.commit_update(
                baseline.held.hash, lambda: baseline.buckets(self._bucket_size)
            )
        finally:  # after a failure too: some replicas may have committed
            self._state.baselines.add(baseline, target)
        saved = baseline.index.nbytes - self._bytes_sent
        why = baseline.gpu.why_not
        notes = (*receipt.notes, f"Compared on the host: {why}.") if why else receipt.notes
        return dataclasses.replace(receipt, bytes_saved=saved, changed=changed, notes=notes)

    def _abort(self, error: BaseException) -> None:
        """Tell the target, and note on `error` if that fails too."""
        try:
            self._thread.wait()
        except QExportError as other:
            log.debug("The call in flight during an abort failed: %s", other)
        if self._baseline is not None:
            self._baseline.gpu.free()  # its memory may be what the update lacked
        self._thread.start("abort", "the abort", lambda target: target.abort(error))
        try:
            self._thread.wait()
        except QExportError as other:
            error.add_note(str(other))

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
