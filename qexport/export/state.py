"""What an export keeps from one call to the next."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from qexport.errors import InputError
from qexport.export.baselines import Baselines
from qexport.export.step_guard import StepGuard
from qexport.export.stream import Stream
from qexport.kernels.addresses import Addresses, Tracker
from qexport.planning.checks import Preflight
from qexport.planning.planner import BoundPlan
from qexport.planning.shard_map import assemble
from qexport.sources.source import PassesSeen, Source
from qexport.transport.buffers import HostPool
from qexport.transport.ranks import Ranks

if TYPE_CHECKING:
    from qexport.export.recipe import RecipeReader

log = logging.getLogger(__name__)


class Checked(NamedTuple):
    """What a pass starts from.

    Attributes:
        values: What each rank brought.
        addresses: Of the model's tensors, if the checks looked them up.
    """

    values: list[Any]
    guard: StepGuard
    addresses: Addresses | None


class ExportState:
    """Every rank makes one at the same time. A model that has no weights yet is planned too.

    Args:
        read: Reads what this rank holds of the model.
        bind: Plans the whole model.
        options: Words for what `read` and `bind` were given, which all ranks must agree on.
        recipe: Set where it is `read`, for a trainer that has no quantizers.

    Attributes:
        timeout: For every call but `send`.
        stream: Of the plan that the ranks last agreed on.
        version: That of the last update, or 0.
        given: The last version whose commit was asked for, even if that failed.
        refuses_bypasses: False while a report lists the weights that skip their quantizers.
    """

    def __init__(
        self,
        ranks: Ranks,
        read: Callable[[], Source],
        bind: Callable[[Source], BoundPlan],
        options: str,
        timeout: float,
        recipe: "RecipeReader | None" = None,
    ) -> None:
        self.ranks, self.timeout, self.recipe = ranks, timeout, recipe
        self.version, self.given, self.refuses_bypasses = 0, 0, True
        self._has_looked = False
        self.pool, self.baselines = HostPool(), Baselines()
        self._read, self._bind, self._options = read, bind, options
        with ranks.collective("export_for_rollout", timeout) as call:
            self._plan(call)
            if self.stream.bound.source.is_loaded():
                self.stream.bound.source.require_storage()
                self._preflight.run(call)
            call.barrier("the end")

    def current(self) -> BoundPlan:
        """One of several ranks may ask alone, and so gets the plan of their last call."""
        if self.ranks.size == 1 and self._changed():
            self._plan(self.ranks)
        return self.stream.bound

    def check(self, call: Ranks, options: str = "", value: Any = None) -> Checked:
        """Before a pass: plan again if any rank's model has changed, and check the live values.

        All ranks must give the same `options`. Each may bring a `value`, which is JSON.
        """
        label = f"plan {self.stream.bound.plan.fingerprint[:8]} ({options})"
        is_due = self.recipe is not None and self.recipe.begin_pass()
        mine = [is_due or self._changed(), value]
        changed, values = zip(*call.barrier(label, mine), strict=True)
        if any(changed):
            self._plan(call)
        if self.recipe is not None and call.size > 1:
            # One rank must not raise while the others are in the amax's all-reduce.
            self.stream.bound.source.require_storage()
            call.barrier("the weights")
        guard = StepGuard(self.stream.bound.source, self.stream.spots)
        addresses = self._preflight.run(call, self.refuses_bypasses)
        if self.recipe is not None and self.recipe.is_stale:  # all ranks have measured the same
            self._plan(call)
            guard = StepGuard(self.stream.bound.source, self.stream.spots)
            addresses = self._preflight.run(call, self.refuses_bypasses)
        self._warn_if_no_pass_is_seen()
        return Checked(list(values), guard, addresses)

    def recalibrate(self, calibration: Any, tokenizer: Any) -> None:
        if self.recipe is None:
            raise InputError(
                "This export has no recipe=, so any quantizers are the model's own. Call"
                " qexport.recalibrate(model, calibration=...)."
            )
        with self.ranks.collective("recalibrate", self.timeout) as call:
            with self.recipe.recalibrating(calibration, tokenizer):
                self.recipe.begin_pass()
                self._plan(call)
            call.barrier("the end")

    def forward_passes(self, call: Ranks) -> PassesSeen:
        """The same on every rank: what was seen on the one that knows least."""
        passes = self.stream.bound.source.passes
        mine = PassesSeen() if passes is None else passes.seen()
        answers = call.barrier("the forward passes", [mine.by, mine.weights, mine.unseen])
        order = [*PassesSeen.ORDER, None]
        seen = [PassesSeen(*each) for each in answers if each[1]]
        return max(seen, key=lambda it: (order.index(it.by), it.unseen), default=PassesSeen())

    def _warn_if_no_pass_is_seen(self) -> None:
        """Once. The first update or two may come before any training."""
        passes = self.stream.bound.source.passes
        if self.version > 1 and not self._has_looked and passes is not None:
            self._has_looked = True
            # One process has its probe, in training mode, whatever else was seen.
            blind = (None, "evaluation") if self.ranks.size > 1 else (None,)
            if (seen := passes.seen()).weights and seen.by in blind:
                log.warning("%s", seen)

    def _changed(self) -> bool:
        return self._unplanned or self.stream.bound.source.changed()

    def _plan(self, call: Ranks) -> None:
        self._unplanned = True  # if this fails, the next call tries again
        if self.recipe is not None:  # calibration waits for every rank, without a deadline
            call.barrier(f"the calibration ({self._options})")
        source, shard_map = assemble(call, f"the plan ({self._options})", self._read())
        bound = self._bind(source)
        tracker = Tracker(bound.source.tensors)
        self._preflight = Preflight(bound, shard_map, tracker)
        self.stream = Stream(bound, shard_map, tracker)
        self._unplanned = False
