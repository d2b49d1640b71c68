"""A plan's layers as SGLang tells them apart, with or without the plugin."""

import weakref
from typing import NamedTuple

from qexport.errors import UnsupportedError
from qexport.layouts.base import Method
from qexport.wire.layers import check_kv_cache, has_kv_scales, packed_methods
from qexport.wire.plan import Plan

DEEPGEMM_REMEDIES = (
    "Train with the recipe fp8_block_ue8m0, or start SGLang with --fp8-gemm-backend triton (and"
    " for a mixture, --moe-runner-backend triton)"
)


class Kind(NamedTuple):
    method: Method
    experts: bool


_KINDS: dict[int, dict[Kind, str]] = {}


def kinds(plan: Plan) -> dict[Kind, str]:
    """Each kind of packed layer, and the first module of it. Worked out once for a plan."""
    if id(plan) not in _KINDS:
        found: dict[Kind, str] = {}
        for module, method in packed_methods(plan).items():
            found.setdefault(Kind(method, is_expert(module)), module)
        _KINDS[id(plan)] = found
        weakref.finalize(plan, _KINDS.pop, id(plan))
    return _KINDS[id(plan)]


def is_expert(name: str) -> bool:
    return ".experts." in name


def check_cache(plan: Plan, quantized: str | None) -> None:
    """`quantized` is the KV cache's dtype, or `None` if that is the model's."""
    check_kv_cache(plan, quantized or plan.dtype)
    if quantized and not has_kv_scales(plan):
        raise UnsupportedError(
            f"SGLang's KV cache is {quantized}, and the trainer does not quantize K and V. Start it"
            " without --kv-cache-dtype, or train with a recipe that does, such as fp8_kv."
        )
