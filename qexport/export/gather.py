"""The slow way, for a weight that only the trainer's quantizer can compute, and only whole."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from qexport.export.route import Step
from qexport.planning.shard_map import ShardMap
from qexport.sources.source import Gather
from qexport.transport.process_group import PeerBytes
from qexport.transport.ranks import Ranks


@contextlib.contextmanager
def gathered(
    ranks: Ranks, label: str, step: Step, shard_map: ShardMap, gathers: dict[str, Gather]
) -> Iterator[None]:
    """Give the step's encoders the tensors that it needs, in one exchange, until the block ends."""
    rank, device = ranks.rank, ranks.device
    sends: list[PeerBytes] = []
    receives: list[PeerBytes] = []
    copies: list[tuple[Tensor, Tensor]] = []
    mine = [gathers[key] for key in step.needs if key in gathers]
    try:
        for key in step.needs:
            if (gather := gathers.get(key)) is None:
                continue
            if rank in step.encoders:
                gather.value = torch.empty(gather.shape, dtype=gather.dtype, device=device)
            for (start, shape), (holders, _) in shard_map.gathers[key].items():
                lacking = [other for other in step.encoders if other not in holders]
                givers = {to: holders[i % len(holders)] for i, to in enumerate(lacking)}
                box = tuple(slice(a, a + size) for a, size in zip(start, shape, strict=True))
                if rank in holders:
                    local = gather.local().to(device, gather.dtype).contiguous()
                    sends += [PeerBytes(to, _raw(local)) for to, by in givers.items() if by == rank]
                    if gather.value is not None:
                        gather.value[box] = local
                elif gather.value is not None:
                    place = gather.value[box]
                    dense = place if place.is_contiguous() else place.new_empty(shape)
                    receives.append(PeerBytes(givers[rank], _raw(dense)))
                    if dense is not place:
                        copies.append((place, dense))
        ranks.exchange(f"{label} ({step.needs[0]})", sends, receives)
        for place, dense in copies:
            place.copy_(dense)
        yield
    finally:
        for gather in mine:
            gather.value = None


def _raw(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
