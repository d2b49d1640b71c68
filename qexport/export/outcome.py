"""How far an update got, its abort, and the notes that say which version each engine serves."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from qexport.engines.connection import Connection
from qexport.errors import InputError, QExportError
from qexport.export.sender_thread import SenderThread
from qexport.export.state import ExportState
from qexport.transport.ranks import Ranks
from qexport.wire.sender import Receipt, Sender
from qexport.wire.target import Target


@dataclasses.dataclass
class SentVersions:
    """What one sender has had from the exports of this process.

    Attributes:
        given: The last version whose commit was asked for. It may hold that, even if it failed.
        held: The last that it is known to hold.
    """

    given: int = 0
    held: int | None = None


_sent: "weakref.WeakKeyDictionary[Any, SentVersions]" = weakref.WeakKeyDictionary()


class UpdateOutcome:
    """Of one send, on one rank.

    Attributes:
        committed: This rank's sender has.
    """

    def __init__(self, state: ExportState, sender: Sender | None) -> None:
        self.sender, self.version, self.committed = sender, 0, False
        try:
            self.sent = _sent.setdefault(sender, SentVersions())
        except TypeError:  # there is none, or it has no hash or takes no weak reference
            self.sent = SentVersions(held=state.version or None)
        self._state, self._rank, self._may_commit = state, state.ranks.rank, False
        self._held: dict[int, int | None] = {}  # for each rank that has a sender
        self._told: dict[int, str] = {}

    def open(self, receivers: list[int]) -> None:
        """Once all ranks know which of them have a sender."""
        self._held = dict.fromkeys(receivers, self._state.version or None)

    def share_held(self, call: Ranks, version: object) -> int:
        """Given the `version` that `begin` found here, returns the highest of any rank's, or 0."""
        found = version if isinstance(version, int) else None
        if found is not None and not isinstance(self.sender, Connection):  # its count may be ahead
            self.sent.held = found
        answers = call.barrier("the first bucket", [found, self.sent.held])
        self._held = {rank: answers[rank][1] for rank in self._held}
        return max(each or 0 for each, _ in answers)

    def agree_to_commit(self, call: Ranks) -> None:
        """No engine commits until every engine has all its buckets. The number is then used up."""
        self._may_commit = True
        call.barrier("the commit")
        self._state.given = self.sent.given = self.version

    def commit(self, commit: Callable[[], Receipt]) -> Receipt:
        """On the sender's thread, since Ctrl-C may keep the result from the caller's."""
        receipt = commit()
        self.committed, self.sent.held = True, self.version
        return receipt

    def abort(self, error: BaseException, call: Ranks, thread: SenderThread) -> None:
        """Tell this rank's sender, and learn how every rank's was left."""
        if self.sender is not None:
            self._told[self._rank] = self._abort(self.sender, error, thread)
        if self.committed:
            self._state.version = self.version
        self._told |= call.share_notes(self._told.get(self._rank), list(self._held))

    def note_on(self, error: BaseException) -> None:
        """Say what is known by now. A second Ctrl-C may have cut `abort` short."""
        if not self._held:
            if not isinstance(error, InputError):
                last = self._state.version
                rest = f" The last that this export sent is {last}." if last else ""
                error.add_note(f"Nothing was sent, so each engine keeps its version.{rest}")
            return
        lines = [] if self._may_commit else [f"Version {self.version} was not committed."]
        others: dict[str, list[int]] = {}
        for rank, held in self._held.items():
            told = self._told.get(rank)
            line = self._in_doubt("The engine", held) if told is None else told
            if rank != self._rank:
                others.setdefault(line, []).append(rank)
            elif line not in "\n".join(getattr(error, "__notes__", ())):  # as a connection's is
                lines.append(line)
        lines += [f"On {self._state.ranks.name(it)}: {line}" for line, it in others.items() if line]
        for line in lines:
            error.add_note(line)

    def _abort(self, sender: Sender, error: BaseException, thread: SenderThread) -> str:
        if thread.stage is None:
            return "Nothing was sent to the engine, so it keeps its version."
        name, is_connection = f"The {type(sender).__name__}", isinstance(sender, Connection)
        # A LocalEngine's commit waits for its generation to end, and an abort cancels it at once.
        cancels = thread.stage == "commit" and isinstance(sender, Target) and not is_connection
        was_committing, ended = thread.stage == "commit", thread.give_up(wait=not cancels)
        earlier = len(getattr(error, "__notes__", ()))

        def abort(target: Target) -> object:
            if is_connection or not self.committed:  # a connection notes each replica's version
                target.abort(error)
            return getattr(sender, "version", None)

        thread.start("abort", "the abort", abort)
        try:
            version = thread.wait()
        except QExportError as other:
            error.add_note(str(other))
            return self._in_doubt(name, self.sent.held)
        if is_connection:
            return "\n".join(getattr(error, "__notes__", ())[earlier:])
        if getattr(sender, "mixed", False) is True:
            return f"{name} holds parts of two versions, and must not serve until a send succeeds."
        if was_committing and not (self.committed or cancels or (ended and version is not None)):
            return self._in_doubt(name, self.sent.held)
        if version is not None:
            return f"{name} serves version {version}."
        if self.sent.held is None:
            return f"{name} has committed no version."
        return f"{name} last committed version {self.sent.held}."

    def _in_doubt(self, name: str, held: int | None) -> str:
        old = "the version that it had" if held is None else f"version {held}"
        new = f" or version {self.version}" if self._may_commit and held != self.version else ""
        return f"{name} serves {old}{new}, unless it was left paused."
