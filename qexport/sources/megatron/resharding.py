"""Finds a per-row amax that a checkpoint from another tensor-parallel size has misplaced.

Megatron reshards a gated `linear_fc1` as a gate and an up projection, and an `in_proj` by its
sections too. ModelOpt saves their amax in the order of the ranks, and only its own restore undoes
that. Nothing in the loaded model tells the earlier size, so each is tried against the weights.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qexport.compat.megatron import in_proj_sections
from qexport.errors import UnsupportedError
from qexport.sources import quantizers
from qexport.sources.megatron.chunks import ChunkModule, chunk_modules, language_model
from qexport.sources.megatron.groups import all_gather
from qexport.sources.megatron.tensors import ChunkTensor, tensors_of
from qexport.sources.quantizers import Quantizer

_LOADS = "_qexport_loads"
_SIZES = range(1, 65)
_FAR_BETTER = 0.5
_FEWEST_ENTRIES = 16  # with fewer, a stale amax may fit another order by chance


class _Fused(NamedTuple):
    """A weight of several `sections`, and a quantizer of it whose amax follows its rows."""

    tensor: ChunkTensor
    stage: Quantizer
    sections: tuple[int, ...]
    group: Any


class AmaxOrder:
    """Checks one weight of each kind, since a checkpoint misplaces all of them alike."""

    def __init__(self, chunks: Iterable[Any]) -> None:
        self._chunks = list(chunks)
        self._due: dict[str, _Fused] = {}
        for chunk in self._chunks:
            if _LOADS not in vars(chunk):
                vars(chunk)[_LOADS] = 0
                chunk.register_load_state_dict_post_hook(_count_load)
            for item in chunk_modules(chunk):
                if item.path.endswith((".linear_fc1", ".in_proj")):
                    kind = "experts" if item.experts else item.path.split(".")[-2]
                    if kind not in self._due and (found := next(_fused(item, chunk), None)):
                        self._due[kind] = found

    def loads(self) -> int:
        """It grows whenever a state dict is loaded, after which the check is due again."""
        return sum(vars(chunk)[_LOADS] for chunk in self._chunks)

    def require_as_weights(self) -> None:
        """Every tensor-parallel rank calls this. It does nothing once it has passed."""
        found = {kind: _saved_size(each) for kind, each in self._due.items()}
        self._due = {kind: self._due[kind] for kind, size in found.items() if size is not None}
        for kind, fused in self._due.items():
            raise UnsupportedError(
                f"The amax of {fused.tensor.item.path} is in the order that a tensor-parallel size"
                f" of {found[kind]} gives it, so its fused projections have each other's. That"
                " comes of loading a checkpoint at another size. Call qexport.recalibrate(model)"
                " after loading."
            )


def _count_load(chunk: nn.Module, _: object) -> None:
    vars(chunk)[_LOADS] += 1


def _fused(item: ChunkModule, chunk: Any) -> Iterator[_Fused]:
    text = language_model(chunk)
    sections: tuple[int, ...] = (1, 1) if text.config.gated_linear_unit else ()
    if item.path.endswith(".in_proj"):
        sections = in_proj_sections(chunk.get_submodule(item.path.rpartition(".")[0]))
    group = text.pg_collection.expt_tp if item.experts else text.pg_collection.tp
    for tensor in tensors_of(item, chunk) if sections else ():
        quantizer = tensor.layer.weight_quantizer
        for stage in () if quantizer is None else quantizers.stages(quantizer):
            amax = quantizers.stored_amax(stage) if stage.is_enabled else None
            if amax is not None and amax.ndim > 1 and len(amax) > 1:
                yield _Fused(tensor, stage, sections, group)


@torch.no_grad()
def _saved_size(fused: _Fused) -> int | None:
    """The other tensor-parallel size in whose order the amax fits the weights, if there is one."""
    stored = quantizers.stored_amax(fused.stage)
    assert stored is not None
    measured = quantizers.measure(fused.stage, fused.tensor.layer.master())
    both = torch.stack([it.flatten().float().cpu() for it in (stored, measured)])
    shards = all_gather(both, fused.group) if fused.tensor.item.ranks.size > 1 else [both]
    held, own = torch.cat(shards, dim=1).cpu().clamp(min=1e-30).log()
    right = _by_section(own, len(shards), fused.sections)
    if right is None or len(held) < _FEWEST_ENTRIES:
        return None
    orders = {size: _by_section(held, size, fused.sections) for size in _SIZES}
    errors = {size: float((it - right).std()) for size, it in orders.items() if it is not None}
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _FAR_BETTER * errors.get(len(shards), 0.0) else None


def _by_section(entries: Tensor, size: int, sections: tuple[int, ...]) -> Tensor | None:
    """From the order of `size` ranks, if that many can divide each section."""
    shares = [divmod(len(entries) * it, size * sum(sections)) for it in sections]
    if any(rest for _, rest in shares):
        return None
    parts = entries.view(size, -1).split([count for count, _ in shares], dim=1)
    return torch.cat([part.flatten() for part in parts])
