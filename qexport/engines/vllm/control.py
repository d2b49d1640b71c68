"""Pausing, flushing and calling the workers of a vLLM: a server, or an `LLM` object."""

import copy
import functools
import inspect
import re
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from qexport.engines import plain
from qexport.engines.base import Settings, Status, cannot_sample
from qexport.engines.http import RefusedError, Server
from qexport.engines.sampling import Sampler, SamplingRequest
from qexport.engines.vllm import sampling
from qexport.engines.vllm.pause import ServerPause
from qexport.errors import InputError, QExportError, TransferError, UnsupportedError
from qexport.transport.broadcast import local_address
from qexport.transport.deadline import Deadline, in_background
from qexport.wire import adapter
from qexport.wire.plan import Plan
from qexport.worker.vllm import LABEL_METHOD, WORKER_METHOD

ASLEEP = "vLLM was asleep. Its weights were woken; wake the rest when you want it to generate."
_RESET_ENCODER = "reset_encoder_cache"
_NO_ROUTES = (
    "It has no update routes. Start vLLM 0.24 or later with VLLM_SERVER_DEV_MODE=1 and"
    """ --weight-transfer-config '{"backend": "qexport"}'."""
)
_LOADS_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_NO_FOLDER = "/qexport/sent-by-the-trainer"  # a relative one would be looked up on the hub
# The first /server_info runs pip and more, which takes minutes on a busy host.
_SYSTEM_REPORT_SECONDS = 300.0
_DISAGREE = "Engines returned different"
_TRIES_TO_AGREE = 20


class Control(Protocol):
    name: str
    pausable: bool

    def status(self) -> Status: ...
    def check(self, plan: Plan) -> None: ...
    def sleeps(self) -> bool: ...
    def wake_weights(self) -> list[str]: ...
    def call_workers(self, method: str, argument: str) -> list[Any]: ...
    def within(self, seconds: float) -> "Control": ...
    def world_size(self, answered: int) -> int: ...
    def own_address(self) -> str: ...
    def lacks_adapter_name(self) -> bool: ...
    def name_adapter(self) -> None: ...
    def pause(self) -> list[str]: ...
    def flush(self) -> None: ...
    def set_label(self, label: str) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> None: ...
    def sampler(self, request: SamplingRequest) -> Sampler: ...


class ServerControl:
    """A vLLM server, through its HTTP routes.

    Attributes:
        config: The server's `VllmConfig`, as JSON.
        label: Its `weight_version` at the last `status`.
        release: Its major and minor version, unless it was built from a branch.
    """

    pausable = True

    def __init__(self, url: object, settings: Settings, deadline: Deadline) -> None:
        self.server = Server(url, settings.api_key, deadline)
        self.name, self.label = self.server.name, ""
        self._settings = settings
        self._keeps_label, self._has_encoder = True, False
        self._paused = self._asleep = self._half_updated = self._all_reply = False
        try:
            self.release = _release(_get_if_there(self.server, "/version"))
            seconds = max(deadline.left("/server_info"), _SYSTEM_REPORT_SECONDS)
            self.config = _read_info(self.server.within(seconds))["vllm_config"]
        except QExportError as error:
            self.server.close()
            kind = UnsupportedError if isinstance(error, UnsupportedError) else TransferError
            raise kind(f"Cannot connect to {self.name}: {error}") from None
        self._pause = ServerPause(self.server, settings.in_flight, self.config, self.release)

    def read_info(self) -> dict[str, Any]:
        """Its config, its environment and its host's report, as they are now."""
        return _read_info(self.server)

    def status(self) -> Status:
        self.label = self._read_label(self.server)
        self._paused = _agreed(self.server.get, "/is_sleeping")["is_sleeping"]  # paused counts too
        return plain.status_from(self.label, self._paused)

    def check(self, plan: Plan) -> None:
        self._has_encoder = has_encoder(plan) or bool(
            self.config["model_config"].get("multimodal_config")
        )

    def notes(self) -> list[str]:
        """What an update's pause may do to the requests in flight."""
        return self._pause.notes() if self._settings.pause else []

    def sleeps(self) -> bool:
        """Or is paused, as of the last `status`."""
        return self._paused

    def wake_weights(self) -> list[str]:
        """Writing to weights that sleep would crash the engine. Waking a paused one resumes it."""
        self._asleep = False
        if not self._paused:
            return []
        levels = [
            self.server.gauge("vllm:engine_sleep_state", f'"{state}"')
            for state in ("weights_offloaded", "discard_all")
        ]
        if None in levels and self.config["model_config"].get("enable_sleep_mode"):
            raise UnsupportedError(
                "It is paused or asleep, and only its metrics tell which. Start it"
                " without --disable-log-stats."
            )
        if not any(levels):
            return []
        self.server.post("/wake_up", tags="weights")
        if not self.server.get("/is_sleeping")["is_sleeping"]:  # nothing else slept
            self.server.post("/pause", mode="keep", clear_cache=False)
            return []
        self._asleep = True
        return [ASLEEP]

    def call_workers(self, method: str, argument: str) -> list[Any]:
        body = {"method": method, "args": [argument]}
        replies = list(self.server.post("/collective_rpc", body)["results"])
        if method == WORKER_METHOD and all("mixed" in reply for reply in replies):
            self._half_updated = any(reply["mixed"] for reply in replies)
            self._pause.drains = all(reply.get("drains") for reply in replies)
            self._all_reply = "drains" in replies[0]  # older plugins raise to be heard
        return replies

    def within(self, seconds: float) -> "ServerControl":
        """The same engine under a deadline of its own, for calls beside an update's."""
        other = copy.copy(self)
        other.server = self.server.within(seconds)
        return other

    def world_size(self, answered: int = 0) -> int:
        """The workers that a call reaches. Behind a load balancer, those are this server's own."""
        parallel = self.config["parallel_config"]
        if not any(parallel.get(f"data_parallel_{kind}_lb") for kind in ("external", "hybrid")):
            size = int(self.server.get("/get_world_size")["world_size"])
        else:
            size = int(self.server.get("/get_world_size", include_dp=False)["world_size"])
            size *= parallel["data_parallel_size_local"]
        if self._all_reply and 0 < answered < size:
            raise UnsupportedError(
                f"Only {answered} of its {size} workers' answers return, so an error could go"
                " unseen. Its API server must be vLLM's Python one, and load qexport's plugin."
            )
        return size

    def first_rank(self) -> int:
        """How many workers of the deployment come before this server's own."""
        if not (first := self.config["parallel_config"].get("data_parallel_rank")):
            return 0
        return int(first * self.server.get("/get_world_size", include_dp=False)["world_size"])

    def own_address(self) -> str:
        return self.server.own_address()

    def lacks_adapter_name(self) -> bool:
        """Whether requests cannot ask for the adapter yet. Raises if they never could."""
        if _lists_adapter(self.server):
            return False
        if not self.read_info().get("vllm_env", {}).get(_LOADS_ADAPTERS, True):
            raise UnsupportedError(
                f"It cannot give the adapter a model name. Start it with {_LOADS_ADAPTERS}=1, or"
                f" with --lora-modules {adapter.NAME}=FOLDER and a folder from `export.save`."
            )
        return True

    def name_adapter(self) -> None:
        """The workers know that name, and read no folder for it."""
        body = {"lora_name": adapter.NAME, "lora_path": _NO_FOLDER}
        self.server.post("/v1/load_lora_adapter", body)

    def pause(self) -> list[str]:
        half_updated = self._half_updated or plain.status_from(self.label).halted
        return self._pause.pause(
            paused=self._paused, asleep=self._asleep, half_updated=half_updated
        )

    def flush(self) -> None:
        self.server.post("/reset_prefix_cache", reset_running_requests=True, reset_external=True)
        if self._has_encoder:
            self.server.post("/reset_encoder_cache")

    def set_label(self, label: str) -> None:
        if self._keeps_label:
            self.server.post("/update_weight_version", {"new_version": label})
        else:
            self.call_workers(LABEL_METHOD, label)

    @property
    def refuses_late_resumes(self) -> bool:
        return self._pause.drains  # the plugin installs both or neither

    def resume(self, renewal: str | None = None) -> None:
        self._pause.resume(renewal)

    def close(self) -> None:
        self.server.close()

    def sampler(self, request: SamplingRequest) -> Sampler:
        mode = self.config["model_config"]["logprobs_mode"]
        server = self.server.within(request.timeout)
        model = adapter.NAME if self._has_lora and _lists_adapter(server) else None

        def version() -> int | None:
            return plain.status_from(self._read_label(server)).version

        return sampling.sampler(server, mode, request.sampling, model)._replace(version=version)

    def _read_label(self, server: Server) -> str:
        get = functools.partial(_get_if_there, server)
        info = _agreed(get, "/weight_info") if self._keeps_label else None
        self._keeps_label = info is not None  # from vLLM 0.27
        if info is not None:
            return str(info["weight_version"])
        body = {"method": LABEL_METHOD, "args": [""]}
        return str(server.post("/collective_rpc", body)["results"][0])

    @property
    def _has_lora(self) -> bool:
        return bool(self.config.get("lora_config"))


class LlmControl:
    """A `vllm.LLM`, or a Ray actor that has its methods. It runs only inside its own calls."""

    pausable = False
    _NEEDED = ("collective_rpc", "reset_prefix_cache", "wake_up")

    def __init__(self, engine: Any, settings: Settings, deadline: Deadline) -> None:
        self._engine, self._deadline = engine, deadline
        self._flushes, self._has_encoder = settings.flush_cache, False
        self._settings = settings
        missing = [name for name in self._NEEDED if not hasattr(engine, name)]
        if missing or inspect.iscoroutinefunction(engine.collective_rpc):
            flaw = f"lacks {missing[0]}" if missing else "is asynchronous"
            raise InputError(
                "`url` must be a URL, a vllm.LLM or a Ray actor of one."
                f" This {type(engine).__name__} {flaw}."
            )
        self._is_actor = hasattr(engine.collective_rpc, "remote")
        self._core: Any = None if self._is_actor else getattr(engine, "llm_engine", None)
        self.is_remote = self._is_actor or getattr(engine, "is_remote", False)
        self._keeps_label = hasattr(engine, "get_weight_version")  # from vLLM 0.27
        self._turn = threading.Lock()  # `within` shares it
        self.name = (
            repr(engine) if self._is_actor else f"{type(engine).__name__} at {id(engine):#x}"
        )

    def status(self) -> Status:
        if self._keeps_label:
            return plain.status_from(self._call("get_weight_version"))
        return plain.status_from(self.call_workers(LABEL_METHOD, "")[0])

    def check(self, plan: Plan) -> None:
        config = getattr(self._core, "model_config", None)
        self._has_encoder = has_encoder(plan) or getattr(config, "is_multimodal_model", False)
        if self._has_encoder and self._flushes and not self._resets_encoder:
            raise UnsupportedError(
                "It would go on using the embeddings of images and sounds from the old weights."
                f" Give it a method {_RESET_ENCODER} that calls that of vLLM's engine, or connect"
                " with flush_cache=False and flush its caches yourself."
            )

    def require_idle(self) -> None:
        """Requests from `enqueue`, or from another thread's `generate`, outlive a call."""
        keeps = self._settings.in_flight == "keep"

        def busy(llm: Any) -> bool:  # a local function travels to an actor by value
            core: Any = getattr(llm, "llm_engine", None)
            if not hasattr(core, "get_num_unfinished_requests"):
                return False
            stands_still = hasattr(core.engine_core, "engine_core")  # it has no process of its own
            unfinished = core.get_num_unfinished_requests() and not (keeps and stands_still)
            return bool(unfinished and not core.is_sleeping())

        if self._settings.pause and (
            self._call("__ray_call__", busy) if self._is_actor else busy(self._engine)
        ):
            raise UnsupportedError(
                "It has unfinished requests, which would go on under the new weights. Let them end"
                " first, as `wait_for_completion` does."
            )

    def sleeps(self) -> bool:
        def ask(llm: Any) -> bool:  # a local function travels to an actor by value
            return hasattr(llm, "llm_engine") and llm.llm_engine.is_sleeping()

        if self._is_actor:
            return bool(self._call("__ray_call__", ask))
        return self._core is not None and bool(self._core.is_sleeping())

    def wake_weights(self) -> list[str]:
        core = self._core
        if core is not None and not core.is_sleeping():
            return []
        awake = self._call("wake_up", ["weights"])  # None before vLLM 0.32
        asleep = awake is False if core is None else core.is_sleeping()
        return [ASLEEP] if asleep else []

    def call_workers(self, method: str, argument: str) -> list[Any]:
        return list(self._call("collective_rpc", method, args=(argument,)))

    def within(self, seconds: float) -> "LlmControl":
        other = copy.copy(self)
        other._deadline = Deadline(seconds)  # noqa: SLF001
        return other

    def world_size(self, answered: int) -> int:
        return answered

    def own_address(self) -> str:
        if not self._is_actor:
            return local_address("127.0.0.1")
        import ray

        return str(ray.util.get_node_ip_address())

    def lacks_adapter_name(self) -> bool:
        return False

    def name_adapter(self) -> None:
        """Its owner names the adapter in each request."""

    def pause(self) -> list[str]:
        """There is nothing to hold back."""
        return []

    def flush(self) -> None:
        if self._call("reset_prefix_cache", True, True) is False:
            raise TransferError("Its prefix cache could not be flushed.")
        if not self._has_encoder:
            return
        if hasattr(self._engine, _RESET_ENCODER):
            self._call(_RESET_ENCODER)
        elif self._is_actor:  # a lambda travels by value, so the actor need not import this file
            self._call("__ray_call__", lambda llm: llm.llm_engine.reset_encoder_cache())
        else:
            self._call(_RESET_ENCODER, on=self._core)

    def set_label(self, label: str) -> None:
        if self._keeps_label:
            self._call("update_weight_version", label)
        else:
            self.call_workers(LABEL_METHOD, label)

    def resume(self) -> None:
        """There is nothing to set going."""

    def close(self) -> None:
        """The engine is its owner's."""

    def sampler(self, request: SamplingRequest) -> Sampler:
        raise cannot_sample(self.name)

    @functools.cached_property
    def _resets_encoder(self) -> bool:
        if hasattr(self._engine, _RESET_ENCODER):
            return True
        if self._is_actor:
            return bool(self._call("__ray_call__", lambda llm: hasattr(llm, "llm_engine")))
        return hasattr(self._core, _RESET_ENCODER)

    def _call(self, name: str, *args: Any, on: Any = None, **kwargs: Any) -> Any:
        def call() -> Any:
            method = getattr(self._engine if on is None else on, name)
            if not self._is_actor:
                return method(*args, **kwargs)
            return method.remote(*args, **kwargs).future().result()

        def in_turn() -> Any:
            """An actor with several threads would let a lease's renewal into another call."""
            if not self._turn.acquire(timeout=deadline.left(name)):
                raise deadline.expired(name)
            try:
                return call()
            finally:
                self._turn.release()

        deadline = copy.copy(self._deadline)
        try:
            return self._deadline.wait(in_background(in_turn if self.is_remote else call), name)
        except QExportError:
            raise
        except Exception as error:
            raise RefusedError(f"{name} failed: {type(error).__name__}: {error}") from error


def has_encoder(plan: Plan) -> bool:
    """Whether the model takes images or sounds, whose embeddings vLLM caches."""
    parts = ("vision", "visual", "audio", "img_processor", "thinker")
    config = plan.config[adapter.KEY]["config"] if plan.is_adapter else plan.config
    return any(key.startswith(parts) and value for key, value in config.items())


def _lists_adapter(server: Server) -> bool:
    models = server.get("/v1/models")["data"]
    return any(it["id"] == adapter.NAME and it.get("parent") for it in models)


def _get_if_there(server: Server, route: str, **query: Any) -> Any:
    try:
        return server.get(route, **query)
    except RefusedError as error:
        if error.status != 404:
            raise
        return None


def _agreed(get: Callable[[str], Any], route: str) -> Any:
    """Data-parallel engines hear of a change one after another, and vLLM fails in between."""
    for _ in range(_TRIES_TO_AGREE):
        try:
            return get(route)
        except RefusedError as error:
            if _DISAGREE not in str(error):
                raise
        time.sleep(0.05)
    return get(route)


def _read_info(server: Server) -> dict[str, Any]:
    info = _get_if_there(server, "/server_info", config_format="json")
    if not isinstance(info, dict) or "vllm_config" not in info:
        raise UnsupportedError(_NO_ROUTES)
    return info


def _release(reply: Any) -> tuple[int, int] | None:
    version = reply.get("version") if isinstance(reply, dict) else None
    found = re.fullmatch(r"(\d{1,4})\.(\d{1,4})\.\d+(\.post\d+)?(\+.*)?", str(version))
    return (int(found[1]), int(found[2])) if found else None
