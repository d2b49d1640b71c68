"""What an update is sent to: one of qexport's own senders, or an adapter around any `Sender`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from qexport.errors import TransferError
from qexport.wire.bucket import Bucket
from qexport.wire.patch import Patch
from qexport.wire.plan import Plan
from qexport.wire.sender import Held, Receipt, Sender

Replay = Callable[[], Iterable[Bucket]]
"""Gives all the buckets of one version once more. Each is intact until the next is asked for.

If that version's bytes are gone, the call raises a `QExportError` that says why. If they change
meanwhile, the iteration does, at the latest in place of its end.
"""


class Target(ABC):
    """Takes `begin_update`, `send` or `send_patch` for each bucket, then `commit_update`.

    It is a `Sender` too, whose calls are those of an update without a base.

    Attributes:
        closed: It takes no more updates.
    """

    closed = False

    @property
    def version(self) -> int | None:
        return None

    @abstractmethod
    def begin_update(self, plan: Plan, version: int, base: Held | None) -> str | None:
        """With a `base`, returns `None` to get patches against it, or why it needs whole buckets.

        A base has no hash when the trainer has nothing to compare with. The update then goes whole,
        and may be the base of the next.
        """

    @abstractmethod
    def send(self, bucket: Bucket) -> None:
        """Return once the bucket's memory may be written again."""

    @abstractmethod
    def send_patch(self, patch: Patch) -> None:
        """The patch is the target's to keep."""

    @abstractmethod
    def commit_update(self, expected: str | None = None, replay: Replay | None = None) -> Receipt:
        """After a base, commit only if the weights have the hash `expected`."""

    @abstractmethod
    def abort(self, error: BaseException) -> None: ...

    def take_replay(self, replay: Replay | None) -> None:  # noqa: B027
        """Before each update: a way to its buckets, or `None` if there will be none.

        Any thread may call `replay`, from the start of the commit on, and long after it.
        """

    def interrupt(self) -> None:  # noqa: B027
        """From any thread, ahead of `abort`: make the call in flight stop where that is safe."""

    def why_no_deltas(self) -> str | None:
        """`None`, unless this one must not be given a base."""
        return None

    def reads_from_gpu(self) -> bool:
        """After `begin_update`: whether a bucket that is on a GPU had best stay there."""
        return False

    def begin(self, plan: Plan, version: int) -> Held:
        self.begin_update(plan, version, None)
        return Held(self.version)

    def commit(self) -> Receipt:
        return self.commit_update()


class SenderTarget(Target):
    """Any `Sender`, through its public methods."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._held: Held | None = None

    @property
    def version(self) -> int | None:
        """The one that the sender's `begin` returned."""
        return self._held.version if isinstance(self._held, Held) else None

    def why_no_deltas(self) -> str:
        return f"a {type(self._sender).__name__} takes no deltas"

    def take_replay(self, replay: Replay | None) -> None:
        if isinstance(self._sender, Target):
            self._sender.take_replay(replay)

    def interrupt(self) -> None:
        if isinstance(self._sender, Target):
            self._sender.interrupt()

    def begin_update(self, plan: Plan, version: int, base: Held | None) -> None:
        self._held = self._sender.begin(plan, version)

    def send(self, bucket: Bucket) -> None:
        self._sender.send(bucket)

    def send_patch(self, patch: Patch) -> None:
        raise TransferError(f"A patch was made, though {self.why_no_deltas()}.")

    def commit_update(self, expected: str | None = None, replay: Replay | None = None) -> Receipt:
        receipt = self._sender.commit()
        return receipt if isinstance(receipt, Receipt) else Receipt()

    def abort(self, error: BaseException) -> None:
        self._sender.abort(error)


def why_no_patches(held: Held, base: Held) -> str | None:
    """Why a receiver that has `held` cannot take patches against `base`."""
    if base.hash is None:
        return "the trainer has no earlier version to compare with"
    if held.hash is None:
        return f"the receiver has no copy of version {base.version}"
    if held.version != base.version:
        return f"the receiver holds version {held.version}, not {base.version}"
    return None if held == base else f"the receiver's version {held.version} has other weights"
