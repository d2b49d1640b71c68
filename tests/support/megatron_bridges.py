"""Small models that Megatron-Bridge builds, of families that qexport does not know itself."""

import os

import torch
from megatron.bridge import AutoBridge
from megatron.core import parallel_state as state
from megatron.core.enums import ModelType
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.gated_delta_net import common
from megatron.core.transformer.enums import AttnBackend
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from tests.support.megatron_models import randomized, start
from tests.support.models import tiny_config

_WINDOW = {
    "head_dim": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 128}
_LINEAR = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
BRIDGED = {
    "gemma3_text": {
        "head_dim": 32,
        "num_hidden_layers": 6,
        "sliding_window": 8,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 16,
    },
    "exaone4": {
        "head_dim": 32,
        "sliding_window": None,
        "sliding_window_pattern": None,
        "layer_types": ["full_attention"] * 2,
    },
    "olmoe": {**_EXPERTS, "num_experts": 4, "num_key_value_heads": 4},
    "gpt_oss": {**_WINDOW, **_EXPERTS, "num_local_experts": 4},
    "minimax_m2": {**_EXPERTS, "head_dim": 32, "num_local_experts": 4, "rotary_dim": 32},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    "qwen3_next": {
        **_LINEAR,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "qwen3_5_text": _LINEAR,
    "nemotron_h": {
        "head_dim": 32,
        "hybrid_override_pattern": "*-*E",
        "n_routed_experts": 4,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
        "num_hidden_layers": 4,
    },
}
SPARSE = ("olmoe", "gpt_oss", "minimax_m2", "ernie4_5_moe", "qwen3_next", "nemotron_h")


def bridge_of(family, **changes):
    fields = BRIDGED.get(family, {}) | changes
    config = tiny_config(family, **fields, architectures=[CLASSES[family]], dtype=torch.float32)
    return AutoBridge.from_hf_config(config)


def provided(bridge, **changes):
    """This rank's chunk. `changes` has the sizes that `start` takes, and the provider's fields."""
    sizes = {name: changes.pop(name) for name in ("tp", "pp", "ep") if name in changes}
    # Megatron does not divide experts that have biases.
    sizes = start(**sizes, etp=1 if bridge.hf_pretrained.model_type == "gpt_oss" else None)
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    common.HAVE_FLA = True  # in deterministic mode, Megatron has its own gated delta rule
    try:
        built = settings = bridge.to_megatron_provider(load_weights=False)
    except NotImplementedError:
        built = bridge.get_model_config()
        settings = built.transformer
    groups = ProcessGroupCollection.use_mpu_process_groups()
    fields = {name: False for name, it in vars(settings).items() if it is True and "fusion" in name}
    fields |= {
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "parallel_output": False,
        "persist_layer_norm": False,
        "moe_shared_expert_overlap": False,
        "moe_token_dispatcher_type": "allgather",
        "sequence_parallel": sizes["tensor_model_parallel_size"] > 1,
        "bf16": False,
        "params_dtype": torch.float32,
        "pipeline_dtype": torch.float32,
        "autocast_dtype": None,
        "deterministic_mode": "linear_attention"
        in getattr(bridge.hf_pretrained, "layer_types", ()),
        "gdn_kernel_backend": "torch",
        "attention_backend": AttnBackend.auto,
        "_pg_collection": groups,
    }
    for name, value in (fields | sizes | changes).items():
        setattr(built, name, value)
    built.finalize()
    ends = state.is_pipeline_first_stage(), state.is_pipeline_last_stage()
    if built is settings:
        chunk = built.provide(*ends)
    else:
        chunk = built.get_builder_cls()(built).build_model(groups, *ends)
    chunk.model_type = ModelType.encoder_or_decoder
    return randomized([chunk.eval()])
