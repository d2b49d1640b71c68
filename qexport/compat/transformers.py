"""Transformers 5.8 to 5.27, and Transformers 4 as the reader of a saved config."""

import contextlib
import copy
import inspect
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from qexport.compat.releases import warn_if_untested

warn_if_untested("torch", "transformers")

_SWITCH_EXPERTS = getattr(transformers.GenerationMixin, "_optimize_model_for_decode", None)


def cache_name() -> str:
    """What a model's arguments and outputs call the KV cache."""
    parameters = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns for the tensors that the model keeps in fp32 when it is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


def fill_unsaved_buffers(model: Any) -> None:
    """Compute the buffers that no checkpoint holds as `from_pretrained` does, and nothing else.

    A constructor computes them in the model's dtype, which gives GPT-J other rotary angles.
    """
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    model.initialize_weights()


def adopt_conversions(model: Any, names: Iterable[str]) -> None:
    """Have the model save as it would after loading a checkpoint of these names.

    A loaded model reverts only those of its family's conversions that its checkpoint needed.
    """
    rules = copy.deepcopy(get_model_conversion_mapping(model))
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    for name in sorted(names, key=loading.dot_natural_key):
        loading.rename_source_key(name, renamings, converters)
    model._weight_conversions = [rule for rule in rules if rule.was_used()]


def keep_experts_quantized() -> None:
    """Up to 5.26, `generate` on a GPU switches experts to a product that ModelOpt does not see.

    After this call it leaves a model with quantizers on its experts as it is.
    """
    if _SWITCH_EXPERTS is not None:
        transformers.GenerationMixin._optimize_model_for_decode = _switch_unless_quantized


def _switch_unless_quantized(model: Any) -> Any:
    assert _SWITCH_EXPERTS is not None
    quantized = any("down_proj_input_quantizer" in each._modules for each in model.modules())
    return contextlib.nullcontext() if quantized else _SWITCH_EXPERTS(model)


def older_spellings(section: dict[str, Any]) -> dict[str, Any]:
    """The keys that Transformers 4 reads in a config. Without them it takes its defaults."""
    found, family = {}, str(section.get("model_type"))
    if family == "qwen3_moe" and "num_local_experts" in section:
        found["num_experts"] = section["num_local_experts"]
    rope = section.get("rope_parameters") or {}
    if family.startswith("gemma3") and "full_attention" in rope:
        found["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    elif family == "olmo3" and "full_attention" in rope:  # flat up to Transformers 5.9 at least
        rope = rope["full_attention"]
    if "rope_theta" in rope:
        found |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        scaling = {key: value for key, value in rope.items() if key not in found}
        if scaling not in ({}, {"rope_type": "default"}):
            found["rope_scaling"] = scaling
    return found


def with_infinities(fields: Any) -> Any:
    """A copy of a config's JSON, in which Transformers writes `{"__float__": "Infinity"}`."""
    return transformers.PreTrainedConfig._decode_special_floats(fields)
