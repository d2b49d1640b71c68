"""NeMo RL's vLLM worker, started from an export and with qexport's backend."""

from typing import Any

import ray
from nemo_rl.models.generation.vllm.vllm_worker import VllmGenerationWorkerImpl

from qexport.integrations.nemo_rl.options import START_FROM, refuse_settings
from qexport.integrations.nemo_rl.replicas import VllmReplicaActor, replica_list
from qexport.worker.vllm import BACKEND


class ExportVllmWorkerImpl(VllmGenerationWorkerImpl):
    """The policy drives each refit through `ask_workers`, so this side's own calls end at once."""

    def _create_engine(self, llm_kwargs: dict[str, Any]) -> None:
        refuse_settings({"generation": self.cfg})
        llm_kwargs["weight_transfer_config"] = {"backend": BACKEND}
        if folder := self.cfg.get(START_FROM):
            llm_kwargs.setdefault("tokenizer", llm_kwargs["model"])
            # Not dummy weights, some of whose values CUDA graphs would keep.
            llm_kwargs.update(model=folder, load_format="auto")
        super()._create_engine(llm_kwargs)
        replica = VllmReplicaActor(
            ray.get_runtime_context().current_actor,
            ray.util.get_node_ip_address(),
            self.report_device_id(),
        )
        self._replica_list = replica_list()
        ray.get(self._replica_list.add.remote(replica))

    def ask_workers(self, method: str, args: tuple[str]) -> list[Any]:
        return list(self.llm.collective_rpc(method, args=args))

    def reset_encoder_cache(self) -> None:
        self.llm.llm_engine.reset_encoder_cache()

    def prepare_refit_info(self, *args: Any, **kwargs: Any) -> None:
        """Each update brings its own plan."""

    def update_weights_via_ipc_zmq(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def update_weights_from_collective(self, *args: Any, **kwargs: Any) -> bool:
        return True


@ray.remote
class ExportVllmWorker(ExportVllmWorkerImpl):
    """Ray's actor classes cannot be subclassed, so the code is in the base."""
