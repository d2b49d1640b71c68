"""The ranks of a process group. Bytes move only after a barrier, when all are ready for them."""

import contextlib
import copy
import hashlib
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import zstandard
from torch import Tensor

from qexport import errors
from qexport.errors import InputError, QExportError, TransferError
from qexport.transport.barrier import StoreBarrier, Verdict
from qexport.transport.process_group import PeerBytes, PeerError, ProcessGroup
from qexport.transport.ranks import Ranks, SingleRank
from qexport.transport.store import SilentStoreError

T = TypeVar("T")

_known: "weakref.WeakKeyDictionary[dist.ProcessGroup, GroupRanks]" = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup | None) -> Ranks:
    """The ranks of `group`, or all ranks. Every export of theirs shares them."""
    if group is None:
        if not dist.is_available() or not dist.is_initialized():
            return SingleRank()
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(
            f"group must be a process group that this rank belongs to, not {group!r}. Ranks"
            " outside the group do not call qexport."
        )
    if group.size() == 1:
        return SingleRank()
    if group not in _known:
        _known[group] = GroupRanks(group)
    return _known[group]


@dataclass
class _BetweenCalls:
    barrier: StoreBarrier
    group: ProcessGroup | None = None
    calls: int = 0


class GroupRanks(Ranks):
    device: torch.device

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.global_ranks = group.rank(), dist.get_process_group_ranks(group)
        self.device = torch.device("cpu")
        if "nccl" in dist.get_backend_config(group):
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._shared = _BetweenCalls(StoreBarrier(group, self.name))
        self._what, self._timeout, self._failed = "", 0.0, False
        self._absent: Sequence[int] = ()

    def collective(self, what: str, timeout: float) -> contextlib.AbstractContextManager[Ranks]:
        # A copy, since an iterator's call may stay open while others come and go.
        return GroupRanks._call(copy.copy(self), what, timeout)

    def iterate(
        self, what: str, timeout: float, start: Callable[[Ranks], Iterator[T]]
    ) -> Iterator[T]:
        with self.collective(what, timeout) as call:
            yield from start(call)

    def barrier(self, label: str, value: Any = None) -> list[Any]:
        verdict = self._wait(f"{label} of {self._what}", value)
        if verdict.message is not None:
            self._failed, self._absent = True, verdict.absent
            raise verdict.as_error()
        return verdict.values or [None] * self.size

    def all_gather_json(self, label: str, value: Any) -> list[tuple[list[int], Any]]:
        def ask(call: Callable[[Any], T]) -> T:
            return self._shared.barrier.store.ask(f"{label} of {self._what}", self._timeout, call)

        prefix = self._shared.barrier.key
        text = json.dumps(value).encode()
        mine = hashlib.sha256(text).hexdigest()
        givers: dict[str, list[int]] = {}
        for rank, digest in enumerate(self.barrier(label, mine)):
            givers.setdefault(digest, []).append(rank)
        if givers[mine][0] == self.rank:
            ask(lambda store: store.set(f"{prefix}/{mine}", zstandard.compress(text)))
        self.barrier(label)
        texts = ask(lambda store: [store.get(f"{prefix}/{digest}") for digest in givers])
        self.barrier(label)
        if givers[mine][0] == self.rank:
            ask(lambda store: store.delete_key(f"{prefix}/{mine}"))
        values = [json.loads(zstandard.decompress(text)) for text in texts]
        return list(zip(givers.values(), values, strict=True))

    def all_reduce(self, label: str, values: Tensor, operation: Any = dist.ReduceOp.MAX) -> Tensor:
        values = values.to(self.device)
        self._move(label, lambda group: group.all_reduce(values, operation, self._timeout))
        return values

    def exchange(
        self, label: str, sends: Sequence[PeerBytes], receives: Sequence[PeerBytes]
    ) -> None:
        self._move(label, lambda group: group.exchange(sends, receives, self._timeout))

    def fail(self, error: BaseException) -> None:
        if not self._failed:
            kind = type(error).__name__
            text = str(error) if isinstance(error, QExportError) else f"{kind}: {error}"
            bases = (it.__name__ for it in type(error).__mro__ if it.__module__ == errors.__name__)
            public = next(bases, kind)
            self._report(Verdict(message=f"On {self.name([self.rank])}: {text}", error=public))

    def share_notes(self, note: str | None, writers: Sequence[int]) -> dict[int, str]:
        others = [rank for rank in writers if rank != self.rank]
        return self._shared.barrier.share_notes(note, others, self._absent, self._patience())

    @contextlib.contextmanager
    def _call(self, what: str, timeout: float) -> Iterator[Ranks]:
        self._what, self._timeout, self._failed = what, timeout, False
        self._shared.calls += 1
        number = self._shared.calls
        try:
            self._enter()
            yield self
        except GeneratorExit:
            # An abandoned iterator may be collected long after the ranks have moved on.
            if number == self._shared.calls:
                self.fail(InputError(f"It left {what} before the end."))
            raise
        except BaseException as error:
            self.fail(error)
            raise

    def _enter(self) -> None:
        """Failures that this rank has no part in are from earlier calls, and are passed over."""
        missed = None
        while (verdict := self._wait(f"the start of {self._what}", None)).message is not None:
            if self.rank in (verdict.present or ()):
                self._failed = True
                if missed is not None and verdict.error is None:
                    raise TransferError(f"The other ranks stopped waiting for this one: {missed}")
                raise verdict.as_error()
            missed = None if verdict.present is None else verdict.message

    def _patience(self) -> float:
        """A little longer, so that a rank whose sender stalls reports that before it is blamed."""
        return self._timeout + 1 + self._timeout / 20

    def _wait(self, label: str, value: Any) -> Verdict:
        verdict = self._shared.barrier.wait(label, value, self._patience())
        if verdict.message is not None:
            self._close_group()
        return verdict

    def _move(self, label: str, move: Callable[[ProcessGroup], None]) -> None:
        self.barrier(label)
        try:
            return move(self._group())
        except PeerError as error:
            lost = [] if error.peer is None else [error.peer]
            other = self.name(lost) if lost else "another rank"
            message = (
                f"{self.name([self.rank]).capitalize()} lost {other} during {label} of"
                f" {self._what}: stalled or dead ({error})."
            )
        # Outside the handler, whose traceback would keep the group's sockets open.
        raise self._report(Verdict(message=message, absent=lost)).as_error()

    def _group(self) -> ProcessGroup:
        shared, prefix = self._shared, f"{self._shared.barrier.attempt}/group"

        def connect(store: Any) -> ProcessGroup:
            if self.device.type == "cuda":
                # A handshake that stalls would block the connection that must report it.
                store = store.clone()
            group = ProcessGroup(dist.PrefixStore(prefix, store), self.rank, self.size, self.device)
            group.connect(self._timeout)
            return group

        if shared.group is None:
            try:
                shared.group = shared.barrier.store.ask("a new group", self._patience(), connect)
            except SilentStoreError:
                raise PeerError(f"no connection within {self._timeout:g} s") from None
        return shared.group

    def _report(self, failure: Verdict) -> Verdict:
        self._failed = True
        first = self._shared.barrier.fail(failure)
        self._absent = first.absent
        self._close_group()
        return first

    def _close_group(self) -> None:
        """After a failure it may hold half a message, so the next attempt builds its own."""
        group, self._shared.group = self._shared.group, None
        if group is not None:
            group.close(wait=True)
