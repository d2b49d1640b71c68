"""The checkpoint's names for Megatron's modules, local or from Transformer Engine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qexport.compat.megatron import MTP_LAYER
from qexport.sources.megatron.geometry import Fusion


class CheckpointModules(NamedTuple):
    """The checkpoint's modules that one of Megatron's holds.

    Attributes:
        norm: The norm that Transformer Engine fuses into it, as `layer_norm_weight`.
    """

    modules: tuple[str, ...]
    fusion: Fusion = "none"
    norm: str | None = None

    def under(self, prefix: str) -> "CheckpointModules":
        modules = tuple(f"{prefix}.{module}" for module in self.modules)
        return CheckpointModules(modules, self.fusion, self.norm and f"{prefix}.{self.norm}")


Table = Mapping[str, CheckpointModules]


def _one(module: str, norm: str | None = None) -> CheckpointModules:
    return CheckpointModules((module,), norm=norm)


def mlp(
    own: str, prefix: str, projections: str = "gate_proj up_proj down_proj", norm: str | None = None
) -> dict[str, CheckpointModules]:
    """The rows for Megatron's MLP `own`. In `prefix`, `{}` is an expert's number."""
    gate, up, down = (f"{prefix}.{name}" for name in projections.split())
    return {
        f"{own}.linear_fc1": CheckpointModules((gate, up), "gated", norm),
        f"{own}.linear_fc2": _one(down),
    }


def renamed(**modules: str) -> dict[str, CheckpointModules]:
    return {own: _one(name) for own, name in modules.items()}


EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

MODEL = {
    "embedding.word_embeddings": CheckpointModules((EMBEDDING,), "vocabulary"),
    "decoder.final_layernorm": _one("model.norm"),
    "decoder.final_norm": _one("model.norm"),
    "output_layer": CheckpointModules((HEAD,), "vocabulary"),
}
LAYER = {
    "input_layernorm": _one("input_layernorm"),
    "self_attention.linear_qkv": CheckpointModules(
        tuple(f"self_attn.{x}_proj" for x in "qkv"), "qkv", "input_layernorm"
    ),
    "self_attention.q_layernorm": _one("self_attn.q_norm"),
    "self_attention.k_layernorm": _one("self_attn.k_norm"),
    "self_attention.linear_proj": _one("self_attn.o_proj"),
    "pre_mlp_layernorm": _one("post_attention_layernorm"),
    **mlp("mlp", "mlp", norm="post_attention_layernorm"),
    "mlp.router": _one("mlp.gate"),
    **mlp("mlp.experts", "mlp.experts.{}"),
    **mlp("mlp.shared_experts", "mlp.shared_experts"),
}
LATENT_LAYER = LAYER | {
    "self_attention.linear_q_proj": _one("self_attn.q_proj"),
    "self_attention.linear_q_down_proj": _one("self_attn.q_a_proj"),
    "self_attention.q_layernorm": _one("self_attn.q_a_layernorm"),
    "self_attention.linear_q_up_proj": _one("self_attn.q_b_proj", "self_attn.q_a_layernorm"),
    "self_attention.linear_kv_down_proj": _one("self_attn.kv_a_proj_with_mqa"),
    "self_attention.kv_layernorm": _one("self_attn.kv_a_layernorm"),
    "self_attention.linear_kv_up_proj": _one("self_attn.kv_b_proj", "self_attn.kv_a_layernorm"),
}


@dataclass(frozen=True)
class PredictionLayers:
    """How a checkpoint holds its MTP layers.

    Attributes:
        prefix: With `{index}` counting them from 0, or `{layer}` counting on from the last layer.
        own: The modules that a decoder layer lacks.
        copies: The modules of `MODEL` that each repeats, by its names for them.
        hidden_first: The projection takes the hidden state and then the embedding. Megatron's
            takes them the other way round.
    """

    prefix: str
    own: Table
    copies: Mapping[str, str] = field(default_factory=dict)
    hidden_first: bool = False

    def prefix_of(self, index: int, layers: int) -> str:
        return self.prefix.format(index=index, layer=layers + index)


_TENSORS = {
    "weight": "weight",
    "bias": "bias",
    "gate_weight": "weight",
    "expert_bias": "e_score_correction_bias",
}
_NORM_TENSORS = {"layer_norm_weight": "weight", "layer_norm_bias": "bias"}
_IN_LAYER = re.compile(rf"(decoder|mtp)\.layers\.(\d+)\.(?:{MTP_LAYER})?(.*)")
_EXPERT_NUMBER = re.compile(r"(?<=experts)\.local_experts\.\d+|(?<=weight)\d+$|(?<=bias)\d+$")


def tensor_names(
    name: str, expert: int | None, table: Table, mtp: PredictionLayers | None, layers: int
) -> tuple[tuple[str, ...], Fusion] | None:
    """The checkpoint's tensors that Megatron's tensor `name` holds, if the tables know it."""
    module, _, attr = _EXPERT_NUMBER.sub("", name).rpartition(".")
    target = MODEL.get(module)
    if match := _IN_LAYER.fullmatch(module):
        number, prefix = int(match[2]), f"model.layers.{match[2]}"
        if match[1] == "mtp":
            if mtp is None:
                return None
            table, prefix = {**table, **mtp.own}, mtp.prefix_of(number, layers)
        target = table.get(match[3])
        target = target and target.under(prefix)
    if target is not None and target.norm and attr in _NORM_TENSORS:
        return (f"{target.norm}.{_NORM_TENSORS[attr]}",), "none"
    if target is None or attr not in _TENSORS:
        return None
    return tuple(f"{it.format(expert)}.{_TENSORS[attr]}" for it in target.modules), target.fusion


def in_pairs(name: str) -> str:
    """A `GPTModel`'s name, for that of a hybrid model whose attention and MLP are a layer each."""
    return re.sub(r"(?<=^decoder\.layers\.)\d+", lambda it: str(int(it[0]) // 2), name)
