"""A plan's layers as SGLang tells them apart, with or without the plugin."""

import functools
import re
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from qexport.errors import UnsupportedError
from qexport.layouts.base import Method
from qexport.wire.layers import (
    WITHOUT_KV_B_PROJ,
    check_kv_cache,
    has_kv_scales,
    matrix_groups,
    packed_methods,
)
from qexport.wire.plan import Plan
from qexport.wire.settings import UNCHECKED

DEEPGEMM_REMEDIES = (
    "Train with the recipe fp8_block_ue8m0, or start SGLang with --fp8-gemm-backend triton (and"
    " for a mixture, --moe-runner-backend triton)"
)

_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")
_CACHE = "kv_cache_dtype"


class Kind(NamedTuple):
    method: Method
    experts: bool


T = TypeVar("T")


def _once_for_a_plan(function: Callable[[Plan], T]) -> Callable[[Plan], T]:
    found: dict[int, T] = {}

    @functools.wraps(function)
    def cached(plan: Plan) -> T:
        if id(plan) not in found:
            found[id(plan)] = function(plan)
            weakref.finalize(plan, found.pop, id(plan))
        return found[id(plan)]

    return cached


@_once_for_a_plan
def kinds(plan: Plan) -> dict[Kind, str]:
    """Each kind of packed layer, and the first module of it."""
    found: dict[Kind, str] = {}
    for module, method in packed_methods(plan).items():
        found.setdefault(Kind(method, is_expert(module)), module)
    return found


@_once_for_a_plan
def activation_notes(plan: Plan) -> list[str]:
    """Where SGLang has the trainer's weights, but may quantize their inputs otherwise."""
    notes = []
    methods = packed_methods(plan)
    if any(it.endswith(".kv_b_proj") and inputs for it, (_, inputs) in methods.items()):
        notes.append(
            "SGLang's MLA decodes without kv_b_proj's activation quantizer, which the trainer"
            f" applies. {WITHOUT_KV_B_PROJ}."
        )
    if name := _unshared_expert_scale(plan):
        notes.append(
            "Most of SGLang's kernels take the largest static input scale among a layer's experts,"
            f" and the trainer has a quantizer for each, as for {name}. If their amax differs,"
            " train with dynamic activation scales, as fp8_block has."
        )
    return notes


def _unshared_expert_scale(plan: Plan) -> str | None:
    sources: dict[str, str] = {}
    for spec in plan.tensors:
        if spec.role == "input_scale" and is_expert(spec.name):
            stack = re.sub(r"\.experts\.\d+\.", ".experts.", spec.name)
            if sources.setdefault(stack, spec.source) != spec.source:
                return spec.name
    return None


@_once_for_a_plan
def why_shared_expert_stays_apart(plan: Plan) -> str | None:
    """Why a shared expert cannot be one more slot of the routed ones."""
    methods = packed_methods(plan)
    routed = {kind.method for kind in kinds(plan) if kind.experts}
    for module in matrix_groups(plan):
        if _SHARED_EXPERT.search(module):
            if (method := methods.get(module)) not in routed:
                return f"{module} has another format than they have"
            if method.inputs is not None and not method.inputs.dynamic:
                return f"{module} would get their input scale"
    return None


def is_expert(name: str) -> bool:
    return ".experts." in name


def check_cache(plan: Plan, quantized: str | None) -> None:
    """`quantized` is the KV cache's dtype, or `None` if that is the model's."""
    check_kv_cache(plan, quantized or plan.dtype)
    if quantized and not has_kv_scales(plan) and _CACHE not in (plan.config.get(UNCHECKED) or ()):
        raise UnsupportedError(
            f"SGLang's KV cache is {quantized}, and the trainer does not quantize K and V. Start it"
            " with --kv-cache-dtype bfloat16 (for some models, auto means FP8), or train with a"
            " recipe that does, such as fp8_kv. To accept the difference, set"
            f" model.config.{UNCHECKED} = {[_CACHE]}."
        )
