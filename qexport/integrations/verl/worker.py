"""verl's extension of a vLLM worker, less its patches for FP8 and NVFP4 checkpoints."""

from typing import Any, Self

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension


class Extension(vLLMColocateWorkerExtension):
    def __new__(cls, **kwargs: Any) -> Self:
        """Given the config, verl would replace vLLM's loaders by ones for its own transport."""
        return super().__new__(cls)
