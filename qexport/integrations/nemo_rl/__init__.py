"""Quantization-aware RL in an unmodified NeMo RL job.

python -m qexport.integrations.nemo_rl examples/run_grpo.py ... +policy.qexport.recipe=int4_w4a16
"""

import os
from pathlib import Path

POLICY_WORKER = f"{__name__}.policy_worker.QuantizedPolicyWorker"
GENERATION_WORKER = f"{__name__}.generation_worker.ExportVllmWorker"
OVERRIDES = (
    f"++policy.worker_extension_cls_fqn={POLICY_WORKER}",
    f"++policy.generation.worker_extension_cls_fqn={GENERATION_WORKER}",
)
_REPLACES = {
    POLICY_WORKER: "nemo_rl.models.policy.workers.megatron_policy_worker.MegatronPolicyWorker",
    GENERATION_WORKER: "nemo_rl.models.generation.vllm.vllm_worker.VllmGenerationWorker",
}


def register_workers() -> None:
    """Run each of qexport's workers in the environment of the one that it replaces."""
    from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY

    built = os.environ.get("NEMO_RL_VENV_DIR")
    for worker, replaced in _REPLACES.items():
        # Given the same `uv run` line, NeMo RL would build a new environment, without qexport.
        python = Path(built or "", replaced, "bin/python")
        exists = built and python.exists()
        ACTOR_ENVIRONMENT_REGISTRY[worker] = (
            str(python) if exists else ACTOR_ENVIRONMENT_REGISTRY[replaced]
        )
