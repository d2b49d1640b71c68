"""Megatron-Core 0.16 to 0.21."""

import inspect
from typing import Any

from torch import Tensor, nn

from qexport.compat.releases import release

MTP_LAYER = r"(?:transformer_layer|mtp_model_layer)\."
"""A pattern for the decoder layer inside a prediction layer, which 0.17 renamed."""


def context_parallel_share(batch: dict[str, Tensor], group: Any) -> dict[str, Tensor]:
    """This rank's part of each sequence."""
    from megatron.core.utils import get_batch_on_this_cp_rank

    if release("megatron.core") < (0, 18):
        return get_batch_on_this_cp_rank(batch, cp_group=group)
    # `False`: the group is the same for every batch. By position, since 0.21 renamed it.
    return get_batch_on_this_cp_rank(batch, False, cp_group=group)


def is_hybrid(model: nn.Module) -> bool:
    """`HybridModel` was `MambaModel` at first."""
    return any(kind.__name__ in ("HybridModel", "MambaModel") for kind in type(model).__mro__)


def layer_pattern(model: Any) -> str | None:
    """A hybrid model's symbol for each layer, without pipeline stages and prediction layers."""
    names = ("hybrid_layer_pattern", "hybrid_override_pattern")
    pattern = next(filter(None, (getattr(model, name, None) for name in names)), None)
    return pattern and pattern.partition("/")[0].replace("|", "")


def in_proj_sections(mixer: Any) -> tuple[int, ...]:
    """The rows of each part of a Mamba or gated delta net layer's `in_proj`, in proportion."""
    if hasattr(mixer, "in_proj_split_sections"):
        return tuple(mixer.in_proj_split_sections)
    if hasattr(mixer, "num_value_heads"):
        return (*[mixer.qk_dim] * 2, *[mixer.v_dim] * 2, *[mixer.num_value_heads] * 2)
    if hasattr(mixer, "ngroups"):
        return (*[mixer.d_inner] * 2, *[mixer.ngroups * mixer.d_state] * 2, mixer.nheads)
    return ()


def yarn_factor(config: Any) -> float:
    """What attention without MLA multiplies RoPE's sines and cosines by."""
    from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as yarn

    return yarn._yarn_get_concentration_factor_from_config(config)


def data_parallel_wrapper(model: nn.Module) -> Any:
    """The DDP whose forward pre-hook gathers this module's weights, if it has such a hook."""
    from megatron.core.distributed import DistributedDataParallel

    for hook in model._forward_pre_hooks.values():
        if inspect.isfunction(hook):
            owner = inspect.getclosurevars(hook).nonlocals.get("self")
            if isinstance(owner, DistributedDataParallel):
                return owner
    return None


def hook_new_modules(ddp: Any) -> None:
    """DDP keeps a hook for each module, and fails to remove them once the modules have changed."""
    handles = getattr(ddp, "remove_forward_pre_hook_handles", None)
    if not handles:
        return
    modules = set(ddp.module.modules())
    for module in handles.keys() - modules:
        handles.pop(module).remove()
    for module in modules - handles.keys():
        handles[module] = module.register_forward_pre_hook(ddp._make_forward_pre_hook())
