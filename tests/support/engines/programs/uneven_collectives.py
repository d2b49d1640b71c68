"""The two collectives that a mixture needs under data parallelism, which vLLM lacks on a CPU."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def all_gatherv(self, tensors, dim=0, sizes=None):
    gathered = [None] * self.world_size
    dist.all_gather_object(gathered, tensors, self.cpu_group)
    if isinstance(tensors, torch.Tensor):
        return torch.cat(gathered, dim)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def reduce_scatterv(self, tensor, dim=-1, sizes=None):
    total = tensor.clone()
    dist.all_reduce(total, group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


def install():
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
