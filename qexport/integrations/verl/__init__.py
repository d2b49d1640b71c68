"""Quantization-aware RL in an unmodified verl job. Importing this package plugs it in.

    actor_rollout_ref.model.external_lib=qexport.integrations.verl
    +actor_rollout_ref.model.override_config.qexport_recipe=int4_w4a16

verl then imports it in every process that reads the model's config, before it makes its trainers
and servers.
"""

import importlib
import os

from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine import EngineRegistry, MegatronEngineWithLMHead
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from qexport.integrations.verl.fsdp import FsdpEngine

QuantizedEngine = FsdpEngine  # its name in earlier releases

_DEVICE = os.getenv("VERL_ENGINE_DEVICE") or get_device_name()
# verl's own engines have no vendor, and one that has is looked up first.
_VENDOR = os.getenv("VERL_ENGINE_VENDOR") or get_vendor()

EngineRegistry.register("language_model", ["fsdp", "fsdp2"], _DEVICE, _VENDOR)(FsdpEngine)
if MegatronEngineWithLMHead is not None:  # verl has found Megatron
    from qexport.integrations.verl.megatron import MegatronEngine

    # On other devices, verl has other Megatron engines.
    EngineRegistry.register("language_model", "megatron", "cuda", _VENDOR)(MegatronEngine)
# By name, so that vLLM is imported only where verl would import it.
_ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.adapter.Adapter"
RolloutReplicaRegistry.register(
    "vllm", lambda: importlib.import_module(f"{__name__}.server").VllmReplica
)
