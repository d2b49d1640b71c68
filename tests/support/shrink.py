"""Any family of Transformers as a small random checkpoint on disk.

A model that was loaded from disk has its checkpoint's names and conversions, which one built
`from_config` lacks. A family's default config is shrunk by the names of its settings, and
`tests/support/shrink_settings.py` has what that gets wrong.
"""

import copy
import functools
import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.shrink_settings import OWN, SAVED_AS_BUILT, SIZES, TOWER_SIZES

VOCABULARY = 384
"""Special tokens are 0, 1, 2 and those from 256 on, so `models.tokens` draws none."""

_TOKEN = re.compile(r".*(token_id|token_index|_patch_id)|im_\w+_id")
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "depth")
_LANGUAGE = ("text_config", "llm_config")


def shrunk(family, dtype=torch.bfloat16, **options):
    """The family's small model, loaded from `shrunk_folder(family, **options)`."""
    return load(shrunk_folder(family, **options), dtype)


def load(folder, dtype=torch.bfloat16, **options):
    """What plain Transformers makes of a checkpoint."""
    kind = auto_class(json.loads((Path(folder) / "config.json").read_text())["model_type"])
    return kind.from_pretrained(folder, dtype=dtype, **options)


def shrunk_folder(family, *, tied=None, converted=None, **changes):
    """A bf16 checkpoint that lasts as long as the process. Others share it, so do not write to it.

    Args:
        tied: Whether the head is the embedding. By default, as in the family's config.
        converted: If false, it has the model's own names and stacks, as Qwen3.5-MoE's release does.
        changes: Settings of the config. A dict is merged into the sub-config of that name.
    """
    converted = family not in SAVED_AS_BUILT if converted is None else converted
    return _saved(family, tied, converted, json.dumps(changes, sort_keys=True))


def shrunk_config(family, *, tied=None, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {family}")
    kind = transformers.CONFIG_MAPPING[family]
    own = copy.deepcopy(OWN.get(family, {}))
    settings = _shrink(kind(**own.pop("from", {})), SIZES, {})
    settings = _merged(_merged(settings, own), changes)
    if tied is not None:
        for section in (settings, *(settings[name] for name in _LANGUAGE if name in settings)):
            section["tie_word_embeddings"] = tied
    return kind.from_dict(settings)


def auto_class(family):
    if family in transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@functools.cache
def _root():
    return tempfile.TemporaryDirectory(prefix="qexport-families-")


@functools.cache
def _saved(family, tied, converted, changes):
    config = shrunk_config(family, tied=tied, **json.loads(changes))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(config.model_type).from_config(config, dtype=torch.bfloat16)
        for parameter in model.parameters():
            # Zeros and ones would hide a tensor that is misplaced, or a layer that is skipped.
            if not parameter.isfinite().all() or parameter.abs().max() > 1e4:
                parameter.zero_()  # some families leave a tensor as `torch.empty` gave it
            parameter += 0.03 * torch.randn_like(parameter)
    folder = Path(tempfile.mkdtemp(prefix=f"{family}-", dir=_root().name))
    model.save_pretrained(folder, save_original_format=converted)
    return folder


def _shrink(config, sizes, tokens):
    """`config` as a dict of small settings. `tokens` collects each special token's new id."""
    settings = config.to_dict()
    settings.pop("per_layer_config", None)  # the config makes it again, for the layers kept
    rotary_heads = settings.get("head_dim") == settings.get("qk_rope_head_dim", 0)
    depth = next((settings[name] for name in _DEPTHS if settings.get(name)), 0)
    kept = _layers_to_keep(settings, depth, least=2 if sizes is SIZES else 1)
    for name, value in settings.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = _shrink(part, SIZES if name in _LANGUAGE else TOWER_SIZES, tokens)
        elif name in _DEPTHS and value:
            settings[name] = len(kept)
        elif _is_per_layer(name, value, depth):
            settings[name] = [value[layer] for layer in kept]
        elif name in _TOKENS and value is not None:
            settings[name] = _TOKENS[name]
        elif _TOKEN.fullmatch(name) and isinstance(value, int):
            settings[name] = tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
        elif name in sizes and isinstance(value, int) and value > 0:
            settings[name] = sizes[name]
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if rotary_heads:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings


def _is_per_layer(name, value, depth):
    return isinstance(value, list) and len(value) == depth and "layer" in name


def _layers_to_keep(settings, depth, least):
    """The first layer of each kind, such as sliding, linear, dense or sparse."""
    kept = set(range(least))
    for name, value in settings.items():
        if _is_per_layer(name, value, depth) and isinstance(value[0], str):
            kept |= {value.index(kind) for kind in value}
    return sorted(kept)


def _merged(settings, changes):
    """`...` removes a setting, so that the config works it out again."""
    merged = dict(settings)
    for name, value in changes.items():
        if value is ...:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(settings.get(name), dict):
            merged[name] = _merged(settings[name], value)
        else:
            merged[name] = value
    return merged
