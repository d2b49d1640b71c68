"""Weights that engines transpose as they load them, by the names in a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

from qexport.layouts.families import rows_for

# vLLM and SGLang transpose whatever ends in `.weight` there: codes of that name, but no scales.
_LINEAR = {"gpt2": (re.compile(r"\.c_(attn|proj|fc)\.weight$"),)}
# Transformers takes these either way round, and saves them as it holds them.
_STACKS = {"qwen3_vl_moe": (re.compile(r"\.mlp\.experts\.(gate_up|down)_proj$"),)}


def is_transposed_linear(name: str, config: Mapping[str, Any]) -> bool:
    return any(pattern.search(name) for pattern in rows_for(_LINEAR, config))


def is_transposed_stack(name: str, config: Mapping[str, Any]) -> bool:
    return any(pattern.search(name) for pattern in rows_for(_STACKS, config))
