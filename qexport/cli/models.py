"""Loads the model that a command names."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from modelopt.torch.opt import enable_huggingface_checkpointing, restore_from_modelopt_state
from safetensors import SafetensorError

from qexport.arguments import usable_device
from qexport.compat.modelopt_loading import plain_from_config
from qexport.engines.local.checkpoint import load_dequantized
from qexport.errors import InputError, QExportError
from qexport.formats.dtypes import dtype_named
from qexport.layouts import FOLDED
from qexport.layouts.modelopt import QUANT_CONFIG_FILE
from qexport.training.backend import register_backend
from qexport.training.calibration import TokenBounds
from qexport.training.quiet import quiet
from qexport.wire import checkpoint

logger = logging.getLogger(__name__)

_MODELOPT_STATE = "modelopt_state.pth"
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", _MODELOPT_STATE]
_HEADS = {
    "ForSequenceClassification": transformers.AutoModelForSequenceClassification,
    "ForTokenClassification": transformers.AutoModelForTokenClassification,
}


def folder_of(name: str) -> Path:
    """Downloads it if it is a name on the hub."""
    _config(name)
    with _loading(name), quiet():
        local = os.path.exists(name)
        return Path(name if local else snapshot_download(name, allow_patterns=_HUB_FILES))


def token_bounds(folder: Path) -> TokenBounds:
    return TokenBounds.of(SimpleNamespace(config=_config(str(folder))))


def is_packed(name: str | Path) -> bool:
    config = _config(str(name))
    stated = (getattr(it, "quantization_config", None) for it in (config, config.get_text_config()))
    return any(stated) or Path(name, QUANT_CONFIG_FILE).is_file()


def has_modelopt_state(folder: str | Path) -> bool:
    return Path(folder, _MODELOPT_STATE).is_file()


def load(name: str, dtype: str | None, device: str) -> Any:
    """The model with its weights, and with its quantizers if it was saved with them.

    Packed weights are dequantized.
    """
    folder, target = folder_of(name), usable_device(device)
    if not folder.is_dir():
        raise InputError(f"{name} is a file. Name the folder that holds the model's weights.")
    if is_packed(folder):
        return load_dequantized(name, dtype=dtype_named(dtype) if dtype else None, device=target)
    _warn_if_folded(name, folder)
    if has_modelopt_state(folder):
        register_backend()
        with quiet():
            enable_huggingface_checkpointing()
    with _loading(name), quiet(), plain_from_config():
        model, info = _auto_class(_config(name)).from_pretrained(
            str(folder), dtype=dtype or "auto", output_loading_info=True
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of the model's tensors, {missing[0]} first.")
    if lost := sorted(key for key in info["unexpected_keys"] if "_quantizer" in key):
        raise InputError(
            f"{name} has quantizer state, such as {lost[0]}, and no {_MODELOPT_STATE} to go with"
            " it. Have the trainer save it again, after ModelOpt's"
            " enable_huggingface_checkpointing."
        )
    return model.to(target)


def tokenizer(name: str) -> Any:
    with _loading(f"The tokenizer {name}"):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def outline(name: str, dtype: str | None, with_quantizers: bool) -> Any:
    """The model on the meta device, from its config and any ModelOpt state beside that."""
    config = _config(name)
    _warn_if_folded(name, Path(name))
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    chosen = dtype_named(dtype) if dtype else config.dtype or torch.bfloat16
    with _loading(name), quiet(), plain_from_config(), torch.device("meta"):
        model = _auto_class(config).from_config(config, dtype=chosen)
        if with_quantizers and has_modelopt_state(name):
            register_backend()
            restore_from_modelopt_state(model, modelopt_state_path=Path(name, _MODELOPT_STATE))
        return model


def _warn_if_folded(name: str, folder: Path) -> None:
    if os.path.isfile(folder / checkpoint.PLAN_FILE):
        plan = checkpoint.read_plan(folder)
        if plan.layout == FOLDED and plan.schemes:
            logger.warning(
                "%s is a folded export. It loads as rounded weights, with no quantizer.", name
            )


def _config(name: str) -> Any:
    path = Path(name)
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.endswith(".json")):
        raise InputError(f"{name} does not exist.")
    if os.path.isdir(name) and not (path / "config.json").is_file():
        raise InputError(f"{name} has no config.json, so it is no Transformers model.")
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _auto_class(config: Any) -> Any:
    saved_as = (config.architectures or [""])[0]
    if head := next(filter(saved_as.endswith, _HEADS), None):
        return _HEADS[head]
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
