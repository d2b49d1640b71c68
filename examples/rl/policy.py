"""The model that is trained, and the export that is kept of it."""

from argparse import Namespace

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GradientCheckpointingLayer

import qexport
from rl.ranks import is_first_rank


def load(options: Namespace):
    """With fp32 weights, on its device. Under torchrun, FSDP2 shards it."""
    model = pretrained(options.model, torch.float32)
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    if options.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in layers:
            layer.training = True  # `train()` would also turn on dropout, which no engine has
    if not dist.is_initialized():
        return model.to(options.device)
    if options.prompts * options.samples % (ranks := dist.get_world_size()):
        raise qexport.InputError(f"--prompts times --samples must divide among {ranks} ranks.")
    precision = MixedPrecisionPolicy(param_dtype=options.dtype, reduce_dtype=torch.float32)
    for module in (*reversed(layers), model):
        fully_shard(module, mp_policy=precision)  # it moves each shard to its device
    return model


def pretrained(name: str, dtype: torch.dtype):
    """On the host. A quantized checkpoint, such as a run's `final/`, gives its decoded weights."""
    config = transformers.AutoConfig.from_pretrained(name)
    if getattr(config, "quantization_config", None):
        return qexport.load_dequantized(name, dtype=dtype)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    raise qexport.InputError(
        f"--model must be a causal or an image-text model, and {name} is a {config.model_type}."
    )


def final_export(model, options: Namespace, **arguments) -> qexport.Export:
    """What `final/` holds: packed, unless the recipe only folds."""
    if options.recipe == options.model:  # a quantized checkpoint goes on in its own form
        return qexport.export_for_rollout(model, like=options.model, **arguments)
    if options.recipe and options.layout == "folded":
        try:
            return _export(model, "compressed-tensors", arguments)
        except qexport.UnsupportedError as error:
            if is_first_rank():
                print(f"final/ will be folded, not packed. {str(error).splitlines()[0]}")
    return _export(model, options.layout, arguments)


def _export(model, layout: str, arguments: dict) -> qexport.Export:
    return qexport.export_for_rollout(model, layout=layout, dtype=torch.bfloat16, **arguments)
