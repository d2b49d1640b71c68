"""`connect`: a sender for running inference engines."""

import os
from collections.abc import Sequence
from typing import get_args

import torch

from qexport.arguments import Flag, Timeout, check_choice, usable_device, user_path, validated
from qexport.engines.base import EngineRoutes, InFlight, Settings
from qexport.engines.connection import Connection
from qexport.engines.credentials import without_locals
from qexport.engines.lmdeploy import LMDeploy
from qexport.engines.opener import Opener, OpenRoutes
from qexport.engines.outgoing import Transports
from qexport.engines.sglang.routes import SGLang
from qexport.engines.swift import Swift
from qexport.engines.vllm.backends import open_routes
from qexport.errors import InputError, QExportError

ENGINES: dict[str, OpenRoutes] = {
    "vllm": open_routes,
    "sglang": SGLang,
    "lmdeploy": LMDeploy,
    "ms-swift": Swift,
}
TRANSPORTS = ("auto", "direct", "cuda-ipc", "shared-memory", "broadcast", "directory", "http")


@without_locals
@validated
def connect(
    engine: str,
    url: str | Sequence[str] | object,
    *,
    in_flight: InFlight = "wait",
    pause: Flag = True,
    flush_cache: Flag = True,
    staged: Flag = False,
    keep_copy: Flag = False,
    transport: str = "auto",
    directory: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
    address: str | None = None,
    port: int = 0,
    device: torch.device | str | None = None,
    timeout: Timeout = 60.0,
) -> Connection:
    """Connect to running engines. The result is a `Sender` and a context manager.

    Args:
        engine: `"vllm"`, `"sglang"`, `"lmdeploy"` or `"ms-swift"`.
        url: The server, or a list of replicas. For vLLM, also a `vllm.LLM` or a Ray actor of one.
        in_flight: What becomes of running requests. `"wait"` lets them finish, `"abort"` ends
            them, and `"keep"` lets them go on under the new weights.
        pause: With `False`, the caller pauses the engine before each update and resumes it after.
        flush_cache: With `False`, prefixes computed with the old weights stay cached.
        staged: Put full updates together in the engine's host memory while it serves, as deltas
            are, and pause it only to load them.
        keep_copy: Keep the last version in this process's host memory, so that a replica that
            joins, restarts or falls behind can get it although the trainer has stepped.
        transport: `"auto"`, or one of `"direct"`, `"cuda-ipc"`, `"shared-memory"`, `"broadcast"`,
            `"directory"` and `"http"`.
        directory: A directory that the engines see under the same path. Naming one selects it.
        api_key: By default, the environment's `QEXPORT_API_KEY`.
        address: This host's address for a broadcast. By default, the one that leads to the engine.
        port: The port for a broadcast's rendezvous; further replicas take the next ones. By
            default, any that is free.
        device: The trainer's device. By default, the current GPU if this process uses one.
        timeout: Seconds for the first contact. A vLLM server that has answered gets five minutes
            for its system report. An update has the timeout of its `send`.

    Raises:
        TransferError: An engine does not answer.
        UnsupportedError: An engine was not started for live updates.
    """
    check_choice("engine", engine, ENGINES)
    check_choice("in_flight", in_flight, get_args(InFlight))
    check_choice("transport", transport, TRANSPORTS)
    locations = list(url) if isinstance(url, list | tuple) else [url]
    if not locations:
        raise InputError("`url` is an empty list: there is no engine to update.")
    if type(port) is not int or not 0 <= port <= (1 << 16) - len(locations):
        raise InputError(f"port must be a TCP port, or 0 for any, not {port!r}.")
    if directory is not None and transport == "auto":
        transport = "directory"
    if (transport == "directory") != (directory is not None):
        raise InputError('`directory` and transport="directory" go together.')

    key = _api_key(api_key)
    if device is None:
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
    transports = Transports(
        usable_device(device), None if directory is None else user_path(directory)
    )
    settings = Settings(in_flight, pause, flush_cache, transport, key, address, port)
    opener = Opener(ENGINES[engine], settings, transports, timeout)
    engines: list[EngineRoutes] = []
    try:
        for location in locations:
            engines.append(opener.open(location, engines))
            if engines[-1].name in (other.name for other in engines[:-1]):
                raise InputError(f"{engines[-1].name} is listed twice.")
    except QExportError:
        for opened in engines:
            opened.close()
        raise
    options = {"staged": staged, "keep_copy": keep_copy}
    return Connection(engines, transports, timeout, opener=opener, **options)


def _api_key(given: object) -> str | None:
    key = os.environ.get("QEXPORT_API_KEY", "") if given is None else given
    # Checked here because an HTTP library would quote a bad header in its error.
    if not isinstance(key, str) or not (key.isascii() and key.strip().isprintable()):
        raise InputError("The API key must be a string of printable ASCII characters.")
    return key.strip() or None
