"""How a caller's timeout is shared out among the waits for replicas."""

from dataclasses import dataclass

TICK = 0.02
"""How often a wait looks whether it should end early. An answer ends it at once."""


@dataclass
class Patience:
    timeout: float

    @property
    def step(self) -> float:
        """For one step. It gives up early enough to leave its engine safe."""
        return 0.75 * self.timeout

    @property
    def recovery(self) -> float:
        return min(0.2 * self.timeout, 30.0)

    @property
    def whole(self) -> float:
        """For a step and its recovery. The caller's own wait ends a little later."""
        return 0.97 * self.timeout

    @property
    def stopping(self) -> float:
        """For a step in flight and its recovery, when the update is given up."""
        return min(0.9 * self.timeout, 60.0)

    @property
    def grace(self) -> float:
        """For a replica that others wait for, if it loses nothing by being left behind."""
        return min(0.1 * self.timeout, 2.0)

    @property
    def long(self) -> float:
        """The same, if it does."""
        return min(0.25 * self.timeout, 30.0)
