"""The layers of a peft model that have LoRA, if an adapter alone can stand for what is trained."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from qexport.errors import InputError, UnsupportedError
from qexport.sources import lora, quantizers, wrappers
from qexport.sources.sharded import ShardedParam, walk_sharded
from qexport.sources.source import Sharding
from qexport.sources.walk import UNQUANTIZED, Param, join
from qexport.wire.adapter import SEND_WHOLE

_FACTOR = re.compile(rf"\.({'|'.join(lora.FACTORS)})\.")


@dataclass(frozen=True, eq=False)
class AdaptedLayer:
    """One of peft's layers.

    Attributes:
        name: That of the parameter which it adapts, as in the model without its wrappers.
        factors: A and B of each active adapter.
        depth: How many more of them are around it, for other parameters of its module.
    """

    name: str
    layer: Any
    factors: dict[str, tuple[Param, Param]]
    depth: int

    @property
    def experts(self) -> int:
        return self.layer.num_experts if lora.adapts_parameter(self.layer) else 1

    @property
    def rank(self) -> int:
        """Several adapters count as one, with their ranks side by side."""
        return sum(a.shape[0] for a, _ in self.factors.values()) // self.experts

    @property
    def features(self) -> tuple[int, int]:
        """Of the output and of the input."""
        a, b = next(iter(self.factors.values()))
        return b.shape[0], a.shape[1]

    @property
    def is_embedding(self) -> bool:
        return bool(self.layer.lora_embedding_A)

    def stacks(self, side: int) -> list[Tensor]:
        """Each adapter's A as [experts, rank, input], or its B as [experts, output, rank]."""
        found = [pair[side].tensor() for pair in self.factors.values()]
        return [lora.split_by_expert(it, self.experts, side) for it in found]


@dataclass(frozen=True)
class AdaptedModel:
    """Attributes:
    base: The tensors without the adapters, which are `factors`.
    """

    layers: list[AdaptedLayer]
    base: list[Param]
    factors: list[Param]
    sharding: Sharding | None


def find_adapters(wrapped: nn.Module) -> AdaptedModel:
    with lora.viewed("apart"):
        items, sharding = walk_sharded(wrapped)
    params = [item for item in items if isinstance(item, Param)]
    base = [it for it in params if not _FACTOR.search(it.name)]
    by_place = {(it.module, it.attr): it for it in params if _FACTOR.search(it.name)}
    around: dict[Any, list[Param]] = {}
    for param in base:
        if param.adapter is not None:
            around.setdefault(param.adapter, []).append(param)
    outer = {it.base_layer: it for it in around}
    layers = []
    for layer, own in around.items():
        attr = layer.parameter_name if lora.adapts_parameter(layer) else "weight"
        param = next((it for it in own if it.attr == attr), own[0])  # a packed one has other names
        # A layer that the model reads without calling it never gets its adapter.
        is_bypassed = attr in vars(param.module).get(UNQUANTIZED, ())
        if (live := wrappers.live_adapters(layer)) and not is_bypassed:
            name = join(param.name.rpartition(".")[0], attr)
            _require_separable(name, layer, live, param)
            factors = {it: _factors(layer, it, by_place) for it in live}
            layers.append(AdaptedLayer(name, layer, factors, _depth(layer, outer)))
    if not layers:
        raise InputError(
            "adapter_only=True needs a model with an active LoRA adapter, and this one has none, or"
            " has it merged or disabled. Pass what peft.get_peft_model returned, with its adapter"
            " on."
        )
    used = [it for layer in layers for pair in layer.factors.values() for it in pair]
    is_sharded = any(isinstance(each, ShardedParam) for each in params)
    return AdaptedModel(layers, base, used, sharding if is_sharded else None)


def require_frozen_base(model: nn.Module) -> None:
    """An engine keeps the base that it started from."""
    for name, parameter in model.named_parameters():
        if ".modules_to_save." in name:
            raise UnsupportedError(
                f"{name.partition('.modules_to_save.')[0]} is in peft's modules_to_save, and an"
                f" engine's adapter holds LoRA only. Put it in target_modules, or {SEND_WHOLE}."
            )
        if parameter.requires_grad and not _FACTOR.search(name):
            raise UnsupportedError(
                f"{name} is trainable and no part of the adapter, so the engine would never get"
                f" its new values. Freeze it, or {SEND_WHOLE}."
            )


def _depth(layer: Any, outer: dict[Any, Any]) -> int:
    return 1 + _depth(outer[layer], outer) if layer in outer else 0


def _factors(
    layer: Any, adapter: str, by_place: dict[tuple[nn.Module, str], Param]
) -> tuple[Param, Param]:
    if adapter in layer.lora_embedding_A:
        a, b = (by_place[it, adapter] for it in (layer.lora_embedding_A, layer.lora_embedding_B))
    else:
        linears = (wrappers.unwrap(it[adapter]) for it in (layer.lora_A, layer.lora_B))
        a, b = (by_place[it, "weight"] for it in linears)
    for factor in (a, b):
        if isinstance(factor, ShardedParam) and factor.shard.unsharded_shape != factor.shape:
            raise UnsupportedError(
                f"{factor.name} is under tensor parallelism. Shard the adapter with FSDP alone."
            )
        if len(factor.shape) != 2 or 0 in factor.shape:
            raise UnsupportedError(
                f"{factor.name} has the shape {list(factor.shape)}, and an engine's adapter is made"
                " of matrices. Adapt no convolution, and gather what the trainer has partitioned."
            )
    return a, b


def _require_separable(name: str, layer: Any, live: list[str], param: Param) -> None:
    """Refuse a layer that computes anything but `base(x) + BAx`."""
    if any(it in layer.lora_variant or layer.lora_bias.get(it) for it in live):
        raise UnsupportedError(
            f"{name} has a LoRA variant, such as DoRA or a LoRA bias, which an engine's adapter"
            " cannot hold. Train plain LoRA."
        )
    own = (it for it in layer.children() if quantizers.is_quantizer(it))
    is_packed = any(quantizers.is_real(ref.quantizer) for ref in param.weight_refs)
    in_experts = lora.is_inside_quantizer(layer) and param.changes(absorb=False)
    if in_experts or (not is_packed and any(map(quantizers.changes_values, own))):
        raise UnsupportedError(
            f"The trainer computes Q(W + BA) for {name}, and an adapter gives Q(W) + BA. Call"
            " qexport.quantize before peft, with no pre-quant scale on experts, or"
            f" {SEND_WHOLE}."
        )
