"""Small collectives on Megatron's own process groups."""

import torch
import torch.distributed as dist
from torch import Tensor


def device_of(group: dist.ProcessGroup) -> torch.device:
    backend = dist.get_backend(group)  # slime wraps its groups, and unwraps them for this function
    on_gpu = "nccl" in backend or (backend == "undefined" and torch.cuda.is_available())
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def all_gather(tensor: Tensor, group: dist.ProcessGroup) -> list[Tensor]:
    """Each rank's tensor, on the group's device."""
    mine = tensor.to(device_of(group)).contiguous()
    shards = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(shards, mine, group)
    return shards
