"""Sees to it that one pass over the weights reads those of one optimizer step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from qexport.errors import TransferError
from qexport.export.spots import SpotReader, Spots
from qexport.sources.source import Source
from qexport.sources.writers import write_under_way


class SpotReaders(NamedTuple):
    """Those of one plan."""

    trained: SpotReader
    calibrated: SpotReader

    def read(self) -> list[Spots]:
        return [reader.read() for reader in self]

    def compare(
        self, before: list[Spots], *, or_written: bool, awaited: torch.device | None = None
    ) -> Callable[[], str | None]:
        """As `Spots.compare`, with what they hold now. The function gives the tensor's name."""
        pairs = list(zip(before, self.read(), strict=True))
        comparisons = [then.compare(now, awaited) for then, now in pairs]

        def first_changed() -> str | None:
            for reader, (then, now), changed in zip(self, pairs, comparisons, strict=True):
                found = then.first_written(now) if or_written else None
                if found is not None or (found := changed()) is not None:
                    return reader.names[found]
            return None

        return first_changed


class StepGuard:
    """Made before a pass reads anything. It runs the calibration that is left to each pass.

    Attributes:
        spots: What the model held then.
    """

    def __init__(self, source: Source, readers: SpotReaders) -> None:
        self._source, self._readers = source, readers
        source.require_storage()
        trained = readers.trained.read()
        self._require_no_writer()  # second, so that a step is either seen here or begins after that
        if calibrate := source.deferred():
            calibrate()
        self.spots = [trained, readers.calibrated.read()]

    @contextlib.contextmanager
    def checking(self, device: torch.device) -> Iterator[None]:
        """Around the wait for the last bucket's kernels, which then serves this too.

        After it, the trainer may do as it likes.
        """
        self._require_no_writer()  # first, so that a step is either seen here or has ended
        changed = self._readers.compare(self.spots, or_written=True, awaited=device)
        yield
        if name := changed():
            raise _error(f"{name} was written to")

    def _require_no_writer(self) -> None:
        if what := write_under_way(self._source.trained.tensors):
            raise _error(f"Another thread is in {what}")


def _error(cause: str) -> TransferError:
    return TransferError(
        f"The weights changed while they were being exported, which would mix two steps. {cause}."
        " Let the export end before the next step, load or recalibration begins, and try again."
    )
