"""The model that is trained, and the export that is kept of it."""

from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, GradientCheckpointingLayer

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
    """On the host. A packed export, such as a run's `final/`, gives its decoded weights."""
    config = AutoConfig.from_pretrained(name)
    if vars(config).pop("quantization_config", None) is None:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if not Path(name, "qexport").is_dir():
        raise qexport.InputError(f"--model: {name} is quantized; name the model in 16 bits.")
    served = qexport.LocalEngine(name).model
    model, decoded = AutoModelForCausalLM.from_config(config, dtype=dtype), served.state_dict()
    model.load_state_dict({key: decoded[key] for key in model.state_dict()})
    model.generation_config = served.generation_config
    return model.eval()


def final_export(model, options: Namespace, **arguments) -> qexport.Export:
    """What `final/` holds: packed, unless the recipe only folds."""
    if options.recipe and options.layout == "folded":
        try:
            return _export(model, "compressed-tensors", arguments)
        except qexport.UnsupportedError as error:
            if is_first_rank():
                print(f"final/ will be folded, not packed. {str(error).splitlines()[0]}")
    return _export(model, options.layout, arguments)


def _export(model, layout: str, arguments: dict) -> qexport.Export:
    return qexport.export_for_rollout(model, layout=layout, dtype=torch.bfloat16, **arguments)
