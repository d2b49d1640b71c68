"""Whether an engine's layers can hold a plan's tensors as the trainer quantized them.

Modules have the checkpoint's names. An engine with a plugin says what its layers are, and
`why_no_server_holds` asks the tables.
"""

import json
import re
from collections.abc import Iterable, Sequence

from qexport.errors import UnsupportedError
from qexport.formats import FORMATS, Scheme
from qexport.layouts import FOLDED
from qexport.layouts.base import Method
from qexport.layouts.families import rows_for
from qexport.layouts.fusion import DECLARED, FUSED, fusion_keys
from qexport.layouts.stacks import ONLY_STACKS
from qexport.layouts.unquantized import DEQUANTIZED, unquantized_in_vllm
from qexport.wire.plan import Plan

_OR_FOLDED = f'or export with layout="{FOLDED}"'
WITHOUT_KV_B_PROJ = "Add {quantizer_name: '*kv_b_proj*', enable: false} to the recipe"
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_E4M3 = ("fp8", "fp8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz")


def packed_methods(plan: Plan) -> dict[str, Method]:
    """How the engine is to run each packed module."""
    methods = {}
    for name, scheme in plan.schemes.items():
        if scheme is not None and plan.layout != FOLDED:
            module = name.removesuffix(".weight")
            inputs = plan.activations.get(f"{module}.input_quantizer")
            methods[module] = Method.of(scheme, inputs.scheme if inputs else None)
    return methods


def dequantized_in_vllm(plan: Plan) -> set[str]:
    """The packed modules that it turns into 16 bits as it loads them."""
    methods = packed_methods(plan) if plan.layout == "fp8" else {}
    named = (module for module in methods if module.endswith(DEQUANTIZED))
    return {module for module in named if methods[module].weight.granularity == "block"}


def matrix_groups(plan: Plan) -> dict[str, int]:
    """The `TensorSpec.group` of each module that has a matrix, packed or not."""
    return {
        spec.weight.removesuffix(".weight"): spec.group
        for spec in plan.tensors
        if spec.weight.endswith(".weight") and len(spec.shape) == 2
    }


def has_tensor_scale(scheme: Scheme) -> bool:
    return scheme.granularity == "tensor" or FORMATS[scheme.format].has_global_scale


def has_kv_scales(plan: Plan) -> bool:
    return "kv_scale" in plan.first_by_role


def check_fused(plan: Plan, groups: Iterable[Sequence[str]]) -> None:
    """Each group is the modules that the engine loads into one linear layer."""
    if problem := _why_not_fused(plan, groups):
        raise UnsupportedError(f"The engine cannot serve this export: {problem}.")


def check_unquantized(plan: Plan, modules: Iterable[str]) -> None:
    """`modules` are those that the engine built without a quantization method."""
    if problem := _why_not_plain(plan, modules):
        raise UnsupportedError(f"The engine cannot serve this export: {problem}.")


def check_known(plan: Plan, unknown: Iterable[str]) -> None:
    """`unknown` are the plan's tensors for which the engine has no parameter."""
    for name in unknown:
        spec = plan.by_name[name]
        if spec.weight in plan.schemes:
            check_unquantized(plan, [spec.weight.removesuffix(".weight")])
        raise UnsupportedError(
            f"The engine has no parameter for {name}. Start it from a checkpoint of the trainer's"
            " model, or take that layer out of the model that you export."
        )


def check_kv_cache(plan: Plan, cache_dtype: object) -> None:
    """`cache_dtype` is the one that the engine's KV cache really has."""
    name = str(cache_dtype).removeprefix("torch.")
    if has_kv_scales(plan) and name not in _E4M3:
        raise UnsupportedError(
            f"The trainer quantizes K and V to FP8, and the engine's KV cache is {name}, so it"
            " would ignore their scales. Start it with --kv-cache-dtype fp8_e4m3."
        )


def why_no_server_holds(plan: Plan, engine: str) -> str | None:
    """Why `engine`, which is vLLM or SGLang, has no layers for the plan. `LocalEngine` has."""
    methods = packed_methods(plan)
    if not methods:
        return None
    groups: dict[str, list[str]] = {}
    for module, key in fusion_keys(matrix_groups(plan), plan.config).items():
        groups.setdefault(key, []).append(module)
    dequantized = dequantized_in_vllm(plan)
    others = (module for module in methods if module not in dequantized)
    plain = unquantized_in_vllm(others, plan.config) if engine == "vLLM" else []
    return (
        _why_only_stacks(plan, methods)
        or _why_not_plain(plan, plain)
        or _why_not_fused(plan, groups.values())
        or _why_ragged(plan, methods)
        or _why_no_experts(plan, methods)
    )


def _why_not_fused(plan: Plan, groups: Iterable[Sequence[str]]) -> str | None:
    methods, planned = packed_methods(plan), matrix_groups(plan)
    for group in groups:
        first, *others = [module for module in group if module in planned] or [""]
        method = methods.get(first)
        for other in others:
            if methods.get(other) != method:
                return (
                    f"it runs {first} and {other} as one layer, and they have"
                    f" {method or 'no quantizer'} and {methods.get(other, 'no quantizer')}."
                    f" Quantize them alike, {_OR_FOLDED}"
                )
            # The trainer holds the amax equal only within the groups that it knows.
            if method and has_tensor_scale(method.weight) and planned[other] != planned[first]:
                leaves = json.dumps([[module.rpartition(".")[2] for module in (first, *others)]])
                return (
                    f"it keeps one scale for {first} and {other}, and the trainer has one for each."
                    f" Set model.config.{DECLARED} = {leaves} and call qexport.recalibrate(model),"
                    f" {_OR_FOLDED}"
                )
    return None


def _why_not_plain(plan: Plan, modules: Iterable[str]) -> str | None:
    methods = packed_methods(plan)
    if (module := next((it for it in modules if it in methods), None)) is None:
        return None
    specs = (spec for spec in plan.tensors if spec.weight in (f"{module}.weight", module))
    own = next(specs).source.removesuffix(".weight").split(".")
    rule = f"{{quantizer_name: '*{'.'.join(own[-2:])}.*', enable: false}}"
    return (
        f"it keeps {module} in 16 bits, and has no place for its codes and scales. Add {rule} to"
        f" the recipe, {_OR_FOLDED}"
    )


def _why_only_stacks(plan: Plan, methods: dict[str, Method]) -> str | None:
    for remedy in rows_for(ONLY_STACKS, plan.config):
        if module := next(filter(_ONE_EXPERT.search, methods), None):
            return f"it loads this family's experts as whole stacks, and not as {module}. {remedy}"
    return None


def _why_ragged(plan: Plan, methods: dict[str, Method]) -> str | None:
    """A fused layer has one grid of scales, so only its last part may end inside a block."""
    codes = {spec.weight: spec.shape[0] for spec in plan.tensors if spec.role == "codes"}
    after = {leaf: group[place + 1 :] for group in FUSED for place, leaf in enumerate(group)}
    for module, method in methods.items():
        parent, dot, leaf = module.rpartition(".")
        rows, height = codes.get(f"{module}.weight", 0), method.weight.block[0]
        following = (parent + dot + each for each in after.get(leaf, ()))
        if height and rows % height and (other := next(filter(methods.get, following), None)):
            return (
                f"it keeps one grid of scales for {module} and {other}, and the {rows} rows of the"
                f" first are no multiple of {height}. Use a recipe with per-channel scales, such as"
                f" fp8_channel, {_OR_FOLDED}"
            )
    return None


def _why_no_experts(plan: Plan, methods: dict[str, Method]) -> str | None:
    """The engines' ModelOpt FP8 experts have one scale for each matrix.

    In a mixture of formats they have blocks too, but under the name that the fp8 layout gives them.
    """
    for module, method in methods.items() if plan.layout == "modelopt" else ():
        if ".experts." in module and method.weight.granularity in ("row", "block"):
            return (
                f"its ModelOpt loader has no experts in {method.weight}, as {module} is."
                ' Use layout="compressed-tensors"'
            )
    return None
