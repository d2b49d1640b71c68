"""NeMo RL's workers. The policy's swaps its reference in through state dicts."""

import contextlib
import copy

import torch
import torch.distributed as dist

from tests.support.frameworks import ray, trainer

POLICY = "nemo_rl.models.policy.workers.megatron_policy_worker"
GENERATION = "nemo_rl.models.generation.vllm.vllm_worker"


class PolicyWorker:
    def __init__(self, config, build, hf_config, weights_path=None, bridge=None):
        """Megatron-Bridge has a stack of its own, so by default mbridge takes its place."""
        self.cfg, self.tokenizer = config, None
        (self.model,) = build()
        self.megatron_bridge = bridge or _mbridge(hf_config)
        self.reference_state_dict = copy.deepcopy(self.model.state_dict())
        if weights_path:
            trainer.load([self.model], weights_path)

    def report_device_id(self):
        return f"GPU-{dist.get_rank()}"

    def get_logprobs(self):
        return trainer.forward([self.model])

    def get_reference_policy_logprobs(self):
        with self.use_reference_model():
            return self.get_logprobs()

    def train(self):
        trainer.step([self.model])

    @contextlib.contextmanager
    def use_reference_model(self):
        with self._without_gather_hooks():
            own = copy.deepcopy(self.model.state_dict())
            self._assign(self.reference_state_dict)
            yield
            self._assign(own)

    def save_checkpoint(self, weights_path, optimizer_path=None):
        with self._without_gather_hooks():
            trainer.save([self.model], weights_path)

    def _assign(self, state):
        for name, tensor in self.model.state_dict().items():
            if torch.is_tensor(tensor):
                tensor.copy_(state[name])

    @contextlib.contextmanager
    def _without_gather_hooks(self):
        self.model.disable_forward_pre_hook()
        yield
        self.model.enable_forward_pre_hook()


class GenerationWorker:
    def __init__(self, config, make_llm, gpu="GPU-0"):
        self.cfg, self._make_llm, self._gpu = config, make_llm, gpu
        self._create_engine({"model": config["model_name"], "load_format": "dummy"})

    def _create_engine(self, llm_kwargs):
        self.llm = self._make_llm(**llm_kwargs)

    def report_device_id(self):
        assert self.llm is not None
        return [self._gpu]

    def reset_prefix_cache(self):
        self.llm.reset_prefix_cache()


def _mbridge(hf_config):
    from mbridge import AutoBridge

    return AutoBridge.from_config(hf_config)


def refit(policy, generation, colocated):
    """The driver's calls to both sides."""
    generation.prepare_refit_info(policy.prepare_refit_info())
    if colocated:
        policy.stream_weights_via_ipc_zmq(buffer_size_bytes=1 << 30, kv_scales=None)
        assert generation.update_weights_via_ipc_zmq()
    else:
        policy.broadcast_weights_for_collective(kv_scales=None)
        assert generation.update_weights_from_collective(None)


def modules():
    environments = {
        f"{POLICY}.MegatronPolicyWorker": "uv run --extra mcore",
        f"{GENERATION}.VllmGenerationWorker": "uv run --extra vllm",
    }
    return ray.modules() | {
        POLICY: {"MegatronPolicyWorkerImpl": PolicyWorker},
        GENERATION: {"VllmGenerationWorkerImpl": GenerationWorker},
        "nemo_rl.models.policy.utils": {"get_runtime_env_for_policy_worker": lambda name: {}},
        "nemo_rl.distributed.ray_actor_environment_registry": {
            "ACTOR_ENVIRONMENT_REGISTRY": environments
        },
    }
