"""Which baseline belongs to which target."""

import weakref

from qexport.export.baseline import Baseline
from qexport.wire.plan import Plan
from qexport.wire.target import Target


class Baselines:
    """An export's baselines: one for each target in use, since each may be at another version.

    A new target inherits the baseline of one that is closed or gone, as it often leads to the same
    engines. An update removes its baseline while it writes to it, so that neither a failure nor
    a call that outlives its deadline can leave a mixed one here.
    """

    def __init__(self) -> None:
        self._owners: dict[Baseline, weakref.ref[Target]] = {}

    def find(self, target: Target, plan: Plan) -> Baseline:
        """Frees those that nobody will use again."""
        owners = {baseline: owner() for baseline, owner in list(self._owners.items())}
        unused = [baseline for baseline, it in owners.items() if it is None or it.closed]
        choices = [*unused, *(baseline for baseline, it in owners.items() if it is target)]
        chosen = choices[-1] if choices and choices[-1].index.fits(plan) else None
        for baseline in choices:
            if baseline is not chosen:
                self.remove(baseline)
        return chosen or Baseline(plan)

    def remove(self, baseline: Baseline) -> None:
        self._owners.pop(baseline, None)

    def add(self, baseline: Baseline, target: Target) -> None:
        self._owners[baseline] = weakref.ref(target)
