"""Reads `hf_config=`."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.utils import cached_file

from qexport.arguments import user_path
from qexport.compat.transformers import with_infinities
from qexport.errors import InputError
from qexport.sources.megatron.families import FAMILIES


class HfConfig(NamedTuple):
    """A checkpoint's config.

    Attributes:
        fields: As its maker stated them.
        built: In Transformers' class for it, which holds the defaults. `None` if there is none.
        origin: The folder or hub name that it came from, or "".
    """

    fields: dict[str, Any]
    built: Any
    origin: str

    @property
    def model_type(self) -> str:
        return self.fields["model_type"]


def load(hf_config: Any) -> HfConfig:
    """From a config, from its fields, or from the folder, file or hub model that holds them."""
    origin = ""
    if isinstance(hf_config, str | os.PathLike):
        hf_config, origin = _read(os.fspath(hf_config))
    elif isinstance(hf_config, transformers.PreTrainedConfig):
        # By its fields, so that a config class from the hub's remote code works too.
        hf_config, origin = hf_config.to_dict(), hf_config.name_or_path
    if not isinstance(hf_config, Mapping):
        raise InputError(
            "hf_config must be a Transformers config, a dict, a folder or a hub name, not a"
            f" {type(hf_config).__name__}."
        )
    fields = {key: it for key, it in hf_config.items() if key != "quantization_config"}
    fields = with_infinities(fields)
    if not isinstance(kind := fields.get("model_type"), str) or not kind:
        raise InputError("hf_config has no model_type. Pass the checkpoint's whole config.")
    kind = (kind in FAMILIES and FAMILIES[kind].computes_as) or kind
    if kind not in transformers.CONFIG_MAPPING:
        return HfConfig(copy.deepcopy(fields), None, origin)
    try:
        rest = {key: it for key, it in copy.deepcopy(fields).items() if key != "model_type"}
        built = transformers.AutoConfig.for_model(kind, **rest)
    except Exception as error:
        raise InputError(f"hf_config is not a valid {kind} config: {error}") from error
    built.name_or_path = origin
    return HfConfig(copy.deepcopy(fields), built, origin)


def _read(name: str) -> tuple[Any, str]:
    path = user_path(name)
    try:
        if path.exists() or path.is_absolute():
            path = path / "config.json" if path.is_dir() else path
            origin = str(path.parent)
        else:
            path, origin = Path(cached_file(name, "config.json")), name
        return json.loads(path.read_bytes()), origin
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"hf_config: {path} cannot be read as JSON: {error}") from None
