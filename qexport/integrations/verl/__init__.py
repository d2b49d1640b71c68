"""Quantization-aware RL in an unmodified verl job. Importing this package plugs it in.

    actor_rollout_ref.model.external_lib=qexport.integrations.verl
    +actor_rollout_ref.model.override_config.qexport_recipe=int4_w4a16

verl then imports it in every process that reads the model's config, before it makes its trainers
and servers.
"""

import importlib
import os

from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine import EngineRegistry
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from qexport.integrations.verl.trainer import QuantizedEngine

# verl's own engine has no vendor, and one that has is looked up first.
EngineRegistry.register(
    model_type="language_model",
    backend=["fsdp", "fsdp2"],
    device=os.getenv("VERL_ENGINE_DEVICE") or get_device_name(),
    vendor=os.getenv("VERL_ENGINE_VENDOR") or get_vendor(),
)(QuantizedEngine)
# By name, so that vLLM is imported only where verl would import it.
_ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.adapter.Adapter"
RolloutReplicaRegistry.register(
    "vllm", lambda: importlib.import_module(f"{__name__}.server").VllmReplica
)
