"""The embedded engine: a Transformers model that takes updates as a server does."""

import functools
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from qexport import checkpoint
from qexport.engines.local_model import LocalModel
from qexport.errors import TransferError
from qexport.plan import Plan
from qexport.transfer.bucket import Bucket
from qexport.transfer.receiver import Receiver
from qexport.transfer.sender import Held, Receipt


class LocalEngine:
    """A `Sender` that holds a Transformers model, loaded from a saved export.

    It decodes packed weights and computes in the export's dtype. An update is held aside until it
    is complete, and then loaded between two forward passes, so a failed one changes nothing.

    Attributes:
        model: The same object for the engine's whole life.
        version: 0 for the saved export, then that of the last update.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, device: torch.device | str = "cpu"
    ) -> None:
        folder = Path(directory).expanduser()
        self.plan = checkpoint.read_plan(folder)
        self.device = torch.empty(0, device=device).device
        self.version = 0
        self._local = LocalModel(self.plan, self.device)
        self._receiver = Receiver(self.plan, self._stage)
        self._staged: dict[str, Tensor] = {}
        self._serving = threading.RLock()
        self._whole = False
        self._load(dict(checkpoint.read_tensors(folder, self.plan)))

        self.model: Any = self._local.model
        self.model.forward = self._between_updates(self.model.forward)
        if self.model.can_generate():
            # Its cache of keys and values belongs to one version.
            self.model.generate = self._between_updates(self.model.generate)
            if (folder / "generation_config.json").is_file():
                self.model.generation_config = GenerationConfig.from_pretrained(folder)

    def __enter__(self) -> "LocalEngine":
        """So that it can stand in for what `connect` returns."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def begin(self, plan: Plan, version: int) -> Held:
        self._receiver.begin(plan, version)
        self._staged = {}
        return Held(self.version)

    def send(self, bucket: Bucket) -> None:
        self._receiver.send(bucket)

    def commit(self) -> Receipt:
        with self._serving:
            paused, staged = time.perf_counter(), self._staged
            self._receiver.commit()  # raises if an abort came while a generation held this up
            self._staged = {}
            self._load(staged)
            assert self._receiver.version is not None
            self.version = self._receiver.version
        return Receipt(paused_seconds=time.perf_counter() - paused)

    def abort(self, error: BaseException | None = None) -> None:
        self._receiver.abort(error)
        self._staged = {}

    def _stage(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._staged.update((name, tensor.to(self.device, copy=True)) for name, tensor in tensors)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # before the bucket is reused

    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        self._local.check(tensors)
        self._whole = False
        self._local.load(tensors)
        self._whole = True

    def _between_updates(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._serving:
                if not self._whole:
                    raise TransferError(
                        "The last update failed while it was being loaded, so the engine is paused."
                        " Send another."
                    )
                return call(*args, **kwargs)

        return guarded
