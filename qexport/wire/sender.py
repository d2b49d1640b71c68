"""What an export needs from whatever takes its buckets, and what it reports back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from qexport.errors import printable
from qexport.wire.bucket import Bucket
from qexport.wire.plan import Plan


class Held(NamedTuple):
    """The version that an engine serves, and the hash of its weights where it knows one."""

    version: int | None
    hash: str | None = None


@dataclass(frozen=True, slots=True)
class Receipt:
    """What only the sender knows about an update. Its fields join the `Report`."""

    bytes_sent: int | None = None
    paused_seconds: float | None = None
    notes: tuple[str, ...] = ()
    bytes_saved: int = 0
    changed: float | None = None


@runtime_checkable
class Sender(Protocol):
    """Takes one update at a time: `begin`, `send` for each bucket, then `commit` or `abort`.

    The calls come from a thread of qexport's, so that each has a deadline. After a missed deadline
    `abort` may arrive while the late call still runs.

    A sender may also have any of these attributes:

    - `version`: the version that its engine serves, from which the next one is counted.
    - `mixed`: `True` while its engine holds parts of two versions.
    - `device`: where it wants its buckets.
    - `allocate(nbytes)`: returns a flat `uint8` tensor to encode a bucket into, such as shared
      memory. It is called after `begin`, at most three times an update, and the tensors of one
      update must not overlap.
    - `expect_buffers(sizes)`: called before `begin` with the bytes of each buffer that the buckets
      will use, so that `begin` can refuse an update that would not fit.
    - `limit_waits(seconds)`: called before `begin` with the deadline of each call, so that the
      sender can give up first, in good order.
    - `take_companions(files)`: called before `begin` with what a checkpoint holds besides weights
      and config, such as the tokenizer: a path or the content, by file name.
    """

    def begin(self, plan: Plan, version: int) -> Held | None:
        """Raise here to refuse the plan.

        If it returns a version that is not below a default `version`, the update is aborted, and
        begins again with the number after that.
        """

    def send(self, bucket: Bucket) -> None:
        """Return once the bucket's memory may be written again."""

    def commit(self) -> Receipt | None: ...

    def abort(self, error: BaseException) -> None: ...


class SenderOptions:
    """The attributes that a `Sender` may have, or else their defaults."""

    def __init__(self, sender: Sender | None) -> None:
        self._sender = sender

    def device(self) -> torch.device | str | None:
        return getattr(self._sender, "device", None)

    def allocate(self) -> Callable[[int], Tensor] | None:
        """Ask only after `begin`."""
        return getattr(self._sender, "allocate", None)

    def expect_buffers(self, sizes: list[int]) -> None:
        if expect_buffers := getattr(self._sender, "expect_buffers", None):
            expect_buffers(sizes)

    def version(self) -> int:
        return getattr(self._sender, "version", None) or 0

    def before_begin(
        self, timeout: float, tokenizer_files: Callable[[], Mapping[str, object]]
    ) -> None:
        if take_companions := getattr(self._sender, "take_companions", None):
            files = tokenizer_files()
            if not hasattr(self._sender, "begin_update"):  # a `Target` takes folders too
                files = {name: it for name, it in files.items() if "/" not in name}
            take_companions(files)
        if limit_waits := getattr(self._sender, "limit_waits", None):
            limit_waits(timeout)


@dataclass(frozen=True, slots=True)
class Report:
    """One committed update.

    Attributes:
        stages: Seconds in `check`, `begin`, `encode`, `send` and `commit`. Encoding and sending
            overlap, so the sum may exceed `seconds`.
        clipped: The share of quantized weights that lie beyond their static amax.
        paused_seconds: How long the engine served nothing, where the sender knows.
        notes: What the update left as it was, and other things worth a log line.
        bytes_saved: How many fewer bytes a delta sent than a full update would have.
        changed: The share of codes that differ from the last version's, where a delta compared.
        outgrown: The largest activation since calibration over its static amax, in the quantizer
            `most_outgrown`. Above 1 it was clipped. `None` if no such quantizer has seen a pass.
    """

    version: int
    bytes_sent: int
    seconds: float
    stages: dict[str, float] = field(default_factory=dict)
    clipped: float = 0.0
    paused_seconds: float | None = None
    notes: tuple[str, ...] = ()
    bytes_saved: int = 0
    changed: float | None = None
    outgrown: float | None = None
    most_outgrown: str | None = None

    def as_dict(self) -> dict[str, int | float]:
        """The numbers under flat keys, for a logger. A stage's time is `<stage>_seconds`.

        What is not known, such as `changed` after a full update, is left out, as are the notes.
        """
        numbers = {
            "version": self.version,
            "bytes_sent": self.bytes_sent,
            "bytes_saved": self.bytes_saved,
            "seconds": self.seconds,
            "paused_seconds": self.paused_seconds,
            "clipped": self.clipped,
            "outgrown": self.outgrown,
            "changed": self.changed,
            **{f"{stage}_seconds": seconds for stage, seconds in self.stages.items()},
        }
        return {key: value for key, value in numbers.items() if value is not None}

    def __str__(self) -> str:
        line = (
            f"version {self.version}: {self.bytes_sent:,} bytes in {self.seconds:.3f} s,"
            f" {self.clipped:.4%} of weights clipped"
        )
        if self.outgrown is not None and self.outgrown > 1:
            line += (
                f", activations clipped at up to {self.outgrown:.2f} times their amax"
                f" ({self.most_outgrown})"
            )
        if self.changed is not None:
            line += f", {self.changed:.4%} of codes changed, {self.bytes_saved:,} bytes saved"
        return printable("\n".join([line, *self.notes]), None)
