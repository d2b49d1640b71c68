"""Gets the export to SGLang's servers: in the place of slime's weight updater, or through it."""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch.distributed as dist
from torch import Tensor

from qexport.engines.plain import checkpoint_part
from qexport.integrations.policy.quantized import QuantizedPolicy

Readable = Callable[[], contextlib.AbstractContextManager[None]]


class ExportUpdater:
    """Has the members that slime's actor uses.

    Args:
        readable: Gives a context in which the actor's weights are in its model.
    """

    def __init__(
        self,
        args: Namespace,
        policy: QuantizedPolicy,
        readable: Readable,
        weight_version: int,
    ) -> None:
        self.weight_version = weight_version
        self._args, self._policy, self._readable = args, policy, readable
        self._metrics: dict[str, float] = {}

    def connect_rollout_engines(
        self,
        rollout_engines: Sequence[Any],
        rollout_engine_lock: Any,
        engine_gpu_counts: Sequence[int],
        engine_gpu_offsets: Sequence[int],
        **_: Any,
    ) -> None:
        """A colocated server is fed by the rank on its first GPU, and any other by rank 0."""
        args, rank = self._args, dist.get_rank()
        shared_gpus = dist.get_world_size() if args.colocate else 0
        engines, own_gpus = [], 0
        for engine, count, first in zip(
            rollout_engines, engine_gpu_counts, engine_gpu_offsets, strict=True
        ):
            colocated = first < shared_gpus
            if rank == (first if colocated else 0):
                engines.append(engine)
                own_gpus = count if colocated else own_gpus
        keys = (vars(args).get(f"sglang_{name}") for name in ("admin_api_key", "api_key"))
        self._policy.connect(
            "sglang",
            ray.get([engine.get_url.remote() for engine in engines]),
            shares_gpu=own_gpus > 0,
            on_one_node=own_gpus <= args.num_gpus_per_node,
            in_flight="abort",  # as slime's own updaters do
            api_key=next(filter(None, keys), None),
        )

    def update_weights(self) -> None:
        with self._readable():
            report = self._policy.send(version=self.weight_version + 1)
        self.weight_version = report.version
        self._metrics = {f"qexport/{name}": value for name, value in report.as_dict().items()}

    def pop_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics


def feed(updater: Any, policy: QuantizedPolicy, readable: Readable, bucket_size: int) -> None:
    """Have slime's own updater for colocated servers send the folded weights."""

    def chunks(*_: Any, **__: Any) -> Iterator[list[tuple[str, Tensor]]]:
        with readable():
            policy.recalibrate()
            export = policy.export
            for bucket in export.buckets(bucket_size):
                weights = checkpoint_part(bucket, export.plan).tensors()
                if chunk := [(name, tensor.clone()) for name, tensor in weights]:
                    yield chunk

    members = vars(updater)
    members["_hf_weight_iterator"].get_hf_weight_chunks = chunks
    members["_full_param_info_buckets"] = None  # or experts take a route of their own
