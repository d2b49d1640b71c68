"""Quantizing a model for training, and refreshing its ranges."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.opt import apply_mode
from modelopt.torch.quantization.mode import QuantizeModeRegistry
from modelopt.torch.quantization.model_calib import max_calibrate
from modelopt.torch.quantization.utils import is_quantized_linear
from torch import nn

from qexport.compat import fsdp1_hooks
from qexport.compat.modelopt import CALIBRATES_UNREACHED_WEIGHTS, is_nvfp4_static
from qexport.compat.torch import is_fsdp1
from qexport.errors import BadValueError, InputError, UnsupportedError
from qexport.sources import quantizers
from qexport.sources.fsdp1_root import with_fsdp1_root
from qexport.sources.megatron.chunks import is_megatron
from qexport.sources.wrappers import is_deepspeed, layers_of
from qexport.training import (
    amax,
    awq,
    backend,
    dataflow,
    flattened,
    megatron,
    rules,
    sharded,
    unloaded,
)
from qexport.training.calibration import ForwardLoop, forward_loop
from qexport.training.guards import evaluating, undone_on_error
from qexport.training.loaders.recipes import Recipe, load_recipe
from qexport.training.quiet import quiet
from qexport.training.sites import Site, find_sites, is_adapter, weights

Model = TypeVar("Model")


def quantize(model: Model, recipe: Any, *, calibration: Any = None, tokenizer: Any = None) -> Model:
    """Insert and calibrate ModelOpt's quantizers in place, and return the model.

    Layers that engines fuse get one per-tensor range. If the call fails, the quantizers are taken
    out again. A model that any rank has on the meta device is calibrated once it is loaded, by its
    first forward pass or export, or by `recalibrate`. Ranges that a checkpoint restored are kept.

    Args:
        recipe: The name of one of qexport's or ModelOpt's recipes, a YAML path, or an `mtq` config.
        calibration: A JSON Lines or Parquet file, a data set, a data frame, texts, tensors of token
            ids, or a `forward_loop(model)`. Only recipes with static activation ranges or a search
            read it.
        tokenizer: For texts. By default, the one saved beside the model.
    """
    bare, loaded = _unquantized(model), load_recipe(recipe)
    if is_megatron(bare) and all(parameter.is_meta for parameter in bare.parameters()):
        raise InputError("The model has no weights to measure; load them before quantize().")
    megatron.require_support(bare, loaded)
    flattened.require_support(bare, loaded)
    loop = _loop(model, bare, calibration, tokenizer)
    measures = bool(loaded.methods) and not is_megatron(bare)
    if measures and unloaded.must_wait(bare, can_wait=set(loaded.methods) == {"max"}):
        _quantize_unloaded(bare, loaded, loop)
        return model
    if not unloaded.is_on_meta(bare):
        sharded.reshard(bare)
    if loop is None and rules.needs_data(loaded):
        raise _no_data(loaded)

    with evaluating(bare), contextlib.ExitStack() as stack:
        with undone_on_error(bare):
            every = _insert(bare, loaded)
            rules.check_runs(loaded, every, sharded.compute_device(bare))
            static = megatron.on_any_stage(bare, loaded.methods and _static_activations(every))
            if not static and not loaded.searches_with_data:
                loop = None
            elif loop is None:
                raise _no_data(loaded)
            folds = awq.folds(loaded, every) and not (is_megatron(bare) or sharded.is_sharded(bare))
            calls = stack.enter_context(dataflow.first_call(bare)) if folds else []
            _calibrate(bare, loaded, loop)
        # From here on the weights may depend on the quantizers' scales, so those must stay.
        if folds:
            awq.fold_scales(bare, calls)
        if folds or loaded.methods == ["max"]:
            # Without a forward pass, ModelOpt measures the base weight of a LoRA layer.
            amax.store(amax.measure_weights(bare, every))
        if loop is not None:
            amax.fill_unreached(every)
        amax.share_fused(every)
        if sharded.is_sharded(bare):  # its weights may be offloaded, and measured on the host
            amax.move(every, sharded.compute_device(bare))
    return model


def quantize_on_meta(model: Model, recipe: Any) -> Model:
    """Quantize a model that has no weights, to plan its export. Ranges are meta tensors.

    AWQ scales that `quantize` tries to fold are taken to fold, since only data can tell.
    """
    bare, loaded = _unquantized(model), load_recipe(recipe)
    if "svdquant" in loaded.methods:
        raise UnsupportedError(f"{loaded.name}: SVDQuant cannot be planned without the weights.")
    with undone_on_error(bare), evaluating(bare):
        _insert_placeholders(bare, loaded, _insert(bare, loaded))
    return model


def recalibrate(model: Model, *, calibration: Any = None, tokenizer: Any = None) -> Model:
    """Set the static weight ranges to those of the current weights, and return the model.

    With `calibration`, static activation and K/V ranges are measured afresh too. If the call
    fails, no range changes.
    """
    bare = _unwrap(model)
    if not megatron.on_any_stage(bare, find_sites(bare)):
        raise InputError("The model has no enabled quantizer; call qexport.quantize() first.")
    loop = _loop(model, bare, calibration, tokenizer)
    if (due := unloaded.due(bare)) is not None:
        due.recalibrate(loop)
    else:
        _measure(bare, loop)
    if not is_megatron(bare):
        fsdp1_hooks.install(bare)  # for a model that ModelOpt quantized or restored
    return model


def _measure(model: nn.Module, loop: ForwardLoop | None) -> None:
    every = find_sites(model)
    measured = amax.measure_weights(model, every)
    if loop is not None and megatron.on_any_stage(model, _static_activations(every)):
        loop = _audible(loop)
        with undone_on_error(model), evaluating(model), quiet(), _explained("recalibrate"):
            afresh = quantizers.calibrating_afresh([site.quantizer for site in every])
            with afresh, flattened.gathering(model):
                max_calibrate(model, loop)
            amax.fill_unreached(every)
    amax.store(measured)
    amax.share_fused(every)


def _quantize_unloaded(model: nn.Module, recipe: Recipe, loop: ForwardLoop | None) -> None:
    def refusal(cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{recipe.name}: {cause}, and the model has no weights yet on one rank or more. Load"
            " them before quantize(), with Accelerate's fsdp_cpu_ram_efficient_loading off, or"
            " choose a recipe such as int4_w4a16 or nvfp4."
        )

    if others := [name for name in recipe.methods if name != "max"]:
        raise refusal(f"{others[0]} needs the weights")
    with undone_on_error(model), evaluating(model):
        every = _insert(model, recipe)
        rules.check_runs(
            recipe, every, torch.device("cuda" if torch.cuda.is_available() else "cpu")
        )
        for site in every:
            if is_nvfp4_static(site.quantizer) or site.quantizer.bias is not None:
                raise refusal(f"{site.name} has static block scales or an offset")
        _insert_placeholders(model, recipe, every)
        unloaded.DeferredCalibration(model, loop, _measure)


def _insert_placeholders(model: nn.Module, recipe: Recipe, every: list[Site]) -> None:
    """Give the quantizers meta tensors where calibration would give them values."""
    if not recipe.methods:
        return
    scaled = recipe.scales_inputs and not awq.folds(recipe, every)
    for layer, weight, quantizer in weights(model):
        if quantizers.calibrates(quantizer):
            quantizers.set_placeholder_amax(quantizer, weight.to("meta"))
        if scaled and is_quantized_linear(layer):
            scale = weight.new_empty(weight.shape[-1])
            quantizers.set_attribute(layer.input_quantizer, quantizers.PRE_QUANT_SCALE, scale)
    dtype = next(model.parameters()).dtype
    for site in _static_activations(every):
        site.quantizer.amax = torch.empty((), dtype=dtype, device="meta")


def _loop(model: Any, bare: nn.Module, calibration: Any, tokenizer: Any) -> ForwardLoop | None:
    loop = forward_loop(bare, calibration, tokenizer)
    loop = megatron.pipeline_loop(model, loop, callable(calibration))
    if loop is None or is_megatron(bare):
        return loop
    # ModelOpt takes FSDP1's root and DeepSpeed's engine off, and the model needs them to run.
    outer = next(filter(is_deepspeed, layers_of(model)), bare if is_fsdp1(bare) else None)

    def run(inner: nn.Module) -> None:
        flattened.require_forward(inner)
        loop(outer or inner)
        sharded.reshard_fsdp1(outer or inner)

    return run


def _insert(model: nn.Module, recipe: Recipe) -> list[Site]:
    """Convert the model's layers and set up their quantizers, which have no ranges yet."""
    config = {"quant_cfg": recipe.rules, "algorithm": recipe.algorithm}
    if recipe.scales_inputs and any(map(is_adapter, model.modules())):
        raise UnsupportedError(
            f"{recipe.name}: ModelOpt would scale a LoRA layer's input and base weight but not its "
            "adapter, which changes the model. Choose a recipe without scales, such as int4_w4a16."
        )
    backend.register_backend()
    try:
        with quiet(), warnings.catch_warnings(), flattened.as_built(model) as built:
            # Its default, every rank as a replica, is right for ranges that FSDP2 and DDP share.
            warnings.filterwarnings("ignore", "Distributed training is initialized but no parallel")
            for chunk in megatron.chunks_of(built):
                apply_mode(chunk, [("quantize", config)], registry=QuantizeModeRegistry)
            if not is_megatron(model):
                fsdp1_hooks.install(built)
    except (ValueError, NotImplementedError) as error:
        raise UnsupportedError(f"{recipe.name}: ModelOpt cannot apply it: {error}") from error
    for site in find_sites(model):
        # A LoRA layer quantizes `W + BA`, and never the factors on their own.
        if {"lora_A", "lora_B"} & set(site.layer.split(".")):
            site.quantizer.disable()
    every = find_sites(model)
    megatron.warn_if_unconverted(model)
    # A pipeline stage may lack the layers that a recipe is for.
    if not megatron.on_any_stage(model, every) or every:
        with flattened.as_built(model) as built:
            rules.check_matches(recipe, built, every)
    device = sharded.compute_device(model)
    for site in every:
        if not site.is_fused_away:
            backend.install(site.quantizer, device, is_weight=site.is_weight)
    return every


def _calibrate(model: nn.Module, recipe: Recipe, loop: ForwardLoop | None) -> None:
    loop = None if loop is None else _audible(loop)
    try:
        with quiet(), _explained(recipe.name), flattened.gathering(model):
            if not isinstance(model, megatron.Chunks):
                mtq.calibrate(model, recipe.algorithm, loop)
            elif recipe.methods:
                max_calibrate(model, loop)
        if loop is not None and recipe.methods and not CALIBRATES_UNREACHED_WEIGHTS:
            amax.fill_unreached_weights(model)
    except BaseException as error:
        if recipe.searches_with_data and not isinstance(error, InputError):
            error.add_note(f"{recipe.name} may have changed some weights; load the model afresh.")
        raise


def _static_activations(every: list[Site]) -> list[Site]:
    return [site for site in every if not site.is_weight and quantizers.calibrates(site.quantizer)]


def _no_data(recipe: Recipe) -> InputError:
    return InputError(
        f"{recipe.name} needs calibration data. Pass calibration= (a JSON Lines or Parquet file, "
        "a data set, a data frame, texts, token ids or a forward_loop), or choose a recipe that "
        "needs none, such as fp8_channel."
    )


def _audible(loop: ForwardLoop) -> ForwardLoop:
    """The caller's loop keeps the caller's standard output while ModelOpt's is hidden."""
    stdout = sys.stdout

    def run(model: nn.Module) -> None:
        with contextlib.redirect_stdout(stdout):
            loop(model)

    return run


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turn ModelOpt's own refusals into qexport's errors. Others, the caller's too, pass."""
    try:
        yield
    except (AssertionError, ValueError, RuntimeError, ImportError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        own = frame.f_globals.get("__name__", "").startswith("modelopt.")
        if not own or isinstance(error, torch.OutOfMemoryError):
            raise
        if "values in amax" in str(error):
            raise BadValueError(
                "Calibration met NaN or infinity in a weight or an activation. Check the weights, "
                "and use bf16 if the model overflows in fp16."
            ) from error
        raise UnsupportedError(f"{what}: ModelOpt cannot calibrate this model: {error}") from error


def _unquantized(model: Any) -> nn.Module:
    bare = _unwrap(model)
    if any(quantizers.is_quantizer(module) for module in bare.modules()):
        raise InputError(
            "The model is quantized already. Use recalibrate() to refresh its ranges, or load it "
            "afresh for another recipe."
        )
    return bare


def _unwrap(model: Any) -> nn.Module:
    model = megatron.as_module(model)
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrap(model.module)
    if is_deepspeed(model):
        return _unwrap(layers_of(model)[1])
    compiled = dict(model.named_children()).get("_orig_mod")
    return with_fsdp1_root(model) if compiled is None else _unwrap(compiled)
