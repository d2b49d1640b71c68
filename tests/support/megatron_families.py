"""A small model of each family that qexport exports from Megatron without a bridge."""

from importlib.util import find_spec

import pytest

from tests.support.megatron_models import build, randomized
from tests.support.megatron_served import by_modelopt
from tests.support.models import tiny_config

HAS_TE = find_spec("transformer_engine") is not None
needs_te = pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine: make test-bridge")
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mixtral": {"intermediate_size": 128},
    "qwen2_moe": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5},
    "deepseek_v3": {},
    "mimo": {},
}
SPARSE = ("mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3")
SHARDINGS = [{}, {"tp": 2}, {"pp": 2}, {"ep": 2}]


def config_of(family):
    """A config to build the model from, and the one that its checkpoint has."""
    config = tiny_config("qwen2" if family == "mimo" else family, **CONFIGS[family])
    return config, config.to_dict() | {"model_type": family}


def plain_model(family, **options):
    """With Transformer Engine's modules, where that is installed."""
    return randomized(build(config_of(family)[0], **{"te": HAS_TE, **options}))


def model_of(family, **options):
    return by_modelopt(plain_model(family, **options))
