"""Finds a per-row amax that a checkpoint from another tensor-parallel size has misplaced.

Megatron reshards a gated `linear_fc1` as a gate and an up projection. ModelOpt saves its amax in
the order of the ranks, and only its own restore undoes that. Nothing in the loaded model tells
the earlier size, so each is tried against the amax of the weights.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qexport.compat.torch import own_modules
from qexport.errors import UnsupportedError
from qexport.sources import quantizers
from qexport.sources.megatron.chunks import ChunkModule, chunk_modules, language_model
from qexport.sources.megatron.groups import all_gather
from qexport.sources.megatron.tensors import tensors_of

_LOADS = "_qexport_loads"
_SIZES = range(1, 65)
_FAR_BETTER = 0.5
_FEWEST_ENTRIES = 16  # with fewer, a stale amax may fit another order by chance


class AmaxOrder:
    """Checks one MLP of each kind, since a checkpoint misplaces all of them alike."""

    def __init__(self, chunks: Iterable[Any]) -> None:
        self._chunks = list(chunks)
        self._due: dict[str, tuple[ChunkModule, Any]] = {}
        for chunk in self._chunks:
            if _LOADS not in vars(chunk):
                vars(chunk)[_LOADS] = 0
                chunk.register_load_state_dict_post_hook(_count_load)
            for item in chunk_modules(chunk):
                if item.path.endswith(".linear_fc1") and _has_gated_rows(item.module):
                    kind = "experts" if item.experts else item.path.split(".")[-2]
                    self._due.setdefault(kind, (item, chunk))

    def loads(self) -> int:
        """It grows whenever a state dict is loaded, after which the check is due again."""
        return sum(vars(chunk)[_LOADS] for chunk in self._chunks)

    def require_as_weights(self) -> None:
        """Every tensor-parallel rank calls this. It does nothing once it has passed."""
        found = {kind: _saved_size(*each) for kind, each in self._due.items()}
        self._due = {kind: self._due[kind] for kind, size in found.items() if size is not None}
        for kind, (item, _) in self._due.items():
            raise UnsupportedError(
                f"The amax of {item.path} is in the order that a tensor-parallel size of"
                f" {found[kind]} gives it, so its gate and up projections have each other's. That"
                " comes of loading a checkpoint at another size. Call qexport.recalibrate(model)"
                " after loading."
            )


def _count_load(chunk: nn.Module, _: object) -> None:
    vars(chunk)[_LOADS] += 1


def _has_gated_rows(linear: Any) -> bool:
    quantizer = own_modules(linear).get("weight_quantizer")
    if isinstance(quantizer, nn.ModuleList):
        quantizer = quantizer[0]
    if not quantizers.is_enabled_stage(quantizer) or not linear.config.gated_linear_unit:
        return False
    amax = quantizers.stored_amax(quantizer)
    return amax is not None and amax.ndim > 1 and len(amax) % 2 == 0


@torch.no_grad()
def _saved_size(item: ChunkModule, chunk: Any) -> int | None:
    """The other tensor-parallel size in whose order the amax fits the weights, if there is one."""
    layer = next(
        it.layer for it in tensors_of(item, chunk) if it.layer.weight_quantizer is not None
    )
    stored = quantizers.stored_amax(layer.weight_quantizer)
    assert stored is not None
    measured = quantizers.measure(layer.weight_quantizer, layer.master())
    both = torch.stack([it.flatten().float().cpu() for it in (stored, measured)])
    shards = [both]
    if item.ranks.size > 1:
        groups = language_model(chunk).pg_collection
        shards = all_gather(both, groups.expt_tp if item.experts else groups.tp)
    held, right = torch.cat(shards, dim=1).cpu().clamp(min=1e-30).log()
    if len(held) < _FEWEST_ENTRIES:
        return None
    right = _gate_then_up(right, len(shards))
    errors = {
        size: float((_gate_then_up(held, size) - right).std())
        for size in _SIZES
        if len(held) % (2 * size) == 0
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _FAR_BETTER * errors.get(len(shards), 0.0) else None


def _gate_then_up(entries: Tensor, size: int) -> Tensor:
    return entries.view(size, 2, -1).transpose(0, 1).flatten()
