"""Shows an export to an engine, and puts what its workers found into the report."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from qexport.errors import UnsupportedError
from qexport.export.verification import EngineCheck, LayerCheck
from qexport.transport.ranks import Ranks
from qexport.wire.bucket import Bucket
from qexport.wire.comparison import METHODS, Comparable, Reading, Readings
from qexport.wire.plan import Plan

_NO_WORKER = "no worker that answered holds it, or could read its layer"


@contextlib.contextmanager
def comparing(
    engine: object, plan: Plan, timeout: float, readings: Readings
) -> Iterator[Callable[[Bucket], None]]:
    """As `Comparable.comparing`, for whatever the caller passed."""
    if engine is None:
        yield lambda bucket: None
        return
    if not isinstance(engine, Comparable):
        raise UnsupportedError(
            f"verify cannot read what a {type(engine).__name__} holds. Pass a LocalEngine, or a"
            " connection to a vLLM with qexport's plugin. Without an engine, it checks the export."
        )
    with engine.comparing(plan, timeout, readings) as show:
        yield show
    for replica, found in readings.items():
        if all(reading.method == "none" for reading in found):
            name, reason = (found[0].name, found[0].detail) if found else ("a tensor", _NO_WORKER)
            raise UnsupportedError(
                f"Nothing that {replica} holds could be read. For {name}, {reason}. Compare"
                " log-probs with qexport.find_mismatch instead."
            )


def with_engine(layers: Sequence[LayerCheck], plan: Plan, readings: Readings) -> list[LayerCheck]:
    held = {spec.weight for spec in plan.tensors if spec.role != "baked"}
    by_name: dict[tuple[str, str], list[Reading]] = {}
    for replica, found in readings.items():
        for reading in found:
            by_name.setdefault((replica, reading.name), []).append(reading)

    def check(replica: str, name: str) -> EngineCheck:
        found = by_name.get((replica, name)) or [Reading(name, "none", detail=_NO_WORKER)]
        worst = max(found, key=lambda it: (it.wrong_values, list(METHODS).index(it.method)))
        _, _, elements, wrong, _ = zip(*found, strict=True)
        return EngineCheck(replica, worst.method, sum(elements), sum(wrong), worst.detail)

    return [
        dataclasses.replace(layer, engine=tuple(check(it, layer.name) for it in readings))
        if layer.name in held
        else layer
        for layer in layers
    ]


def all_readings(ranks: Ranks, mine: Readings) -> Readings:
    """Where several ranks have an engine, a replica's name says whose it is."""
    answers = [each for each in ranks.all_gather_json("the engines", mine) if each[1]]
    several = sum(len(givers) for givers, _ in answers) > 1
    return {
        f"{replica} of {ranks.name(givers)}" if several else replica: list(map(Reading._make, rows))
        for givers, answer in answers
        for replica, rows in answer.items()
    }
