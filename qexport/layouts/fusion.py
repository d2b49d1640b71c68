"""Layers that engines fuse into one matrix product, by their names in a checkpoint.

`tests/layouts/test_tables.py` holds these tables to vLLM's and SGLang's model files.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from qexport.errors import InputError
from qexport.layouts.families import rows_for

Group = tuple[str, ...]

DECLARED = "qexport_fused"
"""The key of a model's config under which a user lists groups that the tables lack."""

_QKV = ("q_proj", "k_proj", "v_proj")
_MLA = ("q_a_proj", "kv_a_proj_with_mqa")

# In every family, and in the engine's order of rows.
FUSED: tuple[Group, ...] = (
    _QKV,
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    _MLA,
    ("linear_q_down_proj", "linear_kv_down_proj"),  # the same two, as a Megatron trainer has them
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

# The rest apply in a module that has their first two layers, and a layer joins the first that fits.
_OTHER_SPELLINGS: tuple[Group, ...] = (
    ("key", "value", "query"),
    ("key_net", "value_net", "query_net"),
    ("k", "v", "q"),
    ("wk", "wv", "wq"),
    ("to_k", "to_v", "to_q"),
    ("fc1", "fc3"),
    ("c_fc_0", "c_fc_1"),
)
_KIMI = ((*_QKV, "g_proj", "f_a_proj", "b_proj", "g_a_proj", "f_proj"), (*_MLA, "g_proj"))
FUSED_IN: dict[str, tuple[Group, ...]] = {
    "alice": ((*_QKV, "b_proj", "f_a_proj"),),
    "bailing": ((*_QKV, "b_proj", "f_proj", "g_proj", "f_a_proj", "g_a_proj"),),
    "beam": ((*_QKV, "gate_proj"),),
    "chatglm": (("gate_proj", "dense_h_to_4h"),),
    "deepseek_v4": (("wq_a", "wkv"),),
    "dots3": ((*_MLA, "g_proj"),),
    "ernie5": (("linear_q_down_proj", "linear_kv_proj"), ("linear_q_up_proj", "gate_proj")),
    "glm5_next": ((*_QKV, "b_proj", "f_a_proj", "g_a_proj"),),
    "inkling": (("wq_du", "wk_dv", "wv_dv", "wr_du", "gate_attn", "attn_sink_proj"),),
    "jet_": ((*_QKV, "a_proj", "b_proj", "g_proj"),),
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "minimax_m3": ((*_QKV, "index_q_proj", "index_k_proj", "index_v_proj"),),
    "olmo_hybrid": ((*_QKV, "g_proj"),),
    "qwen4": (("key_proj", "value_proj"),),
    "ricursive": (("q_proj", "k_proj", "g_proj"),),
    "step5": ((*_QKV, "g_proj", "sparse_indexer_q", "sparse_indexer_k", "sparse_indexer_z"),),
}
_FUSED_NAME = {leaf: "+".join(leaves) for leaves in FUSED for leaf in leaves}


def fusion_key(module: str) -> str:
    """A name that `module` shares with the layers that engines fuse it with in every family."""
    parent, dot, leaf = module.rpartition(".")
    return parent + dot + _FUSED_NAME.get(leaf, leaf)


def fusion_keys(modules: Iterable[str], config: Mapping[str, Any]) -> dict[str, str]:
    """`fusion_key` for all of a model's modules, with the groups of its family too."""
    in_sequence = config.get("model_type") == "rwkv"  # its `key` feeds its `value`
    groups = [*own_groups(config), *(() if in_sequence else _OTHER_SPELLINGS)]
    leaves_of: dict[str, set[str]] = {}
    keys = {}
    for module in modules:
        keys[module] = fusion_key(module)
        parent, dot, leaf = module.rpartition(".")
        leaves_of.setdefault(parent + dot, set()).add(leaf)
    for parent, free in leaves_of.items():
        for group in groups:
            if free.issuperset(group[:2]):
                keys |= {parent + leaf: parent + "+".join(group) for leaf in group if leaf in free}
                free.difference_update(group)
    return keys


def own_groups(config: Mapping[str, Any]) -> list[Group]:
    """The groups that a user declared, and then those of the model's family."""
    return [*_declared(config.get(DECLARED) or []), *rows_for(FUSED_IN, config)]


def _declared(groups: Any) -> list[Group]:
    def is_group(group: Any) -> bool:
        names = group if isinstance(group, list | tuple) else ()
        return len(names) > 1 and all(isinstance(it, str) and "." not in it for it in names)

    if not isinstance(groups, list | tuple) or not all(map(is_group, groups)):
        raise InputError(
            f"config.{DECLARED} must list groups of two or more layers of one module, as"
            f' [["a_proj", "b_proj"]] does, not {groups!r:.200}.'
        )
    # What is always fused with one member is fused with all.
    return [
        tuple(dict.fromkeys([*group, *(it for each in FUSED if {*each} & {*group} for it in each)]))
        for group in groups
    ]
