"""The rollout's adapter in each trainer rank. A replica's first rank sends to its server."""

import functools
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout import ServerAdapter

from qexport.engines.connect import connect
from qexport.engines.connection import Connection
from qexport.errors import UnsupportedError
from qexport.integrations.verl import trainer
from qexport.transport.shared_memory import shared_memory_free
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE


class Adapter(ServerAdapter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.config.disaggregation.enabled:
            raise UnsupportedError(trainer.ONLY_COLOCATED)

    async def update_weights(self, weights: Any, global_steps: int | None = None, **_: Any) -> None:
        leads = self._ensure_server_handle()
        trainer.actor().send(self._connection if leads else None)
        if leads and global_steps is not None:
            await self.server_handle.set_global_steps.remote(global_steps)

    @functools.cached_property
    def _connection(self) -> Connection:
        options = trainer.actor().options
        return connect(
            "vllm",
            VerlServer(self.server_handle),
            transport=options.transport,
            address=ray.util.get_node_ip_address().strip("[]"),
            # NCCL refuses two ranks on one GPU, as this rank and the first worker are.
            device=None if self._shares_memory(options.transport) else "cpu",
            timeout=options.timeout,
        )

    def _shares_memory(self, transport: str) -> bool:
        """Whether the transport is sure not to be a broadcast."""
        if transport == "auto" and shared_memory_free() >= 3 * DEFAULT_BUCKET_SIZE:
            return bool(ray.get(self.server_handle.is_on_one_node.remote()))
        return transport in ("cuda-ipc", "shared-memory")


class VerlServer:
    """A server's Ray actor, as the `vllm.LLM` that `connect` takes. No HTTP route is involved.

    verl stops the requests and wakes the weights itself.
    """

    is_remote = True

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def collective_rpc(self, method: str, args: tuple[str]) -> list[Any]:
        return list(ray.get(self._handle.ask_workers.remote(method, args)))

    def wake_up(self, tags: list[str]) -> bool:
        return True

    def reset_prefix_cache(self, *flags: bool) -> None:
        ray.get(self._handle.clear_kv_cache.remote())

    def reset_encoder_cache(self) -> None:
        """verl's `clear_kv_cache` has done so."""
