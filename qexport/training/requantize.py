"""Quantizing a model again after its weights were folded."""

from torch import nn

from qexport.compat.modelopt_modes import was_quantized_with
from qexport.errors import InputError
from qexport.sources import folded, quantizers
from qexport.sources.walk import enabled_quantizers
from qexport.training import megatron
from qexport.training.loaders.recipes import Recipe


def require_unquantized(model: nn.Module) -> None:
    """Only a model that has no quantizers, or was folded, takes a recipe."""
    refs = enabled_quantizers(model)
    was_folded = megatron.on_any_stage(model, folded.records(model) or folded.looks_folded(model))
    if megatron.on_any_stage(model, any(ref.is_weight or not was_folded for ref in refs)):
        raise InputError(
            "The model is quantized already. Use recalibrate() to refresh its amax, or load it "
            "afresh for another recipe."
        )


def resume(model: nn.Module, recipe: Recipe) -> bool:
    """Switch the weight quantizers on with the amax that they kept, if the recipe is theirs."""
    records = folded.records(model)
    same = all(was_quantized_with(chunk, recipe.config) for chunk in megatron.chunks_of(model))
    resumable = same and all(each["resumable"] for each in records.values())
    if megatron.on_any_stage(model, not resumable) or not megatron.on_any_stage(model, records):
        return False
    for quantizer in records:
        del quantizer.__dict__[folded.ATTRIBUTE]
        quantizer.enable()
    return True


def require_no_scales(model: nn.Module) -> None:
    """New quantizers would drop the scales and low-rank terms that the old ones still apply."""
    holders = [
        name
        for name, each in model.named_modules()
        if quantizers.is_quantizer(each)
        and (quantizers.pre_quant_scale(each) is not None or quantizers.low_rank(each) is not None)
    ]
    if megatron.on_any_stage(model, holders):
        raise InputError(
            f"{holders[0] if holders else 'Another stage'} holds a scale or a low-rank term that"
            " the folded weights depend on. Quantize with the recipe that made it, or first call"
            " qexport.fold_weights(model), which folds it in too."
        )
