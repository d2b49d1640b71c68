"""What a worker does for `qexport doctor`. It touches neither the model nor a trainer's update."""

import contextlib
import functools
import importlib.metadata
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch

from qexport.errors import TransferError
from qexport.transport.base import Address, Reader, WorkerInfo
from qexport.transport.process_group import gpu_uuid, nccl_version
from qexport.wire.digest import check_digest

_LIBRARIES = ("qexport", "vllm", "sglang", "torch")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")
_LARGEST_PROBE = 4096


class Environment(TypedDict):
    """Plain data. Anyone who reaches the engine may read it, so it holds no secret.

    Attributes:
        gpu: Its UUID.
        nccl: NCCL's version, on a GPU.
        settings: The variables that NCCL reads.
    """

    versions: dict[str, str]
    device: str
    gpu: str | None
    nccl: str | None
    settings: dict[str, str]


def environment(device: torch.device) -> Environment:
    settings = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("NCCL_") and not _SECRET.search(name)
    }
    return Environment(
        versions=_versions(),
        device=device.type,
        gpu=gpu_uuid(device),
        nccl=nccl_version(device),
        settings=settings,
    )


class Prober:
    """Answers `probe` messages, through a reader of its own."""

    def __init__(
        self, worker: WorkerInfo, readers: Mapping[str, Callable[[Address, WorkerInfo], Reader]]
    ) -> None:
        self._worker, self._readers = worker, readers
        self._reader: Reader | None = None

    def answer(self, message: Any) -> dict[str, Any]:
        """The reader stays open until the next message: other workers may still be in its group."""
        self._close()
        with self._worker.joining():  # under the settings that a trainer's group gets
            if message.probe is not None:
                try:
                    self._read(message)
                except Exception:
                    self._close()
                    raise
            return dict(environment(self._worker.device))

    def _read(self, message: Any) -> None:
        probe = message.probe
        if message.transport not in self._readers:
            raise TransferError(f"The engine has no transport {message.transport!r:.50}.")
        if probe.nbytes > _LARGEST_PROBE:
            raise TransferError(f"A probe has at most {_LARGEST_PROBE} bytes, not {probe.nbytes}.")
        address = {**message.address, "seconds": message.seconds}
        self._reader = self._readers[message.transport](address, self._worker)
        data = self._reader.fetch(probe.handle, probe.nbytes, message.seconds)
        check_digest(data.cpu(), probe.hash)

    def _close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()


@functools.cache
def _versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
