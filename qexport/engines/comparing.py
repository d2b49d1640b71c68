"""Shows an export's buckets to every replica, which compares them with what it holds."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait

from qexport.engines.base import EngineReader
from qexport.engines.members import CLOSING_SECONDS
from qexport.engines.outgoing import OutgoingBucket
from qexport.engines.patience import Patience
from qexport.engines.replica import Replica
from qexport.errors import QExportError, TransferError, UnsupportedError
from qexport.wire.bucket import Bucket
from qexport.wire.comparison import Readings
from qexport.wire.plan import Plan

log = logging.getLogger(__name__)


@contextlib.contextmanager
def compare_replicas(
    replicas: Sequence[Replica], plan: Plan, timeout: float, readings: Readings
) -> Iterator[Callable[[Bucket], None]]:
    readers: dict[Replica, EngineReader] = {}
    patience = Patience(timeout)

    def attempt(step: Callable[[Replica], object], replica: Replica) -> QExportError | None:
        replica.routes.deadline.restart(patience.step)
        try:
            step(replica)
        except QExportError as error:
            return error
        return None

    def on_each(step: Callable[[Replica], object]) -> None:
        futures = {it: it.submit(functools.partial(attempt, step, it)) for it in replicas}
        wait(futures.values(), timeout)
        for replica, future in futures.items():
            if not future.done():
                raise TransferError(f"Cannot verify {replica.name}: no answer in {timeout:g} s.")
            if (error := future.result()) is not None:
                kind = UnsupportedError if isinstance(error, UnsupportedError) else TransferError
                raise kind(f"Cannot verify {replica.name}: {error}") from error

    def show(bucket: Bucket) -> None:
        outgoing = OutgoingBucket(bucket)
        on_each(lambda replica: readers[replica].load(outgoing))

    def close(replica: Replica) -> None:
        replica.routes.deadline.restart(min(patience.recovery, CLOSING_SECONDS))
        try:
            if replica in readers:
                readers[replica].close()
        except Exception as error:  # noqa: BLE001  (the engine may be gone in any way)
            log.debug("Closing %s failed: %s", replica.name, error)

    try:
        on_each(lambda replica: readers.update({replica: replica.routes.reader()}))
        on_each(lambda replica: readers[replica].begin(plan))
        yield show
        readings |= {replica.name: [] for replica in replicas}
        on_each(lambda replica: readings[replica.name].extend(readers[replica].readings()))
    finally:
        wait([it.submit(functools.partial(close, it)) for it in replicas], patience.stopping)
