"""The engine's model, as an update needs it."""

from typing import Protocol

from torch import Tensor

from qexport.wire.plan import Plan


class Loader(Protocol):
    def check(self, plan: Plan) -> list[str]:
        """Refuse a plan that the model cannot serve. Returns notes for the report."""

    def open(self) -> None:
        """Make the weights writable. From here until `seal` succeeds, the model must not run."""

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        """Return once nothing reads the tensors. Those of a staged update last until `seal`."""

    def seal(self) -> None: ...
