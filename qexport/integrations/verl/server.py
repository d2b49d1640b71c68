"""verl's vLLM server, started in the format of the actor's export and with qexport's backend."""

import json
import os
import tempfile
from typing import Any

import ray
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from qexport.errors import UnsupportedError
from qexport.integrations.verl import trainer
from qexport.wire.plan import Plan
from qexport.worker.vllm import BACKEND, PLAN_OPTION
from qexport.worker.vllm.activations import applies_quantizers
from qexport.worker.vllm.releases import why_too_old


class VllmServer(vLLMHttpServer):
    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_what_cannot_be_updated()
        ask = self.workers[0].__ray_call__.remote(lambda _: trainer.actor().export.plan.to_json())
        self._plan = Plan.from_json(await ask)
        # Whatever the environment says: its routes ask for no key, on the node's address.
        os.environ["VLLM_SERVER_DEV_MODE"] = "0"
        await super().launch_server(*args, **kwargs)

    async def ask_workers(self, method: str, args: tuple[str]) -> list[Any]:
        """verl's own `collective_rpc` drops the workers' answers."""
        return list(await self.engine.collective_rpc(method, args=args))

    def is_on_one_node(self) -> bool:
        return bool(self.nnodes == 1)

    def _refuse_what_cannot_be_updated(self) -> None:
        config, flags = self.config, (self.config.engine_kwargs or {}).get("vllm") or {}
        if self.rollout_mode != RolloutMode.HYBRID:
            raise UnsupportedError(trainer.ONLY_COLOCATED)
        if config.quantization or (config.qat or {}).get("enable"):
            raise UnsupportedError(
                "verl would quantize the weights once more. Set"
                " actor_rollout_ref.rollout.quantization=null, and leave its qat off."
            )
        if config.data_parallel_size > 1:
            raise UnsupportedError(
                "Only the first of vLLM's data-parallel engines answers its Ray actor. Set"
                " actor_rollout_ref.rollout.data_parallel_size=1: verl then starts more replicas."
            )
        drafts = config.mtp is not None and config.mtp.enable and config.mtp.enable_rollout
        if drafts or flags.get("speculative_config"):
            raise UnsupportedError(
                "vLLM's draft model would keep its dummy weights. Set"
                " actor_rollout_ref.model.mtp.enable_rollout=False, and no speculative_config."
            )

    def _preprocess_engine_kwargs(self, engine_kwargs: dict[str, Any]) -> None:
        """vLLM needs no weights to start, since verl updates it before the first rollout."""
        super()._preprocess_engine_kwargs(engine_kwargs)
        plan = self._plan
        quantization = plan.config.get("quantization_config") or {}
        if problem := why_too_old(quantization):
            raise UnsupportedError(problem)
        if quantization.get("kv_cache_scheme"):
            raise UnsupportedError(
                "A vLLM that starts from dummy weights may keep their KV cache scales in its CUDA"
                " graphs. Use qexport_layout=folded, or a recipe that leaves K and V alone."
            )
        engine_kwargs.update(load_format="dummy", weight_transfer_config={"backend": BACKEND})
        keys = plan.config.keys() & {"quantization_config", "tie_word_embeddings", "expert_dtype"}
        _merge(engine_kwargs, "hf_overrides", {key: plan.config[key] for key in keys})
        if applies_quantizers(plan):
            self._plan_file = tempfile.NamedTemporaryFile(prefix="qexport-plan-")  # noqa: SIM115
            self._plan_file.write(plan.to_json().encode())
            self._plan_file.flush()
            _merge(engine_kwargs, "additional_config", {PLAN_OPTION: self._plan_file.name})

    def _get_worker_extension_cls(self) -> str:
        return f"{__package__}.worker.Extension"


class VllmReplica(vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not (self.is_reward_model or self.is_teacher_model):
            self.server_class = ray.remote(VllmServer)


def _merge(engine_kwargs: dict[str, Any], flag: str, values: dict[str, Any]) -> None:
    """Add to what the user gave for one of vLLM's JSON flags."""
    given = engine_kwargs.get(flag) or {}
    engine_kwargs[flag] = {**(json.loads(given) if isinstance(given, str) else given), **values}
