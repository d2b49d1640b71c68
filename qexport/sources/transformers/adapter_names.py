"""The names and the config under which both peft and vLLM load an adapter."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from qexport.errors import UnsupportedError
from qexport.sources import lora
from qexport.sources.blank import blank_copy
from qexport.sources.transformers.adapter_layers import AdaptedLayer, AdaptedModel
from qexport.sources.transformers.names import CheckpointTensor, checkpoint_tensors
from qexport.sources.walk import Param, walk
from qexport.wire.adapter import PREFIX, SEND_WHOLE

_STACKED_IN_VLLM = ("gemma4", "gpt_oss", "interns1_pro", "qwen3_5", "qwen3_omni", "qwen3_vl")
"""Model types that start so take one A and B for all experts, whatever their checkpoint has."""
_OWN_NAMES = ("qwen2_vl", "qwen2_5_vl")
"""peft cannot load these under their checkpoint's names, and vLLM takes the model's own too."""
_EXPERT = re.compile(r"\.\d+\.\w+\.weight$")


class Piece(NamedTuple):
    """One A and B of the adapter's file, for `rows` of the layer or of one expert.

    Attributes:
        module: The checkpoint's name for those rows.
    """

    layer: AdaptedLayer
    module: str
    rows: range
    expert: int | None = None

    @property
    def names(self) -> tuple[str, str]:
        leaf = "lora_embedding_{}" if self.layer.is_embedding else "lora_{}.weight"
        a, b = (f"{PREFIX}{self.module}.{leaf.format(side)}" for side in "AB")
        return a, b

    @property
    def is_fused_by_peft(self) -> bool:
        """peft joins gate and up again as it loads them, and expects the config's own rank."""
        return self.expert is not None and len(self.rows) < self.layer.features[0]


def saved_tensors(
    model: Any, found: AdaptedModel, packed: bool
) -> dict[str, list[CheckpointTensor]]:
    """The checkpoint's tensors that each parameter of the base is in."""
    params = found.base
    if packed and (blank := blank_copy(model)) is not None:  # it has the weights' own shapes
        model, params = blank, [it for it in walk(blank) if isinstance(it, Param)]
    saved = defaultdict(list)
    for tensor in checkpoint_tensors(model, params):
        for param in tensor.params:
            saved[param.name].append(tensor)
    return saved


def pieces_of(layer: AdaptedLayer, saved: list[CheckpointTensor], model_type: str) -> list[Piece]:
    everything = range(layer.features[0])
    alone = len(saved) == 1 and len(saved[0].params) == 1
    is_conv1d = hasattr(layer.layer.get_base_layer(), "nf")
    if layer.experts > 1 and saved and (alone or model_type.startswith(_STACKED_IN_VLLM)):
        module = saved[0].name.removesuffix(".weight").rpartition(".")[0]
        module = module if alone else _EXPERT.sub("", saved[0].name)
        own = layer.name.rpartition(".")[0]
        module = module if module.endswith(own.rpartition(".")[2]) else own  # as Granite's
        return [Piece(layer, module + ".base_layer" * layer.depth, everything)]
    if alone and (saved[0].is_whole or is_conv1d):
        # peft takes a name that only lacks "model.", as a tower's may, for one without a prefix.
        keeps_own = model_type.startswith(_OWN_NAMES) or layer.name == f"model.{saved[0].name}"
        name = layer.name if keeps_own else saved[0].name
        return [Piece(layer, name.rpartition(".")[0], everything)]
    spans = [it.span for it in saved if it.span is not None and it.name.endswith(".weight")]
    if not saved or len(spans) < len(saved):
        raise UnsupportedError(
            f"{layer.name} is rearranged in the model's checkpoint, or absent from it, so an engine"
            f" has no name for its adapter. Leave it out of the LoRA config, or {SEND_WHOLE}."
        )
    return [
        Piece(layer, it.name.removesuffix(".weight"), range(span.first, span.last), span.expert)
        for it, span in zip(saved, spans, strict=True)
    ]


def config_of(model: Any, pieces: list[Piece]) -> dict[str, Any]:
    """peft's `adapter_config.json`. Every layer's `lora_alpha` is its rank, for a scaling of 1."""
    fused = [it for it in pieces if it.is_fused_by_peft]
    rank = max(it.layer.rank for it in fused or pieces)
    modules, parameters = set(), set()
    for piece in pieces:
        parent = piece.layer.name.rpartition(".")[0]
        if piece.is_fused_by_peft:  # peft looks for its name from before experts were stacked
            modules.add(f"{parent}.{piece.module.rpartition('.')[2]}")
        elif lora.adapts_parameter(piece.layer.layer):
            parameters.add(piece.layer.name)
        else:
            modules.add(parent)
    ranks = _rank_pattern({it.layer for it in pieces} - {it.layer for it in fused}, rank)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if model.can_generate() else None,
        "base_model_name_or_path": model.name_or_path or None,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": ranks,
        "alpha_pattern": dict(ranks),
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
    }


def _rank_pattern(layers: set[AdaptedLayer], usual: int) -> dict[str, int]:
    """One key for all layers of a kind if they agree, since loaders try each key on each name."""
    kinds: dict[str, dict[str, int]] = defaultdict(dict)
    for it in layers:
        name = re.escape(it.name if lora.adapts_parameter(it.layer) else it.name.rpartition(".")[0])
        kinds[re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", name)][name] = it.rank
    pattern: dict[str, int] = {}
    for kind, ranks in kinds.items():
        pattern |= {kind: min(ranks.values())} if len(set(ranks.values())) == 1 else ranks
    return {key: rank for key, rank in sorted(pattern.items()) if rank != usual}
