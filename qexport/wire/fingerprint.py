"""A plan's fingerprint, which the hash of every stored version depends on.

The strings here are part of format version 1. They are hashed and never shown, so no message is
built from them, and they are built from no message.
"""

import hashlib
import json
from typing import TYPE_CHECKING

from qexport.formats import Scheme

if TYPE_CHECKING:
    from qexport.wire.plan import Plan

# Settings that make the same tensors another model. The check of an engine's config has its own.
CONFIG_KEYS = ("num_attention_heads", "hidden_act", "rope_parameters", "num_experts_per_tok")


def fingerprint(plan: "Plan") -> str:
    terms = {"the layout": plan.layout, "the model type": str(plan.config.get("model_type"))}
    terms |= {key: json.dumps(plan.text_config.get(key), sort_keys=True) for key in CONFIG_KEYS}
    if plan.layout != "folded":
        terms |= {f"the format of {name}": _scheme(it) for name, it in plan.schemes.items()}
    for name, activation in plan.activations.items():
        scheme = activation.scheme
        terms[name] = _scheme(scheme) if scheme else json.dumps(activation.config, sort_keys=True)
    # A baked attribute changes nothing in the engine, but it does take room in a bucket.
    terms |= {spec.name: f"{spec.dtype}{list(spec.shape)}" for spec in plan.tensors}
    return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()


def _scheme(scheme: Scheme | None) -> str:
    if scheme is None:
        return "None"
    rows, cols = scheme.block
    if rows == 1:
        extent = f"in groups of {cols}" if cols else "per row"
    else:
        extent = f"in {rows}x{cols} blocks" if rows or cols else "per tensor"
    return f"{'dynamic ' if scheme.dynamic else ''}{scheme.format} {extent}"
