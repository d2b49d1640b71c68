"""The checkpoint that `hf_config` describes, which a Megatron model must fill exactly."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from qexport.compat.megatron import unsupported_settings
from qexport.errors import InputError, UnsupportedError
from qexport.sources.megatron import names
from qexport.sources.source import ReadOptions, Source
from qexport.sources.transformers import source

_SETTINGS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
}


def load_config(hf_config: Any) -> Any:
    """A Transformers config from one, from its fields, or from a folder or file that holds them."""
    if hf_config is None:
        raise InputError(
            "A Megatron model needs hf_config: the Transformers config of the checkpoint that it"
            " was made from, as AutoConfig.from_pretrained returns it."
        )
    folder = ""
    if isinstance(hf_config, str | os.PathLike):
        path = Path(hf_config)
        path = path / "config.json" if path.is_dir() else path
        try:
            hf_config, folder = json.loads(path.read_bytes()), str(path.parent)
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"hf_config: {path} cannot be read as JSON: {error}") from None
    elif isinstance(hf_config, transformers.PreTrainedConfig):
        # By its fields, so that a config class from the hub's remote code works too.
        hf_config, folder = hf_config.to_dict(), hf_config.name_or_path
    if not isinstance(hf_config, Mapping):
        raise InputError(
            "hf_config must be a Transformers config, a dict or a folder, not a"
            f" {type(hf_config).__name__}."
        )
    fields = copy.deepcopy(dict(hf_config))
    family = fields.pop("model_type", None)
    if family not in names.FAMILIES:
        raise UnsupportedError(
            f"hf_config has the model type {family!r}, and qexport knows Megatron's names for"
            f" {', '.join(names.FAMILIES)}."
        )
    fields.pop("quantization_config", None)
    try:
        config = transformers.AutoConfig.for_model(family, **fields)
    except Exception as error:
        raise InputError(f"hf_config is not a valid {family} config: {error}") from error
    config.name_or_path = folder
    return config


def require_match(megatron: Any, config: Any) -> None:
    """Refuse the differences that no tensor's shape would show."""
    settings = dict(_SETTINGS)
    if not megatron.multi_latent_attention:
        settings["num_query_groups"] = "num_key_value_heads"
    for own, other in settings.items():
        if getattr(megatron, own) != getattr(config, other):
            raise InputError(
                f"hf_config has {other}={getattr(config, other)}, and the Megatron model has"
                f" {own}={getattr(megatron, own)}. Pass the config of this model."
            )
    causes = unsupported_settings(megatron)
    if not megatron.gated_linear_unit:
        causes.append("its MLP has no gate")
    if causes:
        raise UnsupportedError(
            f"A {config.model_type} checkpoint cannot hold this Megatron model: {causes[0]}."
            " Build the model without that, and load its weights again."
        )


def read_reference(config: Any, dtype: torch.dtype) -> Source:
    """The names, shapes and order that the same model has in one process. It has no storage."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    except Exception as error:
        raise InputError(f"Transformers cannot build a model from hf_config: {error}") from error
    model.generation_config = None  # the folder's own file is copied instead
    return source.read(model, ReadOptions(dtype=dtype))


def expected_shapes(reference: Source, config: Any, mtp_layers: int) -> dict[str, tuple[int, ...]]:
    """Every tensor, in order. A prediction layer is like the last layer, with a few more."""
    shapes = {weight.name: weight.shape for weight in reference.weights}
    table, width = shapes[f"{names.EMBEDDING}.weight"], config.hidden_size
    shapes.setdefault(f"{names.HEAD}.weight", table)
    last = f"model.layers.{config.num_hidden_layers - 1}."
    layer = {name.removeprefix(last): it for name, it in shapes.items() if name.startswith(last)}
    layer |= {f"{target.modules[0]}.weight": (width,) for target in names.MTP.values()}
    layer |= {f"{module}.weight": table for module in names.MTP_COPIES.values()}
    layer["eh_proj.weight"] = (width, 2 * width)
    for number in range(config.num_hidden_layers, config.num_hidden_layers + mtp_layers):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes
