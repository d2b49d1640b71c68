"""The checkpoint that a config describes, which a Megatron model must fill exactly."""

import dataclasses
import json
import re
import types
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from qexport.errors import InputError
from qexport.formats.dtypes import dtype_name
from qexport.sources.megatron import names
from qexport.sources.megatron.families import FAMILIES
from qexport.sources.megatron.hf_config import HfConfig
from qexport.sources.source import MTP, ReadOptions, Source
from qexport.sources.tokenizer_files import tokenizer_files
from qexport.sources.transformers import source as transformers_source
from qexport.sources.transformers.architecture import shipped_class

_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_INCOMPLETE = (
    "Pass every virtual-pipeline chunk, a `group` with every stage and expert in it, and the"
    " config of this model."
)


@dataclass(frozen=True)
class Checkpoint:
    """
    Attributes:
        source: The same model in one process, without storage. It has no weights if Transformers
            has no class for the model.
        shapes: Of every tensor that is known beforehand, in order.
        mtp_layers: How many prediction layers the export holds.
    """

    source: Source
    shapes: dict[str, tuple[int, ...]]
    mtp_layers: int

    @property
    def text_config(self) -> dict[str, Any]:
        return self.source.config.get("text_config") or self.source.config

    def complete(self, experts: int | None, whole: Source) -> Source:
        """Once every rank's weights are known: refuse a gap, and settle the config."""
        held = {weight.name for weight in whole.weights}
        tied = not held & whole.aliases.keys()
        missing = [it for it in self.shapes if it not in held and it not in whole.aliases]
        missing = missing if self.shapes else self._missing_by_number(held, experts)
        if missing:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"No rank holds {missing[0]}{more}, which the config has. {_INCOMPLETE}"
            )
        config, skips = json.loads(json.dumps(whole.config)), dict(whole.skips)
        text = config.get("text_config") or config
        stated = [key for key in _MTP_COUNTS if text.get(key)]
        if stated and not self.mtp_layers:
            skips[MTP] = "the trainer holds no MTP layers, so the export's config has none"
        if stated or self.mtp_layers:
            text |= dict.fromkeys(stated or _MTP_COUNTS[:1], self.mtp_layers)
        if not tied:
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        aliases = whole.aliases if tied else {}
        return dataclasses.replace(whole, config=config, aliases=aliases, skips=skips)

    def _missing_by_number(self, held: set[str], experts: int | None) -> list[str]:
        missing = []
        for kind, count in (
            ("layer", self.text_config.get("num_hidden_layers")),
            ("expert", experts),
        ):
            seen = {int(it) for name in held for it in re.findall(rf"\b{kind}s\.(\d+)", name)}
            missing += [f"{kind} {it}" for it in range(count or 0) if seen and it not in seen]
        return missing


def read(config: HfConfig, dtype: torch.dtype, mtp_layers: int, bridged: bool) -> Checkpoint:
    if config.built is None:
        return Checkpoint(_without_class(config, dtype), {}, mtp_layers)
    source = _on_meta(config, dtype, bridged)
    shapes = {weight.name: weight.shape for weight in source.weights}
    shapes |= {name: shapes[target] for name, target in source.aliases.items()}
    family = FAMILIES.get(config.model_type)
    if family is not None and family.computes_as is not None:
        own = {"model_type": config.model_type, "architectures": [family.architecture]}
        source = dataclasses.replace(source, config=source.config | own)
    if family is not None and family.mtp is not None:
        shapes |= _prediction_layers(shapes, family.mtp, config.built, mtp_layers)
    return Checkpoint(source, shapes, mtp_layers)


def _on_meta(config: HfConfig, dtype: torch.dtype, bridged: bool) -> Source:
    kind = shipped_class(config.fields) if bridged else None
    build = transformers.AutoModelForCausalLM.from_config if kind is None else kind._from_config  # noqa: SLF001
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = build(config.built, dtype=dtype)
    except Exception as error:
        raise InputError(f"Transformers cannot build a model from hf_config: {error}") from error
    model.generation_config = None  # the folder's own file is copied instead
    return transformers_source.read(model, ReadOptions(dtype=dtype))


def _without_class(config: HfConfig, dtype: torch.dtype) -> Source:
    """For a family whose code is in its checkpoint."""
    fields = json.loads(json.dumps(config.fields, default=str)) | {"dtype": dtype_name(dtype)}
    fields.pop("torch_dtype", None)
    origin = types.SimpleNamespace(name_or_path=config.origin, auto_map=fields.get("auto_map"))
    tie = {f"{names.HEAD}.weight": f"{names.EMBEDDING}.weight"}
    return Source(
        config=fields,
        dtype=dtype,
        device=lambda: torch.device("meta"),
        weights=[],
        changed=lambda: False,
        aliases=tie if fields.get("tie_word_embeddings") else {},
        tokenizer_files=lambda: tokenizer_files(origin),
    )


def _prediction_layers(
    shapes: dict[str, tuple[int, ...]], mtp: names.PredictionLayers, config: Any, count: int
) -> dict[str, tuple[int, ...]]:
    """Each is like the last layer, with a few more tensors."""
    layers, width = config.num_hidden_layers, config.hidden_size
    last = f"model.layers.{layers - 1}."
    layer = {name.removeprefix(last): it for name, it in shapes.items() if name.startswith(last)}
    for own, target in mtp.own.items():
        layer[f"{target.modules[0]}.weight"] = (width, 2 * width) if own == "eh_proj" else (width,)
    layer |= {f"{copy}.weight": shapes[f"{module}.weight"] for module, copy in mtp.copies.items()}
    prefixes = (mtp.prefix_of(index, layers) for index in range(count))
    return {f"{prefix}.{name}": shape for prefix in prefixes for name, shape in layer.items()}
