"""A Megatron model's rotary embedding, as Transformers' `rope_parameters` and as frequencies."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qexport.compat.megatron import yarn_factor
from qexport.sources.megatron.settings import yarn_mscale

_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow")


def parameters(model: Any) -> dict[str, Any]:
    """The same on every pipeline stage. `agrees` tells whether they say all."""
    config, module = model.config, getattr(model, "rotary_pos_emb", None)
    if config.multi_latent_attention:
        found = {"rope_type": "default", "rope_theta": float(config.rotary_base)}
        if config.rope_type == "yarn":
            found |= {name: getattr(config, name) for name in (*_YARN, "mscale", "mscale_all_dim")}
            found |= {"rope_type": "yarn", "factor": float(config.rotary_scaling_factor)}
        return found
    if hasattr(module, "beta_fast"):
        return _yarn(module, config)
    if not hasattr(module, "inv_freq"):
        return {"rope_type": "default", "rope_theta": 10000.0}
    return _plain(model, module)


def agrees(model: Any, config: Any, head_size: int, partial: bool) -> bool:
    """Whether the model rotates by the angles that a Transformers config gives."""
    holders = (it for it in model.decoder.modules() if hasattr(it, "rotary_pos_emb"))
    holder = next(holders, None) if model.config.multi_latent_attention else model
    if holder is None:  # a stage without layers
        return True
    angles = holder.rotary_pos_emb.get_emb(2)
    angles, factor = angles if isinstance(angles, tuple) else (angles, 1.0)
    if holder is model:
        factor = yarn_factor(model.config)
    held = angles[1].flatten().chunk(2)[0].cpu()
    stated = config.rope_parameters
    try:
        width = int(head_size * stated.get("partial_rotary_factor", 1.0))
        expected, expected_factor = _frequencies(stated["rope_theta"], width), 1.0
        if (kind := stated.get("rope_type", "default")) != "default":
            expected, expected_factor = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    except (KeyError, TypeError, ValueError):  # Transformers only warns of such a config
        return False
    return (
        (width == head_size or partial)
        and held.shape == expected.shape
        and torch.allclose(held, expected, rtol=1e-5, atol=0)
        and math.isclose(factor, expected_factor, rel_tol=1e-6)
    )


def _frequencies(theta: float, width: int) -> Tensor:
    return theta ** (-torch.arange(0, width, 2, device="cpu") / width)


def _yarn(module: Any, config: Any) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in _YARN}
    found |= {"rope_type": "yarn", "rope_theta": float(module.rotary_base)}
    found["factor"] = float(module.scaling_factor)
    if not module.correction_range_round_to_int:
        found["truncate"] = False
    if not math.isclose(yarn_factor(config), yarn_mscale(module.scaling_factor, 1.0)):
        found["attention_factor"] = yarn_factor(config)
    return found


def _plain(model: Any, module: Any) -> dict[str, Any]:
    """Megatron keeps neither Llama 3's factor nor, in every model, the base."""
    held = module.inv_freq.tolist()
    theta = float(getattr(model, "rotary_base", 10000))
    if len(held) > 1 and not math.isclose(theta, seen := held[1] ** -len(held), rel_tol=1e-4):
        theta = float(f"{seen:.5g}")
    found: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if (share := 2 * len(held) / model.config.kv_channels) < 1:
        found["partial_rotary_factor"] = share
    slowed = round(float(_frequencies(theta, 2 * len(held))[-1]) / held[-1], 3)
    if slowed != 1:
        found |= {"rope_type": "llama3", "factor": slowed, **_LLAMA3}
    elif module.seq_len_interpolation_factor not in (None, 1):
        found |= {"rope_type": "linear", "factor": float(module.seq_len_interpolation_factor)}
    return found
