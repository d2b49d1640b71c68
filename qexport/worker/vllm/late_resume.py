"""Refuses a resume that arrives after its trainer's lease has ended. It runs in the engine core.

It could set a later update's half-written model going. `/wake_up` passes its tags on as they are,
so a trainer's resume carries a `renew` message as one of them.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore

from qexport.errors import TransferError
from qexport.worker.vllm import LEASE_TAG, WORKER_METHOD
from qexport.worker.vllm.wrapping import wrap


def install() -> None:
    wrap(EngineCore, "wake_up", _wake_up)


def _wake_up(wake_up: Callable[..., Any], core: Any, tags: list[str] | None = None) -> Any:
    if tags and tags[-1].startswith(LEASE_TAG):
        from qexport.worker.lease import LOST

        *tags, renewal = tags
        reply = core.collective_rpc(WORKER_METHOD, args=(renewal.removeprefix(LEASE_TAG),))[0]
        if reply.get("lease", {}).get("token") is None:
            raise TransferError(reply.get("error", LOST))
    return wake_up(tags)
