"""A Megatron policy with quantizers, and its connection to the engines that this rank feeds."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

import qexport
from qexport.engines.connect import connect
from qexport.engines.connection import Connection
from qexport.export.export import Export
from qexport.integrations.policy.conversion import Conversion
from qexport.integrations.policy.options import PolicyOptions
from qexport.transport.shared_memory import shared_memory_free
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE
from qexport.wire.sender import Report

log = logging.getLogger(__name__)


class QuantizedPolicy:
    """Quantizes chunks that hold their weights, or only their export. Every rank makes every call.

    Args:
        hf_config: As `export_for_rollout` takes it.
        bridge: Likewise. The recipe's rules take their names from it too.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        options: PolicyOptions,
        tokenizer: Any,
        *,
        hf_config: Any = None,
        bridge: Any = None,
    ) -> None:
        self._chunks, self._options = chunks, options
        self._hf_config, self._bridge = hf_config, bridge
        self._connection: Connection | None = None
        self._conversion: Conversion | None = None
        data = {"calibration": options.calibration, "tokenizer": tokenizer}
        self._arguments = options.export_arguments(**data)
        if (recipe := options.training_recipe) is not None:
            self._conversion = Conversion(
                chunks, lambda: qexport.quantize(chunks, recipe, bridge=bridge, **data)
            )

    @functools.cached_property
    def export(self) -> Export:
        return qexport.export_for_rollout(
            self._chunks, hf_config=self._hf_config, bridge=self._bridge, **self._arguments
        )

    def drop_export(self) -> None:
        """Lets its communicator go with the job's process groups. The next use plans again."""
        vars(self).pop("export", None)

    def unquantized(self) -> contextlib.AbstractContextManager[None]:
        """For a reference policy's forward pass, and for saving a checkpoint."""
        return contextlib.nullcontext() if self._conversion is None else self._conversion.undone()

    def recalibrate(self) -> None:
        if self._conversion is not None and not self._conversion.is_undone:
            qexport.recalibrate(self._chunks)

    def connect(
        self, engine: str, replicas: list[Any], *, shares_gpu: bool, on_one_node: bool, **more: Any
    ) -> None:
        """Feed these replicas from now on, which may be none.

        Args:
            shares_gpu: Whether one of them has a worker on this rank's GPU.
            on_one_node: Whether all of that one's workers are on this rank's node.
        """
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        if not replicas:
            return
        transport = self._options.transport
        has_room = shared_memory_free() >= 3 * DEFAULT_BUCKET_SIZE
        maps_memory = has_room and on_one_node if transport == "auto" else transport != "broadcast"
        self._connection = connect(
            engine,
            replicas,
            transport=transport,
            # NCCL refuses two ranks on one GPU, so such a broadcast goes over gloo.
            device="cpu" if shares_gpu and not maps_memory else None,
            timeout=self._options.timeout,
            **more,
        )

    def send(self, **more: Any) -> Report:
        options = self._options
        self.recalibrate()
        report = self.export.send(
            self._connection, bucket_size=options.bucket_size, timeout=options.timeout, **more
        )
        if dist.get_rank() == 0:
            log.log(logging.WARNING if report.notes else logging.INFO, "qexport: %s", report)
        return report

    def save(self, directory: Path) -> None:
        self.recalibrate()
        self.export.save(directory)
