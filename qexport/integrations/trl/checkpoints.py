"""Checkpoints that keep a model's quantizers."""

from qexport.compat.modelopt import enable_transformers_checkpointing
from qexport.training.backend import register_backend


def enable_checkpointing() -> None:
    """Have `save_pretrained` write a model's quantizers, and `from_pretrained` restore them.

    `EngineRollouts` does this. Call it yourself in a new process, before loading the model.
    """
    register_backend()
    enable_transformers_checkpointing()
