"""Makes vLLM quantize activations as the trainer does, for a folded export with its attributes."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from qexport.errors import UnsupportedError
from qexport.formats import FORMATS, WHOLE, Scheme, codec
from qexport.formats.dtypes import dtype_named
from qexport.wire.config import WAYS_OUT
from qexport.wire.plan import Plan
from qexport.worker.vllm import releases

_ATTENTION = ("q_bmm_quantizer", "k_bmm_quantizer", "v_bmm_quantizer")
_ATTRIBUTES = {
    "input_quantizer": ("_amax", "_pre_quant_scale"),
    "weight_quantizer": ("_svdquant_lora_a", "_svdquant_lora_b"),
    **dict.fromkeys(_ATTENTION, ("_amax",)),
}
# MLA multiplies by this weight without calling its layer.
_BYPASSED = ("kv_b_proj",)


@dataclass(frozen=True)
class Quantizer:
    scheme: Scheme | None
    amax: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        if self.scheme is None or x.numel() == 0:
            return x
        folded = codec.fold(x.reshape(-1, x.shape[-1]), self.scheme, self.amax)
        return folded.to(x.dtype).reshape(x.shape)

    def by_head(self, x: Tensor, head: int) -> Tensor:
        return x if self.scheme is None else self(x.reshape(-1, head)).reshape(x.shape)

    def splits(self, width: int) -> bool:
        """Whether a rank that holds `width` columns can quantize them on its own."""
        if self.scheme is None:
            return True
        columns = self.scheme.block[1]
        measures_all = columns == WHOLE or FORMATS[self.scheme.format].has_global_scale
        return not (self.scheme.dynamic and measures_all) and width % (columns or 1) == 0


@dataclass(frozen=True)
class Projection:
    """One of the trainer's layers, within a layer of vLLM's that may fuse several.

    Attributes:
        rows: Its rows in this rank's weight.
        columns: This rank's columns of its input.
        low_rank_rows: This rank's rows of its output.
    """

    quantizer: Quantizer
    scale: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None
    rows: slice
    columns: slice
    low_rank_rows: slice
    gathers: bool

    def inputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The input after the pre-quant scale, and after quantization too."""
        if self.scale is not None:
            x = x * self.scale.flatten()[self.columns].to(x.dtype)
        if self.gathers:
            return x, self.quantizer(tensor_model_parallel_all_gather(x))[..., self.columns]
        return x, self.quantizer(x)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        scaled, quantized = self.inputs(x)
        out = F.linear(quantized, weight[self.rows], None if bias is None else bias[self.rows])
        if self.low_rank is not None:
            a, b = self.low_rank[0][:, self.columns], self.low_rank[1][self.low_rank_rows]
            out = out + F.linear(F.linear(scaled, a.to(x.dtype)), b.to(x.dtype))
        return out


def applies_quantizers(plan: Plan) -> bool:
    """Whether vLLM must be given the plan when it starts, to quantize activations by it."""
    attributes = any(spec.role == "attr" for spec in plan.tensors)
    return plan.layout == "folded" and (attributes or bool(plan.activations))


class Activations:
    """Installs a plan's quantizers. Their attributes never move, so captured graphs stay valid."""

    def __init__(self, model: nn.Module, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._tensors = {
            spec.name: torch.ones(spec.shape, dtype=dtype_named(spec.dtype), device=device)
            for spec in plan.tensors
            if spec.role == "attr"
        }
        # Inside LoRA's wrappers, so that an adapter gets the input unquantized, as in training.
        modules = model.named_modules(remove_duplicate=False)
        self._model, self._modules = model, {name: _unwrapped(it) for name, it in modules}
        layers: dict[str, list[str | None]] = {}
        for module, attention in self._quantized_modules().items():
            name = self._rename(module)
            if self._on_another_stage(name):
                continue
            if attention:
                self._install_attention(module, name)
            else:
                fused, index, count = self._find_linear(module, name)
                layers.setdefault(fused, [None] * count)[index] = module
        for fused, members in layers.items():
            self._install_linear(self._modules[fused], members)

    @property
    def attributes(self) -> Mapping[str, Tensor]:
        return self._tensors

    def load(self, attributes: list[tuple[str, Tensor]]) -> None:
        for name, value in attributes:
            self._tensors[name].copy_(value)

    def _quantized_modules(self) -> dict[str, bool]:
        """The trainer's modules that have something to apply, and whether each is attention."""
        for name, activation in self._plan.activations.items():
            if activation.scheme is None:
                raise _cannot(name, "only ModelOpt has its format")
        modules = {}
        for name in (*self._tensors, *(f"{each}." for each in self._plan.activations)):
            module, quantizer, attribute = name.rsplit(".", 2)
            if quantizer not in _ATTRIBUTES or attribute not in ("", *_ATTRIBUTES[quantizer]):
                raise _cannot(name.rstrip("."), "vLLM's layers have no place for it")
            modules[module] = quantizer in _ATTENTION
        return modules

    def _rename(self, module: str) -> str:
        name = releases.renamed(self._model, f"{module}.weight")
        return name.removesuffix(".weight") if name else module

    def _on_another_stage(self, name: str) -> bool:
        while name and name not in self._modules:
            name = name.rpartition(".")[0]
        return type(self._modules[name]).__name__ in ("PPMissingLayer", "StageMissingLayer")

    def _find_linear(self, module: str, name: str) -> tuple[str, int, int]:
        """vLLM's layer, the module's place in it, and how many modules it fuses."""
        parent, dot, leaf = name.rpartition(".")
        fusions = {leaf: [leaf], **getattr(self._model, "packed_modules_mapping", {})}
        for fused, leaves in fusions.items():
            layer = self._modules.get(parent + dot + fused)
            linear = isinstance(layer, LinearBase) or leaf == "lm_head"
            if leaf in leaves and leaf not in _BYPASSED and layer is not None and linear:
                sizes = getattr(layer, "output_partition_sizes", [None])
                if len(leaves) in (1, len(sizes)):
                    return parent + dot + fused, leaves.index(leaf), len(leaves)
        raise _cannot(module, "vLLM computes that layer inside a fused kernel")

    def _quantizer(self, name: str) -> Quantizer:
        activation = self._plan.activations.get(name)
        scheme = activation.scheme if activation else None
        return Quantizer(scheme, self._tensors.get(f"{name}._amax"))

    def _install_attention(self, module: str, name: str) -> None:
        owner = self._modules.get(name)
        found = [each for each in owner.children() if isinstance(each, Attention)] if owner else []
        if len(found) != 1:
            raise _cannot(module, "vLLM's attention there does not take plain keys and values")
        quantizers = [self._quantizer(f"{module}.{each}") for each in _ATTENTION]
        head, inner = found[0].head_size, found[0].forward

        def forward(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
            pairs = zip(quantizers, (query, key, value), strict=True)
            states = [x if x is None else it.by_head(x, head) for it, x in pairs]
            return inner(*states, *args, **kwargs)

        # Not a hook: vLLM's Transformers backend calls `forward` itself.
        found[0].forward = forward

    def _install_linear(self, layer: Any, members: list[str | None]) -> None:
        sizes = layer.output_partition_sizes if len(members) > 1 else [layer.weight.shape[0]]
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        projections = [
            self._projection(layer, module, start, size)
            for module, start, size in zip(members, starts, sizes, strict=True)
        ]
        inner, first = layer.quant_method, projections[0]
        stateless = not any(
            projection.scale is not None
            or projection.low_rank
            or projection.quantizer.amax is not None
            for projection in projections
        )
        alike = stateless and all(
            projection.quantizer == first.quantizer for projection in projections
        )

        def apply_whole(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            return inner.apply(layer, first.inputs(x)[1].contiguous(), bias)

        def apply_each(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            # Each of the trainer's layers has an amax of its own, which any update may set apart.
            return torch.cat(
                [projection.output(x, layer.weight, bias) for projection in projections], dim=-1
            )

        whole = alike or (len(projections) == 1 and first.low_rank is None)
        layer.quant_method = copy.copy(inner)
        layer.quant_method.apply = apply_whole if whole else apply_each

    def _projection(self, layer: Any, module: str | None, start: int, size: int) -> Projection:
        quantizer = self._quantizer(f"{module}.input_quantizer")
        a, b = (
            self._tensors.get(f"{module}.weight_quantizer.{name}")
            for name in _ATTRIBUTES["weight_quantizer"]
        )
        ranks, rank = getattr(layer, "tp_size", 1), getattr(layer, "tp_rank", 0)
        columns = low_rank_rows = slice(None)
        gathers = False
        if isinstance(layer, RowParallelLinear):
            width = layer.input_size_per_partition
            columns = slice(rank * width, (rank + 1) * width)
            gathers = ranks > 1 and not quantizer.splits(width)
        elif b is not None:
            # Several ranks hold the same rows where KV heads are fewer than ranks.
            shard = rank * (len(b) // size) // ranks
            low_rank_rows = slice(shard * size, (shard + 1) * size)
        return Projection(
            quantizer,
            self._tensors.get(f"{module}.input_quantizer._pre_quant_scale"),
            None if a is None or b is None else (a, b),
            slice(start, start + size),
            columns,
            low_rank_rows,
            gathers,
        )


def _unwrapped(layer: nn.Module) -> nn.Module:
    return layer.base_layer if isinstance(layer, BaseLayerWithLoRA) else layer


def _cannot(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(f"vLLM cannot apply the quantizer of {name}: {cause}. {WAYS_OUT}")
