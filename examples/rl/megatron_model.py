"""A Llama or dense Qwen checkpoint as a Megatron-Core model. A real job brings its own."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

import qexport
from rl import policy

FAMILIES = ("llama", "qwen2", "qwen3")


def load(options) -> GPTModel:
    """This rank's part of the model, in the dtype that the engine computes in."""
    if options.device.type == "cpu":
        # Megatron assumes CUDA. The tests' shim swaps its device plumbing, and nothing else.
        sys.path.append(str(Path(__file__).parents[2]))
        from tests.support import megatron_cpu

        megatron_cpu.enable()
    source = policy.pretrained(options.model, options.dtype)
    hf = source.config
    _check(hf, options.tp, options.pp, options.prompts * options.samples)
    parallel_state.initialize_model_parallel(options.tp, options.pp)
    if options.device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(options.seed)
    config = TransformerConfig(
        tensor_model_parallel_size=options.tp,
        pipeline_model_parallel_size=options.pp,
        bf16=options.dtype == torch.bfloat16,
        params_dtype=options.dtype,
        pipeline_dtype=options.dtype,
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=getattr(hf, "head_dim", None),
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        qk_layernorm=hf.model_type == "qwen3",
        add_qkv_bias=hf.model_type == "qwen2",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
        vocab_size=hf.vocab_size,
        max_sequence_length=hf.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        parallel_output=False,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
    )
    model.model_type = ModelType.encoder_or_decoder
    _copy_weights(source, model)
    return model.to(options.device, options.dtype)


def _check(hf, tp: int, pp: int, rows: int) -> None:
    if hf.model_type not in FAMILIES or hf.rope_parameters["rope_type"] != "default":
        raise qexport.InputError(f"This example builds {', '.join(FAMILIES)}, with plain RoPE.")
    replicas, spare = divmod(dist.get_world_size(), tp * pp)
    if spare:
        raise qexport.InputError(f"--tp times --pp must divide the {dist.get_world_size()} ranks.")
    if rows % replicas:
        raise qexport.InputError(
            f"--prompts times --samples must divide among {replicas} replicas."
        )
    if hf.num_key_value_heads % tp or hf.vocab_size % tp or hf.num_hidden_layers % pp:
        raise qexport.InputError(
            f"--tp must divide the {hf.num_key_value_heads} key-value heads and the"
            f" {hf.vocab_size} tokens, and --pp the {hf.num_hidden_layers} layers."
        )


@torch.no_grad()
def _copy_weights(source, model: GPTModel) -> None:
    tp, groups = model.pg_collection.tp, source.config.num_key_value_heads

    def mine(tensor, axis=0):
        return tensor.chunk(tp.size(), axis)[tp.rank()]

    def interleaved(tensors):
        return torch.cat([each.unflatten(0, (groups, -1)) for each in tensors], 1).flatten(0, 1)

    if model.pre_process:
        model.embedding.word_embeddings.weight.copy_(mine(source.model.embed_tokens.weight))
    if model.post_process:
        model.decoder.final_layernorm.weight.copy_(source.model.norm.weight)
        if model.output_layer.weight is not None:
            model.output_layer.weight.copy_(mine(source.lm_head.weight))
    for layer in model.decoder.layers:
        original = source.model.layers[layer.layer_number - 1]
        ours, theirs, mlp = layer.self_attention, original.self_attn, original.mlp
        qkv = (theirs.q_proj, theirs.k_proj, theirs.v_proj)
        layer.input_layernorm.weight.copy_(original.input_layernorm.weight)
        ours.linear_qkv.weight.copy_(mine(interleaved(each.weight for each in qkv)))
        if model.config.add_qkv_bias:
            ours.linear_qkv.bias.copy_(mine(interleaved(each.bias for each in qkv)))
        if model.config.qk_layernorm:
            ours.q_layernorm.weight.copy_(theirs.q_norm.weight)
            ours.k_layernorm.weight.copy_(theirs.k_norm.weight)
        ours.linear_proj.weight.copy_(mine(theirs.o_proj.weight, 1))
        layer.pre_mlp_layernorm.weight.copy_(original.post_attention_layernorm.weight)
        halves = (mine(mlp.gate_proj.weight), mine(mlp.up_proj.weight))
        layer.mlp.linear_fc1.weight.copy_(torch.cat(halves))
        layer.mlp.linear_fc2.weight.copy_(mine(mlp.down_proj.weight, 1))
