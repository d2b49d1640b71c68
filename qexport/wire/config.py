"""Whether a plan is for the model, dtype and format that an engine was started with."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qexport.errors import UnsupportedError
from qexport.layouts.declared import (
    FORMAT_KEYS,
    declares_kv_cache,
    layer_formats,
    transforms_activations,
)
from qexport.layouts.unquantized import unquantized_in_vllm
from qexport.wire.layers import has_kv_scales, matrix_groups, packed_methods
from qexport.wire.plan import Plan
from qexport.wire.settings import UNCHECKED, differences

RESTART = "Restart it from what this export's `save` writes."
WAYS_OUT = "Use a packed layout, or keep_attrs=False to leave activations unquantized."
# Matrices that an engine leaves unquantized though no config names them: they are no linear layers.
_NO_LINEAR = re.compile(r"embed|\b(wte|wpe|head|conv\w*|vision\w*|visual|\w*projector)\b")


def check_same_plan(held: Plan, sent: Plan) -> None:
    if problem := held.difference(sent):
        raise UnsupportedError(
            f"The engine was started from another model or format: {problem}. {RESTART}"
        )
    if held.config != sent.config:
        _check_settings(sent, held.config)


def check_config(plan: Plan, config: Mapping[str, Any]) -> None:
    """Compare the config that an engine was started from with the plan's, by meaning."""
    _check_settings(plan, config)
    sections = (config, config.get("text_config") or {})
    with _reading("config"):
        stated = (each.get("quantization_config") for each in sections)
        theirs: Mapping[str, Any] = next(filter(None, stated), {})
        # ModelOpt's `hf_quant_config.json` names no method.
        method = theirs.get("quant_method", "modelopt" if "quantization" in theirs else None)
    check_quantization(plan, method)
    ours = plan.config.get("quantization_config")
    # Engines add keys of their own to the config that they were started from.
    if not ours or all(theirs.get(key) == ours.get(key) for key in FORMAT_KEYS):
        return
    text = repr([theirs.get(key) for key in FORMAT_KEYS])
    if text not in plan.passed:
        with _reading("quantization_config"):
            _check_formats(plan, ours, theirs)
        plan.passed.add(text)


def check_expert_dtype(plan: Plan, config: Mapping[str, Any]) -> None:
    """For vLLM, which builds DeepSeek-V4's experts in MXFP4 unless this key says otherwise."""
    experts = config.get("expert_dtype", "fp4")
    if plan.layout == "fp8" and plan.config.get("expert_dtype") == "fp8" != experts:
        raise other_model("expert_dtype", experts, "fp8")


def check_stored(plan: Plan, names: Iterable[str]) -> None:
    """`names` are the tensors of the checkpoint that an engine was started from.

    They tell whether an encoder is quantized, which makers' configs often leave unsaid.
    """
    parts = (name.rpartition(".") for name in names)
    scaled = {module for module, _, leaf in parts if leaf.startswith("weight_scale")}
    plain = (scaled & matrix_groups(plan).keys()) - packed_methods(plan).keys()
    for module in sorted(plain.difference(unquantized_in_vllm(plain, plan.config))):
        raise other_model(module, "quantized", "unquantized")


def check_quantization(plan: Plan, method: str | None) -> None:
    """`method` is the engine's name for how it quantizes. It may have been a flag."""
    ours = (plan.config.get("quantization_config") or {}).get("quant_method")
    # vLLM's names, for those families.
    method = {"deepseek_v4_fp8": "fp8", "gpt_oss_mxfp4": "mxfp4"}.get(str(method), method)
    # Engines spell out ModelOpt's algorithm, and SGLang gives two of them other names.
    modelopt = ours == "modelopt" and str(method).startswith(("modelopt", "mxfp8"))
    if ours != method and not modelopt:
        raise other_model("the quantization method", method, ours)


def check_dtype(plan: Plan, dtype: object) -> None:
    name = str(dtype).removeprefix("torch.")
    name = {"half": "float16", "float": "float32"}.get(name, name)
    if name != plan.dtype:
        raise UnsupportedError(
            f"The engine computes in {name} and the export is {plan.dtype}, so it would round the"
            f" weights. Start it with --dtype {plan.dtype}, or export with dtype=torch.{name}."
        )


def check_no_activations(plan: Plan, engine: str) -> None:
    """For an engine that takes a folded export as a plain checkpoint."""
    name = next(iter(plan.activations), None) or plan.first_by_role.get("attr")
    if plan.layout == "folded" and name:
        raise UnsupportedError(
            f"{engine} cannot apply {name}, so it would not match the trainer. {WAYS_OUT}"
        )


def other_model(what: str, theirs: object, ours: object, remedy: str = RESTART) -> UnsupportedError:
    return UnsupportedError(
        f"The engine was started from another model or format: {what} is {theirs!r:.300} in the"
        f" engine and {ours!r:.300} in the update. {remedy}"
    )


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config with no `quantization_config`, in its sub-configs either."""
    return {
        key: without_quantization(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """A user's file may hold a value of any type under any key."""
    try:
        yield
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"The engine's {what} cannot be read: {type(error).__name__}: {error}. {RESTART}"
        ) from None


def _check_settings(plan: Plan, config: Mapping[str, Any]) -> None:
    unchecked = plan.config.get(UNCHECKED) or ()
    with _reading("config"):
        found = list(differences(plan.config, config))
    for key, theirs, ours in found:
        if key not in (unchecked if isinstance(unchecked, list) else [unchecked]):
            remedy = f"{RESTART} If it changes no output, set model.config.{UNCHECKED} = {[key]}."
            raise other_model(key, theirs, ours, remedy)


def _check_formats(plan: Plan, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Each linear layer has one format in both, however the two configs spell that."""
    sent, held = layer_formats(plan.layout, ours), layer_formats(plan.layout, theirs)
    packed, modules = packed_methods(plan), matrix_groups(plan)
    unlisted = set(unquantized_in_vllm(modules.keys() - packed, plan.config))
    for module in modules:
        if module not in packed and (module in unlisted or _NO_LINEAR.search(module)):
            continue
        expected = sent(module) if module in packed else None
        if (found := held(module)) != expected:
            raise _other_format(module, found, expected)
    if transforms_activations(theirs):
        raise other_model("the transform_config", theirs["transform_config"], None)
    # Engines then round scales to powers of two. Scales that already are such suit any engine.
    if theirs.get("scale_fmt") == "ue8m0" != ours.get("scale_fmt") and plan.layout == "fp8":
        remedy = f"{RESTART} Or quantize with the recipe fp8_block_ue8m0."
        raise other_model("scale_fmt", "ue8m0", ours.get("scale_fmt"), remedy)
    # The first release did not declare the cache in the fp8 layout.
    expected = declares_kv_cache(ours) or ("FP8" if has_kv_scales(plan) else None)
    found = declares_kv_cache(theirs)
    # vLLM takes the fp8 layout's cache from a flag alone, which `check_kv_cache` compares.
    if found != expected and (found or plan.layout != "fp8"):
        raise _other_format("the KV cache", found, expected)


def _other_format(what: str, theirs: str | None, ours: str | None) -> UnsupportedError:
    name = f"by their quantization_config, {what}"
    return other_model(name, theirs or "unquantized", ours or "unquantized")
