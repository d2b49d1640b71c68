"""Holds a Megatron model to the one that its bridge would build from the checkpoint's config."""

import dataclasses
import warnings
from typing import Any

from qexport.compat import megatron_bridge as compat
from qexport.compat import megatron_settings
from qexport.compat.megatron import layer_pattern
from qexport.errors import InputError, UnsupportedError
from qexport.sources.megatron import matching, rope, settings
from qexport.sources.megatron.hf_config import HfConfig
from qexport.sources.megatron.settings import Disagreement
from qexport.wire.settings import differences as config_differences

_MODEL_ARGUMENTS = (
    "position_embedding_type", "rotary_base", "rotary_percent", "rope_scaling",
    "rope_scaling_factor", "seq_len_interpolation_factor", "yarn_rotary_scaling_factor",
    "yarn_original_max_position_embeddings", "yarn_beta_fast", "yarn_beta_slow", "yarn_mscale",
    "yarn_mscale_all_dim", "yarn_correction_range_round_to_int",
)  # fmt: skip


def require_match(model: Any, bridge: Any, config: HfConfig) -> None:
    built, arguments = _built(bridge)
    longest = settings.longest(model, config.built)
    held = settings.of_model(model, longest, in_pairs=False)
    expected = settings.of_config(built, longest)
    del held["position_embedding_type"]
    if "hybrid_layer_pattern" in held:
        expected["hybrid_layer_pattern"] = layer_pattern(built) or held["hybrid_layer_pattern"]
        expected["moe_layer_freq"] = held["moe_layer_freq"]
    found = settings.differences(held, expected)
    own = _as_built(model)
    for name in dict.fromkeys((*_MODEL_ARGUMENTS, *_details(built))):
        value = own.get(name, getattr(model.config, name, dataclasses.MISSING))
        stated = arguments.get(name, getattr(built, name, dataclasses.MISSING))
        if _is_plain(value) and _is_plain(stated) and not settings.same(value, stated):
            found.append(Disagreement(name, value, stated))
    matching.require_none(found + _windows(model, config, longest), config, "The bridge's config")


def require_same_config(given: HfConfig, bridges: HfConfig) -> None:
    """The model is held to the bridge's config, and the engine gets the given one."""
    ours, theirs = (
        it.fields if it.built is None else it.built.to_dict() for it in (given, bridges)
    )
    if found := next(config_differences(ours, theirs), None):
        raise InputError(
            f"hf_config has {found.key}={found.ours}, and the bridge's config has {found.theirs}."
            " Leave hf_config out, or make the bridge from it."
        )


def _windows(model: Any, config: HfConfig, longest: int) -> list[Disagreement]:
    """By the layers themselves: Gemma 3's bridge has its own pattern, whatever the config says."""
    text: Any = None if config.built is None else config.built.get_text_config()
    kinds = getattr(text, "layer_types", None) or ()
    if len(kinds) != model.config.num_layers or "sliding_attention" not in kinds:
        return []
    for layer in model.decoder.layers:
        core: Any = getattr(getattr(layer, "self_attention", None), "core_attention", None)
        if hasattr(core, "window_size"):  # Transformer Engine's, in which -1 is no limit
            kind, left = kinds[layer.layer_number - 1], (core.window_size or (-1,))[0]
            stated = text.sliding_window if kind == "sliding_attention" else None
            held, expected = settings.windows((left + 1, stated), longest)
            if held != expected:
                return [Disagreement(f"layer {layer.layer_number - 1}'s window", held, expected)]
    return []


def _built(bridge: Any) -> tuple[Any, dict[str, Any]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the caller has seen them, building the model
            if compat.is_mbridge(bridge):
                return compat.mbridge_build(bridge)
            return compat.bridge_build(bridge), {}
    except Exception as error:
        raise UnsupportedError(
            f"The bridge cannot make a Megatron config of its checkpoint's ({error!r}), so the"
            " model cannot be checked against it. Pass the bridge that built this model."
        ) from error


def _as_built(model: Any) -> dict[str, Any]:
    """The model's arguments, where its config does not hold them."""
    if hasattr(model.config, "position_embedding_type"):
        return {}
    found = {"position_embedding_type": model.position_embedding_type}
    if model.position_embedding_type == "rope" and not model.config.multi_latent_attention:
        stated = rope.parameters(model)
        found["rotary_base"] = stated["rope_theta"]
        found["rotary_percent"] = stated.get("partial_rotary_factor", 1.0)
        linear = stated["rope_type"] == "linear"
        found["seq_len_interpolation_factor"] = stated["factor"] if linear else None
    return found


def _details(built: Any) -> list[str]:
    """Megatron's settings for other kinds of layers, and those that only this family has."""
    return [
        name
        for name, is_own in compat.own_fields(built).items()
        if (kind := megatron_settings.kind_of(name)) == "detail"
        or (kind is None and is_own and not name.startswith(("_", "freeze_")))
    ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
