"""Chooses the routes to a vLLM by the weight-transfer backend that it was started with."""

import httpx

from qexport.engines.base import EngineRoutes, Settings
from qexport.engines.outgoing import Transports
from qexport.engines.vllm.builtin import BuiltinNccl
from qexport.engines.vllm.control import LlmControl, ServerControl
from qexport.engines.vllm.plugin_routes import START_WITH_PLUGIN, PluginRoutes
from qexport.errors import UnsupportedError
from qexport.transport.deadline import Deadline
from qexport.worker.vllm import BACKEND

# Before 0.30, vLLM's own backend finds a trainer through pickles in a store.
_OLDEST: dict[str | None, tuple[int, int]] = {BACKEND: (0, 24), "nccl": (0, 30)}


def open_routes(
    location: object, settings: Settings, transports: Transports, deadline: Deadline
) -> EngineRoutes:
    if not isinstance(location, str | httpx.URL):
        held = LlmControl(location, settings, deadline)
        return PluginRoutes(held, settings, transports, deadline)
    control = ServerControl(location, settings, deadline)
    backend = (control.config.get("weight_transfer_config") or {}).get("backend")
    if problem := _why_no_updates(backend, control.release):
        control.close()
        raise UnsupportedError(f"{control.name} {problem}")
    kind = PluginRoutes if backend == BACKEND else BuiltinNccl
    return kind(control, settings, transports, deadline)


def _why_no_updates(backend: str | None, release: tuple[int, int] | None) -> str | None:
    if backend not in _OLDEST:
        return f'has the weight-transfer backend {backend!r}. {START_WITH_PLUGIN}, or "nccl".'
    if release is None or release >= (oldest := _OLDEST[backend]):
        return None
    problem = (
        f"is vLLM {release[0]}.{release[1]}. Updates through the backend {backend!r} take vLLM"
        f" {oldest[0]}.{oldest[1]} or later."
    )
    if release >= _OLDEST[BACKEND]:
        problem += f" With qexport installed beside it, this one will do. {START_WITH_PLUGIN}."
    return problem
