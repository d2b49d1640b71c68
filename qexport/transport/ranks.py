"""The ranks that hold a model, in step: all of them return, or all of them raise.

Ranks *meet* in the key-value store that `torch.distributed` already has. A meeting has one outcome,
written once: by the last rank to arrive, by a rank that failed, or by the first to tire of waiting.
A rank that fails therefore never waits for the others, and no two ranks see different outcomes.
Bytes move only after a meeting, when every rank is known to be ready for them.
"""

import contextlib
import hashlib
import json
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import zstandard
from torch import Tensor

from qexport import errors
from qexport.errors import InputError, QExportError, TransferError
from qexport.transport.process_group import BrokenLinkError, PeerBytes, ProcessGroup

PROTOCOL_VERSION = 1

_teams: "weakref.WeakKeyDictionary[dist.ProcessGroup, Team]" = weakref.WeakKeyDictionary()


def team_of(group: dist.ProcessGroup | None) -> "Team | None":
    """The team for `group`, or for all ranks. `None` where this process is on its own."""
    if group is None:
        if not dist.is_available() or not dist.is_initialized():
            return None
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise InputError(
            f"group must be a process group that this rank belongs to, not {group!r}. Ranks"
            " outside the group do not call qexport."
        )
    if group.size() == 1:
        return None
    if group not in _teams:
        _teams[group] = Team(group)
    return _teams[group]


class Team:
    """The ranks of one process group. Every export of theirs shares it.

    Attributes:
        rank: This process's position in the group.
        ranks: The global rank at each position. Errors name these.
        device: Where the bytes that travel must be.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.ranks = dist.get_process_group_ranks(group)
        self.device = torch.device("cpu")
        if "nccl" in dist.get_backend_config(group):
            self.device = torch.device("cuda", torch.cuda.current_device())
        # A connection of our own, since waiting blocks it. The store may outlive a default group.
        store = group.get_group_store().clone()  # type: ignore[attr-defined]
        life = store.add(f"qexport/lives/{self.rank}", 1)
        self._store: Any = dist.PrefixStore(f"qexport/{PROTOCOL_VERSION}/{life}", store)
        self._link: ProcessGroup | None = None
        self._attempt = self._meeting = self._calls = 0

    @contextlib.contextmanager
    def together(self, what: str, timeout: float) -> Iterator["Call"]:
        """One call that every rank makes. An error that leaves the block is raised on all ranks."""
        self._calls += 1
        number, call = self._calls, Call(self, what, timeout)
        try:
            self._open(call)
            yield call
        except GeneratorExit:
            # An abandoned iterator may be collected long after the ranks have moved on.
            if number == self._calls:
                self._fail(self._record(InputError(f"It left {what} before the end.")))
            raise
        except BaseException as error:
            call.fail(error)
            raise

    def name(self, positions: Sequence[int]) -> str:
        shown = ", ".join(str(self.ranks[position]) for position in positions[:8])
        more = f" and {len(positions) - 8} more" if len(positions) > 8 else ""
        return f"rank{'s' * (len(positions) > 1)} {shown}{more}"

    def _open(self, call: "Call") -> None:
        """Failures that this rank has no part in are from earlier calls, and are passed over."""
        missed = None
        while True:
            outcome = self._meet(f"the start of {call.what}", None, call.patience)
            if "said" in outcome:
                return
            self._restart()
            if self.rank in outcome.get("present", ()):
                call.failed = True
                if missed is not None and "kind" not in outcome:
                    raise TransferError(f"The other ranks stopped waiting for this one: {missed}")
                raise _error(outcome)
            missed = outcome["message"] if "present" in outcome else None

    def _meet(self, label: str, say: Any, patience: float) -> dict[str, Any]:
        store, key = self._store, self._key()
        try:
            store.append(f"{key}/in", json.dumps([self.rank, label, say]) + "\n")
            if store.add(f"{key}/count", 1) == self.size:
                outcome = self._settle(self._agreement(self._arrivals()))
                for leaf in ("in", "count", "out"):
                    store.delete_key(f"{self._attempt}/{self._meeting - 1}/{leaf}")
            else:
                try:
                    store.wait([f"{key}/out"], timedelta(seconds=patience))
                except RuntimeError:
                    outcome = self._settle(self._absence(label, patience))
                else:
                    outcome = json.loads(store.get(f"{key}/out"))
        except RuntimeError as error:
            raise TransferError(
                f"The ranks' store did not answer at {label}, so the process that hosts it"
                f" (rank 0, or the launcher) has probably died: {error}"
            ) from error
        self._meeting += "said" in outcome
        return outcome

    def _key(self) -> str:
        return f"{self._attempt}/{self._meeting}"

    def _arrivals(self) -> list[list[Any]]:
        lines = self._store.get(f"{self._key()}/in").splitlines()
        return sorted(map(json.loads, lines), key=lambda arrival: arrival[0])

    def _settle(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """The outcome of the current meeting: this one, unless it already has another."""
        return json.loads(self._store.compare_set(f"{self._key()}/out", "", json.dumps(outcome)))

    def _agreement(self, arrivals: list[list[Any]]) -> dict[str, Any]:
        labels = [label for _, label, _ in arrivals]
        odd = next((rank for rank, label in enumerate(labels) if label != labels[0]), None)
        if odd is None:
            said = [say for _, _, say in arrivals]
            return {"said": said if any(say is not None for say in said) else None}
        return {
            "kind": "InputError",
            "present": list(range(self.size)),
            "message": f"The ranks are out of step: {self.name([0])} is at {labels[0]}, and"
            f" {self.name([odd])} at {labels[odd]}. Every rank must make the same calls with the"
            " same arguments.",
        }

    def _absence(self, label: str, patience: float) -> dict[str, Any]:
        present = [rank for rank, _, _ in self._arrivals()]
        absent = sorted(set(range(self.size)) - set(present))
        who = self.name(absent) if absent else "the last rank"
        return {
            "present": present,
            "message": f"{who.capitalize()} did not reach {label} within {patience:g} s: stalled,"
            " dead, or not making this call. Every rank must make it; `group` narrows which.",
        }

    def _record(self, error: BaseException) -> dict[str, Any]:
        kind = type(error).__name__
        text = str(error) if isinstance(error, QExportError) else f"{kind}: {error}"
        return {"kind": kind, "message": f"On {self.name([self.rank])}: {text}"}

    def _fail(self, record: dict[str, Any]) -> dict[str, Any]:
        """Make a failure the outcome of the next meeting. Returns the first that was reported."""
        try:
            while "said" in (outcome := self._settle(record)):
                self._meeting += 1
        except RuntimeError:
            outcome = record
        self._restart()
        return outcome

    def _restart(self) -> None:
        """After a failure the link may hold half a message, so the next attempt builds its own."""
        self._attempt, self._meeting = self._attempt + 1, 0
        link, self._link = self._link, None
        if link is not None:
            link.close()


class Call:
    """What the ranks can do together during one call. Every wait has a deadline."""

    def __init__(self, team: Team, what: str, timeout: float) -> None:
        self.team, self.what, self.timeout = team, what, timeout
        # A little longer, so that a rank whose sender stalls reports that before it is blamed.
        self.patience = timeout + 1 + timeout / 20
        self.failed = False

    def meet(self, label: str, say: Any = None) -> list[Any]:
        """Wait for every rank to come here. Returns what each said, which is JSON."""
        outcome = self.team._meet(f"{label} of {self.what}", say, self.patience)
        if "said" not in outcome:
            self.failed = True
            self.team._restart()
            raise _error(outcome)
        return outcome["said"] or [None] * self.team.size

    def share(self, label: str, value: Any) -> list[tuple[list[int], Any]]:
        """Large JSON from every rank: each distinct value once, with the ranks that gave it."""
        team, text = self.team, json.dumps(value).encode()
        mine, prefix = hashlib.sha256(text).hexdigest(), team._key()
        givers: dict[str, list[int]] = {}
        for rank, digest in enumerate(self.meet(label, mine)):
            givers.setdefault(digest, []).append(rank)
        if givers[mine][0] == team.rank:
            team._store.set(f"{prefix}/{mine}", zstandard.compress(text))
        self.meet(label)
        texts = [team._store.get(f"{prefix}/{digest}") for digest in givers]
        self.meet(label)
        if givers[mine][0] == team.rank:
            team._store.delete_key(f"{prefix}/{mine}")
        values = [json.loads(zstandard.decompress(text)) for text in texts]
        return list(zip(givers.values(), values, strict=True))

    def exchange(self, label: str, sends: Sequence[PeerBytes], takes: Sequence[PeerBytes]) -> None:
        """Meet, then move all messages in one batch."""
        with self._linked(label) as link:
            link.exchange(sends, takes, self.timeout)

    def reduce(self, label: str, values: Tensor, operation: Any = dist.ReduceOp.MAX) -> Tensor:
        """Meet, then reduce elementwise over all ranks. `values` may be overwritten."""
        values = values.to(self.team.device)
        with self._linked(label) as link:
            link.reduce(values, operation, self.timeout)
        return values

    def fail(self, error: BaseException) -> None:
        """Have every other rank raise, without waiting for any. Only the first call counts."""
        if not self.failed:
            self.failed = True
            self.team._fail(self.team._record(error))

    @contextlib.contextmanager
    def _linked(self, label: str) -> Iterator[ProcessGroup]:
        team = self.team
        self.meet(label)
        try:
            if team._link is None:
                store = dist.PrefixStore(f"{team._attempt}/link", team._store)
                team._link = ProcessGroup(store, team.rank, team.size, team.device, self.timeout)
            yield team._link
            return
        except BrokenLinkError as error:
            other = "another rank" if error.peer is None else team.name([error.peer])
            message = (
                f"{team.name([team.rank]).capitalize()} lost {other} during {label} of"
                f" {self.what}: stalled or dead ({error})."
            )
        # Outside the handler, whose traceback would keep the link's sockets open.
        self.failed = True
        raise _error(team._fail({"message": message}))


def _error(outcome: dict[str, Any]) -> QExportError:
    kind = vars(errors).get(outcome.get("kind", ""), TransferError)
    return kind(outcome["message"])
