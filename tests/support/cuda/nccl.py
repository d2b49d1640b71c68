"""NCCL, over gloo."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from tests.support.cuda.counting import count
from tests.support.cuda.memory import on_gpu
from tests.support.cuda.operators import checks
from tests.support.cuda.state import native, tensors
from tests.support.cuda.streams import Stream, current_stream

_TIMEOUT = timedelta(minutes=5)


class Nccl:
    """`ProcessGroupNCCL` over gloo: GPU tensors only, in order, on a stream of its own."""

    Options = SimpleNamespace

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any) -> None:
        self._arguments = store, rank, size
        self._queue, self._gloo = ThreadPoolExecutor(1), None
        self._batch: list[tuple[str, list[Tensor], Any]] | None = None

    def eager_connect_single_device(self, device: torch.device) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._devices = _TIMEOUT, [gloo.create_device(hostname="127.0.0.1")]
        self._gloo, self._stream = gloo(*self._arguments, options), Stream(device)

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "recv", "broadcast", "allreduce"):
            raise AttributeError(name)
        return lambda data, *args: self._post([(name, data, args)])

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self) -> Any:
        batch, self._batch = self._batch or [], None
        return self._post(batch)

    def abort(self) -> None:
        self._gloo = None

    def _post(self, calls: list[tuple[str, list[Tensor], Any]]) -> Any:
        if self._batch is not None:
            return self._batch.extend(calls)
        self._stream.wait_stream(current_stream(self._stream.device))
        for name, (data,), args in calls:
            if data.device != self._stream.device or not data.is_contiguous():
                raise ValueError(f"NCCL takes dense tensors on {self._stream.device}.")
            sends = name == "send" or (
                name == "broadcast" and args[0].rootRank == self._arguments[1]
            )
            self._stream.use([data], [] if sends else [data])
            count("nccl", data.nbytes)
        done, gloo = self._stream.record_event(), self._gloo

        def move() -> None:
            with native():
                for work in [getattr(gloo, name)(data, *args) for name, data, args in calls]:
                    work.wait()

        def wait() -> None:
            future.result()
            done.wait()

        future = self._queue.submit(move)
        return SimpleNamespace(is_completed=lambda: future.done() and done.query(), wait=wait)


def install() -> None:
    make = c10d._new_process_group_helper

    def make_over_gloo(
        size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kw: Any
    ) -> Any:
        kw |= {"device_id": None, "backend_options": None}
        group, store = make(size, rank, ranks, dist.Backend("gloo"), *args, **kw)
        if isinstance(group, dist.ProcessGroup):
            config = {"nccl": "cuda:nccl", "undefined": "cuda:nccl"}.get(backend, backend)
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(config)))
        return group, store

    def gpu_only(group: Any) -> bool:
        return "cpu" not in dist.get_backend_config(group)

    def refuse_the_host(func: Any, args: Any) -> None:
        if func.namespace == "c10d" and "barrier" not in str(func):
            boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            if gpu_only(dist.ProcessGroup.unbox(boxed)) and not all(map(on_gpu, tensors(args))):
                raise RuntimeError("No backend type associated with device type cpu")

    c10d._new_process_group_helper = make_over_gloo  # type: ignore[assignment]
    c10d._get_object_coll_device = lambda group=None: "cuda" if gpu_only(group) else "cpu"
    dist.ProcessGroupNCCL = Nccl  # type: ignore[misc, assignment]
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    checks.append(refuse_the_host)
