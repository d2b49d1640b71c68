"""Mixtures whose checkpoints keep their experts stacked, and the weights that they train with."""

import torch

import qexport
from tests.support.exports import calibrate
from tests.support.shrink import shrunk

# As the makers' files and Transformers' model code have it.
TRANSPOSED = ("llama4", "gpt_oss", "aria")


def stacked(family, recipe=None, **changes):
    """Loaded from a checkpoint in which each layer's experts are one tensor."""
    model = shrunk(family, converted=not family.startswith("qwen3_5"), **changes)
    return model if recipe is None else qexport.quantize(model, recipe, calibration=calibrate)


@torch.no_grad()
def trained_stacks(model):
    """[experts, output, input] for each stack, by ModelOpt's quantizers, in the model's order."""
    transposed, found = model.config.model_type.startswith(TRANSPOSED), []
    for module in model.modules():
        for name, stack in module._parameters.items():
            lead = "" if name == "weight" else f"{name}_"
            if stack is None or stack.ndim != 3:
                continue
            if (own := getattr(module, f"{lead}weight_quantizers", None)) is not None:
                found.append(torch.stack([q(w) for q, w in zip(own, stack, strict=True)]))
            elif transposed and lead and hasattr(module, f"{lead}weight_quantizer"):
                found.append(getattr(module, f"{lead}weight_quantizer")(stack.mT.contiguous()))
    return found
