"""Compares two Transformers configs by what they make a model compute."""

import fnmatch
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]

UNCHECKED = "qexport_unchecked"
"""The key of a model's config under which a user lists more settings that change no output."""

# Every other key counts. These change no output of a model in evaluation mode.
_WITHOUT_EFFECT = (
    # Where the config came from, and how the model is run. The dtype has a check of its own.
    "_*", "*_version", "name_or_path", "architectures", "auto_map", "*dtype", "qexport_*",
    "use_cache", "cache_implementation", "output_attentions", "output_hidden_states",
    "output_router_logits", "return_dict", "*_implementation", "pretraining_tp", "ep_size",
    "gradient_checkpointing", "num_logits_to_keep", "use_mamba_kernels", "use_mem_eff_path",
    "chunk_size", "chunk_size_feed_forward", "mamba_chunk_size",
    # Training and initialization.
    "*dropout*", "*pdrop", "*layerdrop", "drop_path_rate", "*jitter*", "*_loss*", "seq_aux",
    "*initializer*", "init_std", "*_init", "*_init_value", "rescale_prenorm_residual",
    "time_step_floor",
    # Heads that give no token: classifiers, and the layers that a speculative draft uses.
    "id2label", "label2id", "num_labels", "problem_type", "summary_*", "classifier_*",
    "task_specific_params", "*mtp*", "num_nextn_predict_layers",
    # Which text is generated, rather than its probability. `_rope` keeps a length that counts.
    "bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "unk_token_id",
    "max_position_embeddings", "model_max_length", "max_length",
)  # fmt: skip
_IGNORED = re.compile("|".join(map(fnmatch.translate, _WITHOUT_EFFECT)))
# Keys that match those and do count, with the beginnings of the families that read each.
_WITH_EFFECT = {
    "router_jitter_noise": ("phimoe",),
    "chunk_size": ("phi4_multimodal_audio",),
    "ps_version": ("internvl_chat",),
    "eos_token_id": ("qwen4", "longcat_flash_ngram"),  # it pads the n-grams that they embed
    "ngpt_alpha_init": ("dory",),
    "initializer_range": ("dory",),
    "classifier_activation": ("modernbert-decoder",),
}

# Transformers or an engine derives these from other keys when they are null.
_DERIVED = frozenset(
    {"head_dim", "num_key_value_heads", "layer_types", "mlp_layer_types", "num_ln_in_parallel_attn"}
)
# No config class has these, so one that leaves them out means this value.
_IF_ABSENT = {"is_causal": True, "dual_chunk_attention_config": None}
# Where a config has the second key, its class or an engine's overwrites the first.
_SUPERSEDED = {
    "head_dim": "qk_nope_head_dim",
    "hidden_act": "swiglu_alpha",
    "vocab_size": "unpadded_vocab_size",
}
_SAME_FAMILY = {"kimi_k2": "deepseek_v3"}  # its file has the one, and its config class the other
_TIED = "tie_word_embeddings"
_RENAMED = {"num_local_experts": "num_experts"}
# Makers' files and older releases have the first names, which Transformers rewrites on loading.
_LAYER_TYPES = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    **dict.fromkeys(
        ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"),
        "indexed_attention",
    ),
}
_ROPE_KEYS = (
    "rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq",
    "partial_rotary_factor", "original_max_position_embeddings",
)  # fmt: skip
# vLLM writes the last two into the config as it builds a model with MLA.
_ROPE_TYPES = {
    "su": "longrope",
    "mrope": "default",
    "deepseek_yarn": "yarn",
    "deepseek_llama_scaling": "yarn",
}
_ONCE_FLAT = ("olmo3",)
_ROPE_DEFAULTS = {"partial_rotary_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# A config class may hold these beside its RoPE settings, or supply them in code.
_ROPE_OPTIONAL = ("rope_theta", "mrope_section", "mrope_interleaved")


class SettingDifference(NamedTuple):
    key: str
    theirs: Any
    ours: Any


def differences(ours: Config, theirs: Config, path: str = "") -> Iterator[SettingDifference]:
    """The settings that both state, and that differ in meaning.

    A key that one side lacks is one that its model does not read: another release's, or an
    engine's own. So give configs that hold their defaults, as `to_dict` returns them.
    """
    mine, other = _plain(ours), _plain(theirs)
    if _TIED in mine and _TIED in other and isinstance(text := mine.get("text_config"), Mapping):
        # Transformers goes by the outer one, and vLLM writes that over the language model's.
        mine["text_config"] = {key: value for key, value in text.items() if key != _TIED}
    for key, value in mine.items():
        if key not in other or (path and key == "model_type"):  # engines name the parts anew
            continue
        if isinstance(value, Mapping) and isinstance(other[key], Mapping):
            yield from differences(value, other[key], f"{path}{key}.")
        elif not _same(value, other[key]):
            yield SettingDifference(path + key, other[key], value)
    yield from _rope_differences(_rope(ours), _rope(theirs), f"{path}rope_parameters")


def _plain(config: Config) -> dict[str, Any]:
    family = str(config.get("model_type"))
    found: dict[str, Any] = _IF_ABSENT | {
        _RENAMED.get(key, str(key)): value
        for key, value in config.items()
        if (not _IGNORED.match(str(key)) or family.startswith(_WITH_EFFECT.get(key, ())))
        and key not in (*_ROPE_KEYS, "quantization_config")
        and not (value is None and key in _DERIVED)
    }
    if family in _SAME_FAMILY:
        found["model_type"] = _SAME_FAMILY[family]
    if isinstance(ids := found.get("eos_token_id"), list) and ids:
        found["eos_token_id"] = ids[0]  # the others only end a generation
    for key, kinds in found.items():
        if key.endswith(("layer_types", "block_type")) and isinstance(kinds, list | tuple):
            found[key] = [_LAYER_TYPES.get(str(kind), kind) for kind in kinds]
    for key, replacement in _SUPERSEDED.items():
        if found.get(replacement) is not None:
            found.pop(key, None)
    if "sliding_window" in found:
        layers = found.get("layer_types") or ["sliding"]
        unused = found.get("use_sliding_window") is False or set(layers) == {"full_attention"}
        found["sliding_window"] = None if unused else found["sliding_window"] or None
        if unused:
            found.pop("max_window_layers", None)
    return found


def _rope(config: Config) -> dict[str, Any]:
    """The settings of each kind of layer, or of all under `""`. Empty if there are none."""
    old, new = config.get("rope_scaling"), config.get("rope_parameters")
    stated = new if isinstance(new, Mapping) and new else None
    if stated and (kinds := {kind: it for kind, it in stated.items() if isinstance(it, Mapping)}):
        # Older releases put defaults beside the kinds, which only a few models then read.
        stated = {key: value for key, value in stated.items() if key not in kinds}
        if not (stated and config.get("model_type") in _ONCE_FLAT):
            return {kind: _one_rope(settings, config) for kind, settings in kinds.items()}
    if not (stated or "rope_scaling" in config or "rope_theta" in config):
        return {}
    # Transformers lets the old spelling win, which is how a flag turns YaRN on.
    scaled = {**(stated or {}), **(old if isinstance(old, Mapping) else {})}
    if isinstance(old, Mapping) and "type" in old and "rope_type" not in old:
        scaled.pop("rope_type", None)
    if (local := config.get("rope_local_base_freq")) is None:
        return {"": _one_rope(scaled, config)}
    sliding = _one_rope({"rope_theta": local}, config)
    return {"full_attention": _one_rope(scaled, config), "sliding_attention": sliding}


def _one_rope(stated: Config, config: Config) -> dict[str, Any]:
    found: dict[str, Any] = {it: config.get(it) for it in ("rope_theta", "partial_rotary_factor")}
    if config.get("rotary_dim") and config.get("head_dim") and not found["partial_rotary_factor"]:
        found["partial_rotary_factor"] = config["rotary_dim"] / config["head_dim"]
    found |= {key: value for key, value in stated.items() if value is not None}
    spelt = found.pop("type", "default")
    kind = found.get("rope_type", spelt)
    kind = found["rope_type"] = _ROPE_TYPES.get(kind, kind)
    longest, original = config.get("max_position_embeddings"), "original_max_position_embeddings"
    if kind in ("yarn", "longrope", "llama3"):
        found[original] = config.get(original) or found.get(original) or longest
        if "factor" not in found and longest and found[original]:
            found["factor"] = longest / found[original]
    elif kind == "dynamic":
        found["max_position_embeddings"] = longest
    return {
        key: value
        for key, value in found.items()
        if value is not None and value != _ROPE_DEFAULTS.get(key)
    }


def _rope_differences(ours: Config, theirs: Config, path: str) -> Iterator[SettingDifference]:
    for kind in dict.fromkeys((*ours, *theirs)):
        mine, other = _rope_of(ours, kind), _rope_of(theirs, kind)
        if mine is None or other is None:
            continue
        for key in dict.fromkeys(("rope_type", *mine, *other)):
            unstated = key in _ROPE_OPTIONAL and not (key in mine and key in other)
            if not unstated and not _same(mine.get(key), other.get(key)):
                name, default = ".".join(filter(None, (path, kind, key))), _ROPE_DEFAULTS.get(key)
                yield SettingDifference(name, other.get(key, default), mine.get(key, default))


def _rope_of(kinds: Config, kind: str) -> Config | None:
    """Settings for all layers stand for full attention's, or for the only kind that has any."""
    if kind or "" in kinds:
        return kinds.get(kind)
    return kinds.get("full_attention") or next(iter(kinds.values()), None)


def _same(ours: Any, theirs: Any) -> bool:
    ours, theirs = _number(ours), _number(theirs)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-7) or repr(ours) == repr(theirs)
    return bool(ours == theirs or (ours in (None, False, []) and theirs in (None, False, [])))


def _number(value: Any) -> Any:
    """JSON has no infinity, so Transformers writes `{"__float__": "Infinity"}`."""
    tagged = isinstance(value, Mapping) and set(value) == {"__float__"}
    return float(value["__float__"]) if tagged else value
