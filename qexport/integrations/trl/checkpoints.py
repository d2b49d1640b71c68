"""Checkpoints that keep a model's quantizers."""

from modelopt.torch.opt.plugins.huggingface import patch_pretrained_methods
from modelopt.torch.opt.plugins.transformers import pretrained_model_patch_methods
from transformers import PreTrainedModel

from qexport.training.backend import register_backend


def enable_checkpointing() -> None:
    """Have `save_pretrained` write a model's quantizers, and `from_pretrained` restore them.

    `EngineRollouts` does this. Call it yourself in a new process, before loading the model.
    """
    register_backend()
    # ModelOpt's own switch also patches peft, which then cannot resume a quantized model.
    patch_pretrained_methods(PreTrainedModel, pretrained_model_patch_methods)
