# ruff: noqa: SLF001  (ModelOpt's list of the classes that it patches is private)
"""Checkpoints that keep a model's quantizers."""

from modelopt.torch.opt.plugins import huggingface

from qexport.training.backend import register_backend


def enable_checkpointing() -> None:
    """Have `save_pretrained` write a model's quantizers, and `from_pretrained` restore them.

    `EngineRollouts` does this. Call it yourself in a new process, before loading the model.
    """
    register_backend()
    # ModelOpt's own switch also patches peft, which then cannot resume a quantized model.
    patches = huggingface._LIBRARY_CLASSES_FOR_PATCHING["transformers"]
    for owner, methods in zip(*patches, strict=True):
        huggingface.patch_pretrained_methods(owner, methods)
