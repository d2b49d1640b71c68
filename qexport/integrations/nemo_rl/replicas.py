"""How the policy's ranks find and call vLLM's replicas, which only NeMo RL's driver knows."""

from collections import Counter
from typing import Any, NamedTuple

import ray


class VllmReplicaActor(NamedTuple):
    """A generation worker that holds a `vllm.LLM`, with its node's address and its GPUs' UUIDs."""

    handle: Any
    node: str
    gpus: list[str]


class ReplicaList:
    def __init__(self) -> None:
        self._replicas: list[VllmReplicaActor] = []

    def add(self, replica: VllmReplicaActor) -> None:
        self._replicas.append(replica)

    def get(self) -> list[VllmReplicaActor]:
        return self._replicas


def replica_list() -> Any:
    """The job's one `ReplicaList`, as a Ray actor. It lives while its first caller holds it."""
    named = ray.remote(ReplicaList).options(name="qexport-replicas", get_if_exists=True, num_cpus=0)
    return named.remote()


def feeders(replicas: list[VllmReplicaActor], nodes: list[str], gpus: list[str]) -> list[int]:
    """For each replica, the rank that sends to it. Each rank is on one of `nodes` and `gpus`.

    A rank on one of its GPUs comes first, since a replica of one worker sees no other GPU.
    Otherwise a node's ranks take turns at its replicas, and all ranks at those on other nodes.
    """
    turns: Counter[str | None] = Counter()
    found = []
    for replica in replicas:
        if shared := [gpu for gpu in replica.gpus if gpu in gpus]:
            found.append(gpus.index(shared[0]))
            continue
        near = [rank for rank, node in enumerate(nodes) if node == replica.node]
        ranks, key = (near, replica.node) if near else (list(range(len(nodes))), None)
        found.append(ranks[turns[key] % len(ranks)])
        turns[key] += 1
    return found


class RemoteLlm:
    """A generation worker, as the `vllm.LLM` that `connect` takes. NeMo RL wakes it itself."""

    is_remote = True

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def collective_rpc(self, method: str, args: tuple[str]) -> list[Any]:
        return list(ray.get(self._handle.ask_workers.remote(method, args)))

    def wake_up(self, tags: list[str]) -> bool:
        return True

    def reset_prefix_cache(self, *flags: bool) -> None:
        ray.get(self._handle.reset_prefix_cache.remote())

    def reset_encoder_cache(self) -> None:
        ray.get(self._handle.reset_encoder_cache.remote())
