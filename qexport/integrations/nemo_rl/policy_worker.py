"""NeMo RL's Megatron policy worker, with quantizers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from nemo_rl.models.policy.utils import get_runtime_env_for_policy_worker
from nemo_rl.models.policy.workers.megatron_policy_worker import MegatronPolicyWorkerImpl

from qexport.errors import TransferError
from qexport.integrations.nemo_rl.options import START_FROM, read_options, start_from_an_export
from qexport.integrations.nemo_rl.replicas import RemoteLlm, feeders, replica_list
from qexport.integrations.policy.head import require_unquantized_head
from qexport.integrations.policy.quantized import QuantizedPolicy


class QuantizedPolicyWorkerImpl(MegatronPolicyWorkerImpl):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        self._options = read_options(config)
        self._is_connected = False
        super().__init__(config, *args, **kwargs)
        self._policy = QuantizedPolicy(
            [self.model], self._options, self.tokenizer, bridge=self.megatron_bridge
        )
        plan = self._policy.export.plan
        is_fused = config["megatron_cfg"].get("use_fused_linear_logprobs")
        if is_fused and not self._options.rollout_only:
            require_unquantized_head(plan, "policy.megatron_cfg.use_fused_linear_logprobs")
        if plan.activations and not config["generation"].get(START_FROM):
            raise start_from_an_export(self._options)

    def prepare_refit_info(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """No tensor goes by NeMo RL's own transports."""
        return {}

    def stream_weights_via_ipc_zmq(self, *args: Any, **kwargs: Any) -> None:
        self._refit()

    def broadcast_weights_for_collective(self, *args: Any, **kwargs: Any) -> None:
        self._refit()

    @contextlib.contextmanager
    def use_reference_model(self) -> Iterator[None]:
        with self._policy.unquantized(), super().use_reference_model():
            yield

    def save_checkpoint(self, weights_path: str, *args: Any, **kwargs: Any) -> None:
        with self._policy.unquantized():
            super().save_checkpoint(weights_path, *args, **kwargs)
        if self._options.save_export:
            self._policy.save(Path(weights_path).with_name("quantized"))

    def _refit(self) -> None:
        if not self._is_connected:
            self._connect()
            self._is_connected = True
        self._policy.send(delta=self._options.delta)

    def _connect(self) -> None:
        replicas = ray.get(replica_list().get.remote())
        if not replicas:
            raise TransferError(
                "No vLLM has started with qexport's generation worker. Use a NeMo RL that reads"
                " policy.generation.worker_extension_cls_fqn."
            )
        node, gpu = ray.util.get_node_ip_address(), self.report_device_id()
        places = [(node, gpu)] * dist.get_world_size()
        dist.all_gather_object(places, (node, gpu))
        nodes, gpus = map(list, zip(*places, strict=True))
        fed = zip(replicas, feeders(replicas, nodes, gpus), strict=True)
        own = [replica for replica, rank in fed if rank == dist.get_rank()]
        self._policy.connect(
            "vllm",
            [RemoteLlm(replica.handle) for replica in own],
            shares_gpu=any(gpu in replica.gpus for replica in own),
            on_one_node=all(len(replica.gpus) <= nodes.count(node) for replica in own),
            address=node,
        )


@ray.remote(runtime_env=get_runtime_env_for_policy_worker("megatron_policy_worker"))
class QuantizedPolicyWorker(QuantizedPolicyWorkerImpl):
    """Ray's actor classes cannot be subclassed, so the code is in the base."""
