"""Lets ModelOpt convert and calibrate a model whose parameters FSDP1 or ZeRO-3 has flattened."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat.torch import is_fsdp1, own_modules, own_parameters
from qexport.errors import UnsupportedError
from qexport.sources import flat
from qexport.sources.quantizers import Quantizer
from qexport.sources.sharded import ShardedParam
from qexport.training import sharded
from qexport.training.loaders.recipes import Recipe


def require_support(model: nn.Module, recipe: Recipe) -> None:
    if flat.find(model) and (others := [name for name in recipe.methods if name != "max"]):
        raise UnsupportedError(
            f"{recipe.name}: {others[0]} works on whole weights, and FSDP1 or ZeRO-3 has flattened"
            " these. Quantize before sharding, or choose a recipe that only measures amax, such"
            " as int4_w4a16."
        )


def require_forward(model: nn.Module) -> None:
    """`zero.Init` partitions a model, and only the engine adds the hooks that gather it."""
    hooked = any(hasattr(module, "ds_id") for module in model.modules())
    if not hooked and any(map(flat.is_partitioned, model.parameters())):
        raise UnsupportedError(
            "Calibration runs the model, which ZeRO-3 cannot do before deepspeed.initialize or"
            " accelerator.prepare. Call qexport after that, with the engine, or load a model that"
            " was quantized and saved beforehand."
        )


@contextlib.contextmanager
def as_built(model: nn.Module) -> Iterator[nn.Module]:
    """The model without FSDP1's wrappers, and with meta tensors in place of flattened parameters.

    ModelOpt matches a recipe against names, and tells stacked experts by their parameters' shapes.
    """
    blanks = []
    with contextlib.ExitStack() as undo:
        for module, flats in flat.find(model).items():
            undo.callback(_restore, own_parameters(module), dict(own_parameters(module)))
            for attr, each in flats.items():
                if attr in vars(module):
                    undo.callback(vars(module).__setitem__, attr, vars(module).pop(attr))
                blank = nn.Parameter(torch.empty(each.shape, dtype=each.dtype, device="meta"))
                own_parameters(module)[attr] = blank
                blanks.append((module, attr, blank))
        for module in list(model.modules()):
            for attr, child in own_modules(module).items():
                if child is not None and is_fsdp1(child):
                    undo.callback(own_modules(module).__setitem__, attr, child)
                    own_modules(module)[attr] = child.get_submodule("_fsdp_wrapped_module")
        yield model.get_submodule("_fsdp_wrapped_module") if is_fsdp1(model) else model
        for module, attr, blank in blanks:
            if own_parameters(module).get(attr) is not blank:
                raise UnsupportedError(
                    f"ModelOpt replaces the {attr} of a {type(module).__name__}, which FSDP1 or"
                    " ZeRO-3 has flattened. Quantize before sharding."
                )


@contextlib.contextmanager
def gathering(model: nn.Module) -> Iterator[None]:
    """Inside, ModelOpt's calibration gets each flattened weight whole, one at a time."""
    by_module: dict[nn.Module, list[ShardedParam]] = {}
    params = sharded.quantized_params(model) if flat.find(model) else []
    for param in params:
        by_module.setdefault(param.module, []).append(param)
        if param.adapted_first:  # its quantizer comes with the base layer's
            by_module[param.weight_refs[0].owner] = []
    for module, own in by_module.items():
        vars(module)["iter_weights_for_calibration"] = functools.partial(_weights, own)
    try:
        yield
    finally:
        for module in by_module:
            del vars(module)["iter_weights_for_calibration"]


def _weights(own: list[ShardedParam]) -> Iterator[tuple[Tensor, Quantizer]]:
    for param in own:
        yield from sharded.seen_by_quantizers(param)


def _restore(slots: dict[str, Any], before: dict[str, Any]) -> None:
    slots.clear()
    slots.update(before)
