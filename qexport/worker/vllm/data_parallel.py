"""Returns the answers of every data-parallel engine's workers. It runs in the API server.

vLLM sends a call to all the engines behind a server, and returns the first one's answers only.
"""
# ruff: noqa: SLF001

import asyncio
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core_client import DPLBAsyncMPClient

from qexport.worker.vllm import VERIFY_METHOD, WORKER_METHOD
from qexport.worker.vllm.wrapping import wrap


def install() -> None:
    wrap(DPLBAsyncMPClient, "collective_rpc_async", _call_workers)


async def _call_workers(
    call: Callable[..., Any],
    client: Any,
    method: object,
    timeout: float | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Each engine is told its place among those that the call reaches."""
    if method not in (WORKER_METHOD, VERIFY_METHOD):
        return await call(method, timeout, args, kwargs)
    calls = (
        client._call_utility_async(
            "collective_rpc", method, timeout, args, {"engine": place}, engine=engine
        )
        for place, engine in enumerate(client.core_engines)
    )
    return [reply for replies in await asyncio.gather(*calls) for reply in replies]
