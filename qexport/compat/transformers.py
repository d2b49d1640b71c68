"""Transformers 5.9 to 5.27, and Transformers 4 as the reader of a saved config."""

import inspect

import transformers

from qexport.compat.releases import warn_if_untested

warn_if_untested("torch", "transformers")


def cache_name() -> str:
    """What a model's arguments and outputs call the cache of keys and values."""
    parameters = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"
