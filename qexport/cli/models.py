"""Loads the model that a command names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from modelopt.torch.opt import enable_huggingface_checkpointing
from safetensors import SafetensorError

from qexport.arguments import usable_device
from qexport.errors import InputError, QExportError
from qexport.formats.dtypes import dtype_named
from qexport.training.backend import register_backend
from qexport.training.quiet import quiet

_MODELOPT_STATE = "modelopt_state.pth"
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", _MODELOPT_STATE]


def load(name: str, dtype: str | None, device: str) -> Any:
    """The model with its weights, and with its quantizers if it was saved with them."""
    config = _config(name)
    if getattr(config, "quantization_config", None) is not None:
        raise InputError(f"{name} holds packed weights. Name the full-precision model instead.")
    target = usable_device(device)
    with _loading(name), quiet():
        folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=_HUB_FILES)
        if (Path(folder) / _MODELOPT_STATE).is_file():
            register_backend()
            enable_huggingface_checkpointing()
        model, info = _auto_class(config).from_pretrained(
            folder, dtype=dtype or "auto", output_loading_info=True
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the model's tensors, {missing[0]} first.")
    if lost := sorted(key for key in info["unexpected_keys"] if "_quantizer" in key):
        raise InputError(
            f"{name} has quantizer state, such as {lost[0]}, and no {_MODELOPT_STATE} to go with"
            " it. Save it again after modelopt.torch.opt.enable_huggingface_checkpointing()."
        )
    return model.to(target)


def outline(name: str, dtype: str | None) -> Any:
    """The model on the meta device, from its config alone."""
    config = _config(name)
    vars(config).pop("quantization_config", None)
    chosen = dtype_named(dtype) if dtype else config.dtype or torch.bfloat16
    with _loading(name), torch.device("meta"):
        return _auto_class(config).from_config(config, dtype=chosen)


def _config(name: str) -> Any:
    path = Path(name)
    if not path.exists() and (name.startswith((".", "/", "~")) or name.endswith(".json")):
        raise InputError(f"{name} does not exist.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{name} has no config.json, so it is no Transformers model.")
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _auto_class(config: Any) -> Any:
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Transformers has no one error for a model that it cannot load."""
    try:
        yield
    except (QExportError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        damaged = " A weights file is damaged." if isinstance(error, SafetensorError) else ""
        raise InputError(f"{name} could not be loaded: {cause}{damaged}") from error
