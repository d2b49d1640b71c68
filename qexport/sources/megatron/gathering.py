"""With `overlap_param_gather`, a step's new weights arrive only during the next forward pass."""

import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from qexport.compat.megatron import data_parallel_wrapper
from qexport.errors import InputError
from qexport.sources import wrappers


def wrappers_of(chunks: Iterable[nn.Module]) -> list[Any]:
    """Each chunk's DDP, if that overlaps its gathers. The caller may have taken it off."""
    outer = map(wrappers.unwrap, chunks)
    found: Iterable[Any] = (
        it if hasattr(it, "bucket_groups") else data_parallel_wrapper(it) for it in outer
    )
    return [it for it in found if it is not None and it.ddp_config.overlap_param_gather]


@torch.no_grad()
def finish(chunks: Iterable[nn.Module], ranks: Collection[int] | None = None) -> None:
    """Gather what is outstanding. Every data-parallel rank calls this, and is among `ranks`."""
    for ddp in wrappers_of(chunks):
        for group in (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups):
            dispatched = group.param_gather_dispatched
            if dispatched and group.param_gather_handle is None:
                continue
            replicas = group.intra_distributed_optimizer_instance_group
            if not dispatched and (replicas.size() == 1 or not _can_gather(group, replicas, ranks)):
                continue
            group.start_param_sync(force_sync=True)
            # The optimizer may still step before the next pass, which must then gather again.
            group.param_gather_dispatched = dispatched


def _can_gather(group: Any, replicas: Any, ranks: Collection[int] | None) -> bool:
    if ranks is not None and not set(dist.get_process_group_ranks(replicas)) <= set(ranks):
        raise InputError(
            "Megatron has not gathered the weights since its last step (overlap_param_gather), and"
            " `group` lacks the data-parallel ranks that hold the new ones. Call"
            " start_param_sync(force_sync=True) on each chunk on all ranks, or leave `group` out."
        )
    buffers = [bucket.param_data for bucket in group.buckets if bucket.param_data is not None]
    if all(it.untyped_storage().nbytes() for it in buffers):
        return True
    warnings.warn(
        "Megatron's buffers were freed before it gathered the weights (overlap_param_gather). If"
        " the optimizer has stepped, some are old. Call start_param_sync(force_sync=True) on each"
        " chunk before offloading.",
        stacklevel=1,
    )
    return False
