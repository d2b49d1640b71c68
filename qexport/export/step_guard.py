"""Sees to it that one pass over the weights reads those of one optimizer step."""

from typing import NamedTuple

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

    def first_changed(self, before: list[Spots], *, or_written: bool) -> str | None:
        """The name of a tensor that has changed since."""
        for reader, then, now in zip(self, before, self.read(), strict=True):
            found = then.first_written(now) if or_written else None
            if found is not None or (found := then.first_changed(now)) is not None:
                return reader.names[found]
        return None


class StepGuard:
    """Made before a pass reads anything. It runs the calibration that is left to each pass.

    Attributes:
        spots: What the model held then.
    """

    def __init__(self, source: Source, readers: SpotReaders) -> None:
        self._source, self._readers = source, readers
        source.require_storage()
        trained = readers.trained.read()
        self.require_no_writer()  # second, so that a step is either seen here or begins after that
        if calibrate := source.deferred():
            calibrate()
        self.spots = [trained, readers.calibrated.read()]

    def require_no_writer(self) -> None:
        """Cheap enough for every bucket."""
        if what := write_under_way(self._source.trained.tensors):
            raise _error(f"Another thread is in {what}")

    def require_unchanged(self) -> None:
        """Once the last weight has been read."""
        self.require_no_writer()
        if name := self._readers.first_changed(self.spots, or_written=True):
            raise _error(f"{name} was written to")


def _error(cause: str) -> TransferError:
    return TransferError(
        f"The weights changed while they were being exported, which would mix two steps. {cause}."
        " Let the export end before the next step, load or recalibration begins, and try again."
    )
