"""Quantizing a model for training, and refreshing its amax."""

import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.model_calib import max_calibrate
from modelopt.torch.quantization.utils import is_quantized_linear
from torch import nn

from qexport.compat import fsdp1_hooks, peft
from qexport.compat.modelopt import CALIBRATES_UNREACHED_WEIGHTS, is_nvfp4_static
from qexport.compat.modelopt_modes import apply_quantize, with_state
from qexport.compat.torch import is_fsdp1
from qexport.errors import BadValueError, InputError, UnsupportedError, printable
from qexport.sources import flat, folded, peaks, quantizers, wrappers
from qexport.sources.devices import computing_on
from qexport.sources.fsdp1_root import with_fsdp1_root
from qexport.sources.megatron.chunks import is_megatron
from qexport.sources.passes.watch import watch_passes
from qexport.sources.tokenizer_files import remember_tokenizer
from qexport.sources.training_device import compute_device, follow, training_device
from qexport.sources.walk import QuantizerRef, enabled_quantizers
from qexport.training import (
    amax,
    amax_plan,
    awq,
    backend,
    dataflow,
    experts,
    flattened,
    from_checkpoint,
    megatron,
    megatron_experts,
    requantize,
    rules,
    sharded,
    unloaded,
)
from qexport.training.calibration import forward_loop
from qexport.training.guards import evaluating, uncompiled, undone_on_error
from qexport.training.loaders.recipes import Recipe, RecipeLike, load_recipe
from qexport.training.quiet import quiet
from qexport.training.renamed_rules import Matches
from qexport.training.stored_scales import StoredScales
from qexport.training.types import AnyModel, Calibration, ForwardLoop, Model, Tokenizer
from qexport.training.weights import quantized_weights

logger = logging.getLogger(__name__)


def quantize(
    model: Model,
    recipe: RecipeLike,
    *,
    calibration: Calibration | None = None,
    tokenizer: Tokenizer | None = None,
    bridge: Any = None,
) -> Model:
    """Insert and calibrate ModelOpt's quantizers in place, and return the model.

    Layers that engines fuse get one per-tensor amax. If the call fails, the quantizers are taken
    out again. A model that any rank has on the meta device is calibrated once it is loaded, by its
    first forward pass or export, or by `recalibrate`. An amax that a checkpoint restored is kept.

    A folded model takes any recipe. With its own, it goes on from the amax that `fold_weights`
    kept, and needs no data.

    Args:
        recipe: The name of one of qexport's or ModelOpt's recipes, a YAML path, or an `mtq` config.
            Or a quantized checkpoint, as a folder or a name on the hub, whose formats, skipped
            layers and scales become the quantizers'. It needs no data.
        calibration: A JSON Lines or Parquet file, a data set, a data frame, texts, tensors of token
            ids, or a `forward_loop(model)`. Only recipes with a static activation amax or a
            search read it.
        tokenizer: For texts, and for `Export.save`. By default, the one saved beside the model.
        bridge: The Megatron-Bridge or mbridge object of a Megatron model, so that rules can use
            the checkpoint's names in a family that qexport does not know itself.
    """
    if bridge is not None and not is_megatron(model):
        raise InputError("bridge= is for Megatron-Core models. Leave it out for this one.")
    with megatron.changing(model):
        _quantize(model, recipe, calibration, tokenizer, bridge)
        follow(_bare(model))
    remember_tokenizer(model, tokenizer)
    return model


def _quantize(
    model: Model,
    recipe: RecipeLike,
    calibration: Calibration | None,
    tokenizer: Tokenizer | None,
    bridge: Any,
) -> Model:
    bare, loaded = _bare_unquantized(model), load_recipe(recipe)
    if is_megatron(bare) and all(parameter.is_meta for parameter in bare.parameters()):
        raise InputError("The model has no weights to measure; load them before quantize().")
    megatron.require_support(bare, loaded)
    flattened.require_support(bare, loaded)
    if loaded.checkpoint is not None:
        _quantize_as_checkpoint(bare, loaded)
        watch_passes(model)
        return model
    loop = _loop(model, bare, calibration, tokenizer)
    if _resume(bare, loaded, loop):
        watch_passes(model)
        return model
    measures = bool(loaded.methods) and not is_megatron(bare)
    if measures and unloaded.must_wait(bare, can_wait=set(loaded.methods) == {"max"}):
        _quantize_unloaded(bare, loaded, loop)
        watch_passes(model)
        return model
    if not unloaded.is_on_meta(bare):
        sharded.reshard(bare)
    if loop is None and rules.needs_data(loaded):
        raise _no_data(loaded)

    with evaluating(bare), contextlib.ExitStack() as stack:
        with undone_on_error(bare):
            refs = _insert(bare, loaded, bridge)
            megatron.route_as_engines(bare, calibrating=True)
            _check_runs(loaded, refs, compute_device(bare))
            static = megatron.on_any_stage(bare, loaded.methods and _static_activations(refs))
            if not static and not loaded.searches_with_data:
                loop = None
            elif loop is None:
                raise _no_data(loaded)
            folds = awq.folds(loaded, refs) and not (is_megatron(bare) or sharded.is_sharded(bare))
            calls = stack.enter_context(dataflow.first_call(bare)) if folds else []
            _calibrate(bare, loaded, loop)
        # From here on the weights may depend on the quantizers' scales, so those must stay.
        if folds:
            awq.fold_scales(bare, calls)
        if folds or loaded.methods == ["max"]:
            # Without a forward pass, ModelOpt measures the base weight of a LoRA layer.
            amax.store(amax.measure_weights(bare, refs))
        if loop is not None:
            amax.fill_unreached(refs)
        amax.share_fused(bare, refs)
        if sharded.is_sharded(bare):  # its weights may be offloaded, and measured on the host
            amax.move(refs, compute_device(bare))
    watch_passes(model)
    return model


def quantize_on_meta(model: Model, recipe: RecipeLike, bridge: Any = None) -> Model:
    """Quantize a model that has no weights, to plan its export. Each amax is a meta tensor.

    AWQ scales that `quantize` tries to fold are taken to fold, since only data can tell.
    """
    bare, loaded = _bare_unquantized(model), load_recipe(recipe)
    if "svdquant" in loaded.methods:
        raise UnsupportedError(f"{loaded.name}: SVDQuant cannot be planned without the weights.")
    with undone_on_error(bare), evaluating(bare):
        if loaded.checkpoint is None:
            _insert_placeholders(bare, loaded, _insert(bare, loaded, bridge))
        else:
            amax.share_fused(bare, _insert(bare, loaded, with_scales=False))
    return model


def _quantize_as_checkpoint(model: nn.Module, recipe: Recipe) -> None:
    waits = not is_megatron(model) and unloaded.must_wait(model, can_wait=True)
    if not waits:
        sharded.reshard(model)
    with undone_on_error(model), evaluating(model):
        refs, device = _insert(model, recipe), compute_device(model)
        if any(each.shard.spec is not None for each in sharded.quantized_params(model)):
            raise UnsupportedError(
                f"{recipe.name}: a checkpoint's scales cannot be divided for tensor or expert"
                " parallelism. Shard with FSDP alone, or use a recipe and export with like=."
            )
        activations = [ref for ref in refs if not ref.is_weight]
        backend.require_kernels(recipe.name, activations, device)
        amax.share_fused(model, refs)
        if waits:
            unloaded.DeferredCalibration(model, None, _measure)
            return
        amax.move(refs, device)
        if grown := StoredScales(model).refresh(model):
            logger.warning(
                "%d of the model's weights do not fit the scales of %s, so some scales were raised."
                " That is right for a model that has been trained on; otherwise load it with"
                " qexport.load_dequantized, or check that the two belong together.",
                grown,
                printable(recipe.name),
            )


def recalibrate(
    model: Model, *, calibration: Calibration | None = None, tokenizer: Tokenizer | None = None
) -> Model:
    """Set each static weight amax to that of the current weight, and return the model.

    A checkpoint's scale is kept until a weight has outgrown it.
    With `calibration`, the static amax of activations and of the KV cache is measured afresh too.
    If the call fails, no amax changes.
    """
    with megatron.changing(model):
        return _recalibrate(model, calibration, tokenizer)


def _recalibrate(
    model: Model, calibration: Calibration | None, tokenizer: Tokenizer | None
) -> Model:
    bare, planned = _planned(model) if calibration is None else (_bare(model), None)
    if not megatron.on_any_stage(bare, planned or enabled_quantizers(bare)):
        raise InputError("The model has no enabled quantizer; call qexport.quantize() first.")
    if planned is not None:
        planned()
        return model
    loop = _loop(model, bare, calibration, tokenizer)
    watch_passes(model)  # for a model that ModelOpt quantized or restored
    follow(bare)
    peaks.watch(bare)
    if not is_megatron(bare):
        fsdp1_hooks.install(bare)
    if (due := unloaded.due(bare)) is not None:
        due.recalibrate(loop)
    elif loop is not None:
        _measure(bare, loop)
    else:
        megatron.route_as_engines(bare, calibrating=False)
        amax_plan.plan(bare, model)()
    return model


def _planned(model: AnyModel) -> tuple[nn.Module, Callable[[], None] | None]:
    """`_bare`, and the last recalibration's plan if it still fits. That needs no walk."""
    outer = _without_optional_wrappers(model)
    if (planned := amax_plan.kept(outer, model)) is not None:
        return outer, planned
    bare = with_fsdp1_root(outer)
    return bare, None if bare is outer else amax_plan.kept(bare, model)


def _resume(model: nn.Module, recipe: Recipe, loop: ForwardLoop | None) -> bool:
    """Whether it is a folded model that can go on as it was. `loop` measures its activations."""
    if not megatron.on_any_stage(model, folded.records(model)):
        return False
    with undone_on_error(model):
        if not requantize.resume(model, recipe):
            return False
        backend.require_kernels(recipe.name, enabled_quantizers(model), compute_device(model))
        _measure(model, loop, keep_weights=True)
    peaks.watch(model)
    return True


def _measure(model: nn.Module, loop: ForwardLoop | None, keep_weights: bool = False) -> None:
    refs = enabled_quantizers(model)
    with computing_on(training_device(model)):  # an amax is exact anywhere, but LoRA's BA is not
        measured = amax.of_weights(refs) if keep_weights else amax.measure_weights(model, refs)
    if loop is not None and megatron.on_any_stage(model, _static_activations(refs)):
        loop = _with_stdout(loop)
        with undone_on_error(model), evaluating(model), quiet(), _translating_errors("recalibrate"):
            megatron.route_as_engines(model, calibrating=True)
            afresh = quantizers.calibrating_afresh([ref.quantizer for ref in refs])
            with (
                afresh,
                uncompiled(model),
                flattened.gathering(model),
                megatron_experts.unpaired(model),
            ):
                max_calibrate(model, loop)
            amax.fill_unreached(refs)
        # ModelOpt gave these an amax too, which a new run's state dict would have no place for.
        for stored in filter(quantizers.has_stored_scales, (ref.quantizer for ref in refs)):
            if quantizers.attribute(stored, quantizers.AMAX) is not None:
                quantizers.pop_attribute(stored, quantizers.AMAX)
    megatron.route_as_engines(model, calibrating=False)
    amax.store(measured)
    amax.share_fused(model, refs)
    StoredScales(model).refresh(model)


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
        refs = _insert(model, recipe)
        _check_runs(recipe, refs, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        for ref in refs:
            if is_nvfp4_static(ref.quantizer) or ref.quantizer.bias is not None:
                raise refusal(f"{ref.name} has static block scales or an offset")
        _insert_placeholders(model, recipe, refs)
        unloaded.DeferredCalibration(model, loop, _measure)


def _insert_placeholders(model: nn.Module, recipe: Recipe, refs: list[QuantizerRef]) -> None:
    """Give the quantizers meta tensors where calibration would give them values."""
    if not recipe.methods:
        return
    scaled = recipe.scales_inputs and not awq.folds(recipe, refs)
    for layer, weight, quantizer in quantized_weights(model):
        if quantizers.calibrates(quantizer):
            quantizers.set_placeholder_amax(quantizer, weight.to("meta"))
        if scaled and is_quantized_linear(layer):
            scale = weight.new_empty(weight.shape[-1])
            quantizers.set_attribute(layer.input_quantizer, quantizers.PRE_QUANT_SCALE, scale)
    dtype = next(model.parameters()).dtype
    for ref in _static_activations(refs):
        ref.quantizer.amax = torch.empty((), dtype=dtype, device="meta")


def _loop(
    model: AnyModel, bare: nn.Module, calibration: Calibration | None, tokenizer: Tokenizer | None
) -> ForwardLoop | None:
    loop = forward_loop(bare, calibration, tokenizer)
    loop = megatron.pipeline_loop(model, loop, callable(calibration))
    if loop is None or is_megatron(bare):
        return loop
    # ModelOpt takes FSDP1's root and DeepSpeed's engine off, and the model needs them to run.
    assert isinstance(model, nn.Module)
    outer = next(
        filter(wrappers.is_deepspeed, wrappers.chain(model)), bare if is_fsdp1(bare) else None
    )

    def run(inner: nn.Module) -> None:
        flattened.require_forward(inner)
        loop(outer or inner)
        flat.reshard_fsdp1(outer or inner)

    return run


def _insert(
    model: nn.Module, recipe: Recipe, bridge: Any = None, with_scales: bool = True
) -> list[QuantizerRef]:
    """Convert the model's layers and set up their quantizers. Only a checkpoint gives them amax."""
    requantize.require_no_scales(model)
    if recipe.scales_inputs and any(map(wrappers.is_lora_layer, model.modules())):
        raise UnsupportedError(
            f"{recipe.name}: ModelOpt would scale a LoRA layer's input and base weight but not its "
            "adapter, which changes the model. Choose a recipe without scales, such as int4_w4a16."
        )
    backend.register_backend()
    try:
        with quiet(), warnings.catch_warnings(), flattened.as_built(model) as built:
            # Its default, every rank as a replica, is right for an amax that FSDP2 and DDP share.
            warnings.filterwarnings("ignore", "Distributed training is initialized but no parallel")
            if recipe.checkpoint is not None:
                from_checkpoint.insert(built, recipe, with_scales)
                matches = Matches({"*"}, set())
                fsdp1_hooks.install(built)
            elif is_megatron(model):
                matches = megatron.insert(built, recipe, bridge)
            else:
                apply_quantize(built, recipe.config)
                matches = rules.with_checkpoint_names(recipe, built)
                experts.adapt_quantizers(built)
                fsdp1_hooks.install(built)
    except (ValueError, NotImplementedError) as error:
        raise UnsupportedError(f"{recipe.name}: ModelOpt cannot apply it: {error}") from error
    for ref in enabled_quantizers(model):
        # A LoRA layer quantizes `W + BA`, and never the factors on their own.
        if {"lora_A", "lora_B"} & set(ref.module_name.split(".")):
            ref.quantizer.disable()
    refs = enabled_quantizers(model)
    megatron.check_layers(model)
    # A pipeline stage may lack the layers that a recipe is for.
    rules.check_matches(recipe, built, matches, megatron.on_any_stage(model, refs))
    device = compute_device(model)
    for ref in refs:
        if not ref.is_in_attention_kernel:
            backend.install(ref.quantizer, device, is_weight=ref.is_weight)
        if ref.is_weight and ref.path.partition(".")[0] != "weight_quantizer":  # it is a stack's
            peft.mark(ref.quantizer)
    peaks.watch(model)
    return refs


def _check_runs(recipe: Recipe, refs: list[QuantizerRef], device: torch.device) -> None:
    rules.check_runs(recipe, refs, device)
    backend.require_kernels(recipe.name, refs, device)


def _calibrate(model: nn.Module, recipe: Recipe, loop: ForwardLoop | None) -> None:
    loop = None if loop is None else _with_stdout(loop)
    try:
        with (
            quiet(),
            _translating_errors(recipe.name),
            uncompiled(model),
            flattened.gathering(model),
            megatron_experts.unpaired(model),
        ):
            if not isinstance(model, megatron.Chunks):
                inner = model if is_fsdp1(model) else with_state(model)
                mtq.calibrate(inner, recipe.algorithm, loop)
            elif recipe.methods:
                max_calibrate(model, loop)
        if loop is not None and recipe.methods and not CALIBRATES_UNREACHED_WEIGHTS:
            amax.fill_unreached_weights(model)
    except BaseException as error:
        if recipe.searches_with_data and not isinstance(error, InputError):
            error.add_note(f"{recipe.name} may have changed some weights; load the model afresh.")
        raise


def _static_activations(refs: list[QuantizerRef]) -> list[QuantizerRef]:
    return [ref for ref in refs if not ref.is_weight and quantizers.calibrates(ref.quantizer)]


def _no_data(recipe: Recipe) -> InputError:
    return InputError(
        f"{recipe.name} needs calibration data. Pass calibration= (a JSON Lines or Parquet file, "
        "a data set, a data frame, texts, token ids or a forward_loop), or choose a recipe that "
        "needs none, such as fp8_channel."
    )


def _with_stdout(loop: ForwardLoop) -> ForwardLoop:
    """The caller's loop keeps the caller's standard output while ModelOpt's is hidden."""
    stdout = sys.stdout

    def run(model: nn.Module) -> None:
        with contextlib.redirect_stdout(stdout):
            loop(model)

    return run


@contextlib.contextmanager
def _translating_errors(what: str) -> Iterator[None]:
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


def _bare_unquantized(model: AnyModel) -> nn.Module:
    bare = _bare(model)
    requantize.require_unquantized(bare)
    return bare


def _bare(model: AnyModel) -> nn.Module:
    """The module that ModelOpt is given."""
    return with_fsdp1_root(_without_optional_wrappers(model))


def _without_optional_wrappers(model: AnyModel) -> nn.Module:
    module = megatron.as_module(model)
    if not isinstance(module, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")
    return wrappers.unwrap_optional(module)
