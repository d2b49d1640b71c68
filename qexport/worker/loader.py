"""The engine's model, as an update needs it."""

from typing import Protocol

from torch import Tensor

from qexport.wire.plan import Plan


class Loader(Protocol):
    """One that reads its tensors after `load` has returned says so with `keeps_tensors = True`."""

    def check(self, plan: Plan) -> list[str]:
        """Refuse a plan that the model cannot serve. Returns notes for the report."""

    def open(self) -> None:
        """Make the weights writable. From here until `seal` succeeds, the model must not run."""

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        """It may leave work queued on a GPU. A staged update's tensors last until `seal`."""

    def seal(self) -> None:
        """Return once the model may run on any stream, and nothing reads the tensors."""


class ByKind:
    """One loader for whole models and one for adapters. The last plan to pass `check` chooses."""

    def __init__(self, whole: Loader, adapter: Loader) -> None:
        self.chosen, self._loaders = whole, (whole, adapter)

    @property
    def keeps_tensors(self) -> bool:
        return getattr(self.chosen, "keeps_tensors", False)

    def check(self, plan: Plan) -> list[str]:
        loader = self._loaders[plan.is_adapter]
        notes, self.chosen = loader.check(plan), loader
        return notes

    def open(self) -> None:
        self.chosen.open()

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        self.chosen.load(tensors)

    def seal(self) -> None:
        self.chosen.seal()
