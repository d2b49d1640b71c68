"""Whether the layers that vLLM has built would compute what the trainer's do."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
import vllm
from torch import nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from qexport.errors import UnsupportedError
from qexport.formats import Scheme
from qexport.formats.dtypes import dtype_named
from qexport.layouts import base
from qexport.wire import layers
from qexport.wire.config import RESTART
from qexport.wire.plan import ATTRIBUTE_ROLES, Plan
from qexport.worker.vllm import mismatches
from qexport.worker.vllm.dry_run import Destinations
from qexport.worker.vllm.kernels import LayerKernel, absorbed_layers, kernel_of


def check_lora(destinations: Destinations, model: nn.Module, enabled: bool) -> None:
    """LoRA's wrappers rename parameters. Some loaders then raise, and some pass a tensor over."""
    if destinations.unknown and enabled:
        raise UnsupportedError(
            f"vLLM's loader finds no parameter for {destinations.unknown}. Some models' loaders"
            " miss the layers that LoRA has wrapped: start it without --enable-lora. If its model"
            " lacks that layer or format, start it from a saved export."
        )
    if destinations.unknown or destinations.failure:
        return
    names = {layer: name.replace(".base_layer", "") for name, layer in model.named_modules()}
    wrapped = [it.base_layer for it in names if isinstance(it, BaseLayerWithLoRA)]
    linear = [it for it in wrapped if isinstance(it, LinearBase)]
    experts = [it for layer in wrapped for it in layer.modules() if isinstance(it, RoutedExperts)]
    # One linear layer alone may take nothing, as in a tower that is not trained.
    for group in (linear, *([it] for it in experts)):
        if group and destinations.layers.keys().isdisjoint(group):
            raise UnsupportedError(
                f"vLLM would leave {names[group[0]]} as it is, since LoRA has renamed its"
                " parameters. Start it without --enable-lora."
            )


def check_parameters(plan: Plan, destinations: Destinations) -> list[str]:
    """Refuse tensors that have no parameter or one in another format, and unsound fused layers."""
    notes = mismatches.of_dequantized(plan, vllm.__version_tuple__[:2])
    if destinations.failure:
        return [
            *notes,
            "vLLM's model did not tell where it loads each tensor, so its layers were not checked"
            f" against the plan ({destinations.failure}).",
        ]
    if destinations.unknown:
        layers.check_known(plan, [destinations.unknown])
    linear = {it: names for it, names in destinations.layers.items() if isinstance(it, LinearBase)}
    groups = [_modules(plan, names) for names in linear.values()]
    layers.check_fused(plan, groups)
    for names in destinations.layers.values():
        for name, held in names.items():
            _check_dtype(plan, name, held)
    # Loaders pass over a scale or a bias that a layer lacks, without a word.
    taken = {name for names in destinations.layers.values() for name in names}
    served = {
        module
        for names, group in zip(linear.values(), groups, strict=True)
        for module in group
        if None not in names.values()  # a loader that converts a weight uses its scales up
    }
    dropped = (
        spec.name
        for spec in plan.tensors
        if spec.name not in taken and spec.role not in (*ATTRIBUTE_ROLES, "kv_scale")
        if _module(plan, spec.name) in served
    )
    layers.check_known(plan, dropped)
    rounded = *_rounded_values(plan, destinations), *_rounded_kv_scales(plan, destinations)
    return [*notes, *_dropped_layer(plan, taken, served), *rounded]


def _dropped_layer(plan: Plan, taken: set[str], served: set[str]) -> list[str]:
    """Only a note: loaders also drop on purpose, as the K and V of layers that share a cache."""
    parents = {module.rpartition(".")[0] for module in served} - {""}
    for spec in plan.tensors:
        is_matrix = spec.role in ("values", "codes") and len(spec.shape) == 2
        if is_matrix and spec.name not in taken and spec.name.rsplit(".", 2)[0] in parents:
            return [f"vLLM's model does not load {spec.name}, and computes without it."]
    return []


def _rounded_values(plan: Plan, destinations: Destinations) -> list[str]:
    """Only a note: they are exact for as long as the trainer's values fit in 16 bits."""
    for names in destinations.layers.values():
        for name, held in names.items():
            spec = plan.by_name[name]
            if (spec.role, spec.dtype) == ("values", "float32") and held and held.itemsize == 2:
                return [
                    f"vLLM rounds {name} to 16 bits, and the trainer keeps it in float32. That is"
                    " exact only while it holds a 16-bit checkpoint's values. To train it, cast it"
                    " in the trainer."
                ]
    return []


def _rounded_kv_scales(plan: Plan, destinations: Destinations) -> list[str]:
    for names in destinations.layers.values():
        for name, dtype in names.items():
            if plan.by_name[name].role == "kv_scale" and dtype not in (torch.float32, None):
                return [
                    "vLLM rounds the KV cache's scales to 16 bits in this layout."
                    ' With layout="compressed-tensors" it keeps them.'
                ]
    return []


def check_kernels(
    plan: Plan, destinations: Destinations, model: nn.Module
) -> tuple[list[str], list[str]]:
    """Refuse kernels that change weights. Returns how activations differ, and notes.

    Each kind of finding is told once, for the first layer that has it.
    """
    problems: dict[object, str] = {}
    notes: dict[object, str] = {}
    for layer, module, (weight, trained) in _packed_layers(plan, destinations, model):
        kernel = kernel_of(layer, trained)
        if kernel is None:
            notes.setdefault(None, f"vLLM's kernel for {module} is not known, and was not checked.")
        elif kernel.requantizes and weight == base.FP8_BLOCK:
            raise mismatches.requantizes(module)
        elif kernel.inputs != _plain(trained):
            problem = mismatches.other_activations(
                module, trained, kernel.inputs, kernel.name, experts=kernel.experts
            )
            problems.setdefault((kernel, trained), problem)
        elif trained and _rounds_otherwise(kernel, trained):
            notes.setdefault(trained, mismatches.other_rounding(module, trained))
    mla = [layer.quant_method for layer in absorbed_layers(model)]
    deep_gemm = any(getattr(it, "use_deep_gemm", False) for it in mla)
    mla_problems, mla_notes = mismatches.of_mla(plan, deep_gemm) if mla else ([], [])
    return [*problems.values(), *mla_problems], [*notes.values(), *mla_notes]


def _packed_layers(
    plan: Plan, destinations: Destinations, model: nn.Module
) -> Iterator[tuple[nn.Module, str, base.Method]]:
    """vLLM's packed layers, each with a name and with how the trainer runs it."""
    methods = layers.packed_methods(plan)
    for name in layers.dequantized_in_vllm(plan):
        del methods[name]
    for layer, names in destinations.layers.items():
        if module := next((it for it in _modules(plan, names) if it in methods), None):
            yield layer, module, methods[module]
    # The dry run may fail, or miss a layer that a loader copies into by itself. If the plan has
    # one method, that is the layer's.
    if len(kinds := set(methods.values())) == 1:
        for name, layer in model.named_modules():
            if layer not in destinations.layers and _holds_codes(layer):
                yield layer, name, next(iter(kinds))


def _holds_codes(layer: nn.Module) -> bool:
    own = layer.named_parameters(recurse=False)
    return any("weight" in name and not _is_plain(it.dtype) for name, it in own)


def _is_plain(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _check_dtype(plan: Plan, name: str, held: torch.dtype | None) -> None:
    spec = plan.by_name[name]
    sent = dtype_named(spec.dtype)
    if held is None or held == sent or spec.role not in ("codes", "values"):
        return
    is_plain = _is_plain(held)
    if spec.role == "codes" and is_plain:
        layers.check_unquantized(plan, [_module(plan, name)])
    # vLLM may keep codes under another dtype of their size, and a plain tensor in more bits.
    fits = held.itemsize == sent.itemsize if spec.role == "codes" else is_plain
    if not fits and (spec.role == "codes" or sent.is_floating_point):
        raise UnsupportedError(
            f"vLLM holds {name} as {str(held).removeprefix('torch.')}, and the update has it as"
            f" {spec.dtype}. {RESTART}"
        )


def _rounds_otherwise(kernel: LayerKernel, trained: Scheme) -> bool:
    rounds = trained.format == mismatches.POWER_OF_TWO
    return kernel.inputs == base.FP8_PER_GROUP and kernel.powers_of_two != {rounds}


def _plain(scheme: Scheme | None) -> Scheme | None:
    """As `LayerKernel.inputs` would describe it."""
    if scheme is not None and scheme.format == mismatches.POWER_OF_TWO:
        return replace(scheme, format=base.FP8_BLOCK.format)
    return scheme


def _module(plan: Plan, name: str) -> str:
    """As `packed_methods` calls it."""
    weight = plan.by_name[name].weight
    return weight.removesuffix(".weight") if weight in plan.schemes else weight.rpartition(".")[0]


def _modules(plan: Plan, names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(_module(plan, name) for name in names))
