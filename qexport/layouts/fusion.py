"""Layers that engines fuse into one matrix product."""

FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("linear_q_down_proj", "linear_kv_down_proj"),  # the same two, as a Megatron trainer has them
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_NAME = {leaf: "+".join(leaves) for leaves in FUSED for leaf in leaves}


def fusion_key(module: str) -> str:
    """A name that `module` shares with the layers that an engine fuses it with, and no other."""
    parent, dot, leaf = module.rpartition(".")
    return parent + dot + _FUSED_NAME.get(leaf, leaf)
