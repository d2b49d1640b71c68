"""The embedded engine: a Transformers model that takes updates as a server does."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from qexport.arguments import usable_device
from qexport.engines.distribution import Sampling
from qexport.engines.local.adapter import LocalAdapter
from qexport.engines.local.checkpoint import read_start
from qexport.engines.local.in_process import InProcessEngine
from qexport.engines.local.model import LocalModel
from qexport.engines.local.sampling import generate
from qexport.engines.sampling import Answer, SamplingRequest
from qexport.errors import InputError, TransferError
from qexport.wire.adapter import START_FROM_BASE
from qexport.wire.bucket import Bucket
from qexport.wire.comparison import Readings
from qexport.wire.config import check_same_plan
from qexport.wire.plan import Plan
from qexport.wire.sender import Receipt
from qexport.wire.target import Replay


class LocalEngine(InProcessEngine):
    """A `Sender` that holds a Transformers model, from a saved export or a maker's checkpoint.

    It decodes packed weights and computes in the export's dtype. It keeps a copy of the export in
    host memory, where an update or a delta is put together while the model goes on serving. That
    is loaded between two forward passes, so a failed update changes nothing.

    It takes a LoRA adapter too, and answers from that until the next update of either kind.

    Attributes:
        model: The same object for the engine's whole life.
        version: 0 for the saved export, then that of the last update.
    """

    device: torch.device

    def __init__(
        self, directory: str | os.PathLike[str], *, device: torch.device | str = "cpu"
    ) -> None:
        folder, plan, tensors = read_start(directory)
        if plan.is_adapter:
            raise InputError(f"{folder} holds an adapter, and no model to serve. {START_FROM_BASE}")
        self.device = usable_device(device)
        self._local = LocalModel(plan, self.device)
        self._adapter = LocalAdapter(self._local.model, plan, self.device)
        self._has_base, self._notes = False, list[str]()
        super().__init__(plan, tensors, self.device)

        self.model: PreTrainedModel = self._local.model
        self.model.forward = self._between_updates(self.model.forward)
        if self.model.can_generate():
            # Its KV cache belongs to one version.
            self.model.generate = self._between_updates(self.model.generate)
            if (folder / "generation_config.json").is_file():
                self.model.generation_config = GenerationConfig.from_pretrained(folder)

    def __enter__(self) -> "LocalEngine":
        """So that it can stand in for what `connect` returns."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def versions(self) -> dict[str, int | None]:
        return {"engine": self.version}

    def complete(
        self, prompts: list[list[int]], request: SamplingRequest
    ) -> tuple[list[Answer], Sampling]:
        with self._serving():
            answers = generate(self.model, prompts, request)
            answers = [it._replace(version=self.version) for it in answers]
        return answers, Sampling(request.sampling.temperature)

    @contextlib.contextmanager
    def comparing(
        self, plan: Plan, timeout: float, readings: Readings
    ) -> Iterator[Callable[[Bucket], None]]:
        if not plan.is_adapter:
            check_same_plan(self.plan, plan)
        compare = self._adapter.compare if plan.is_adapter else self._local.compare
        found = readings["the engine"] = []
        with self._serving():
            yield lambda bucket: found.extend(compare(dict(bucket.tensors())))

    def commit_update(self, expected: str | None = None, replay: Replay | None = None) -> Receipt:
        receipt = super().commit_update(expected, replay)
        return dataclasses.replace(receipt, notes=tuple(self._notes))

    def _check_plan(self, plan: Plan) -> None:
        if plan.is_adapter:
            self._require_base()
            self._notes = self._adapter.check(plan)
        else:
            super()._check_plan(plan)
            self._notes = []

    def _check(self, tensors: Mapping[str, Tensor]) -> None:
        if not self._adapter.takes(tensors):
            self._local.check(tensors)

    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        self._wait_for_device()  # a forward pass that has returned may still run, on any stream
        try:
            if self._adapter.takes(tensors):
                self._require_base()
                self._adapter.load(tensors)
            else:
                self._has_base = False
                self._adapter.load({})
                self._local.load(tensors)
                self._has_base = True
        finally:
            self._wait_for_device()

    def _require_base(self) -> None:
        if not self._has_base:
            raise TransferError("The last update left the base half loaded. Send `export.base`.")

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _between_updates(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._serving():
                return call(*args, **kwargs)

        return guarded
