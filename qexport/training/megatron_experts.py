"""Calibrates experts that a recipe sets up differently on different expert-parallel ranks.

ModelOpt pairs each of a rank's experts with the one in the same place on the other ranks. If one
of a pair has a quantizer that the other lacks, it fails or waits for ever.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from modelopt.torch.utils.distributed import DistributedProcessGroup
from torch import Tensor, nn

from qexport.compat.torch import own_modules
from qexport.sources import quantizer_settings, quantizers
from qexport.sources.megatron.chunks import (
    ChunkModule,
    bare_chunks,
    chunk_modules,
    is_megatron,
    language_model,
)
from qexport.sources.megatron.groups import all_gather, device_of
from qexport.training.amax import tensor_amax


@contextlib.contextmanager
def unpaired(model: nn.Module) -> Iterator[None]:
    """Around ModelOpt's calibration, on every rank."""
    chunks = bare_chunks(model) if is_megatron(model) else []
    group = getattr(language_model(chunks[0]).pg_collection, "ep", None) if chunks else None
    divided = group is not None and group.size() > 1
    experts = [it for chunk in chunks if divided for it in chunk_modules(chunk) if it.experts]
    if not experts or _are_alike(experts, group):
        yield
        return
    states = filter(None, (getattr(it.module, "parallel_state", None) for it in experts))
    with contextlib.ExitStack() as stack:
        for state in dict.fromkeys(states):
            alone = DistributedProcessGroup(-1)
            stack.enter_context(mock.patch.object(state, "expert_model_parallel_group", alone))
        yield
    _share_input_amax(experts, group)


def _are_alike(experts: list[ChunkModule], group: Any) -> bool:
    found = (each for it in experts if it.projection for each in it.module.modules())
    settings = [quantizers.is_enabled_stage(it) and quantizer_settings.settings(it) for it in found]
    digest = zlib.crc32(repr(settings).encode())
    digests = torch.cat(all_gather(torch.tensor([digest]), group))
    return bool((digests == digest).all())


@torch.no_grad()
def _share_input_amax(experts: list[ChunkModule], group: Any) -> None:
    """A layer's experts have the largest of theirs, as they would on one rank."""
    held: dict[object, list[Tensor]] = defaultdict(list)
    for item in (it for it in experts if it.projection):
        quantizer = own_modules(item.module).get("input_quantizer")
        stored = None if quantizer is None else tensor_amax(quantizer)
        held[item.layer, item.projection] += [] if stored is None else [stored]
    largest = torch.zeros(len(held), device=device_of(group))
    for index, stored_ones in enumerate(held.values()):
        for stored in stored_ones:
            largest[index] = torch.maximum(largest[index], stored.max().to(largest))
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    for value, stored_ones in zip(largest, held.values(), strict=True):
        for stored in stored_ones:
            stored.copy_(value)
