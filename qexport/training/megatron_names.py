"""The names by which a rule may address a Megatron model's quantizers.

They are the same at every parallelism, and include those of the same layers in Transformers.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from qexport.compat.modelopt import unquantized_rows
from qexport.compat.torch import own_modules
from qexport.sources.megatron import bridges, names
from qexport.sources.megatron.chunks import (
    ChunkModule,
    chunk_modules,
    is_paired,
    is_quantizers,
    language_model,
)
from qexport.sources.megatron.families import FAMILIES
from qexport.training.renamed_rules import NamedQuantizer

_Lookup = Callable[[str, int | None], list[list[str]]]
"""From a weight's name and its expert: the names of each checkpoint's weight that it holds."""

_EXPERTS = re.compile(r"\.experts(\.local_experts\.\d+)?\.linear_fc")
_STACKS = {"linear_fc1": "gate_up_proj", "linear_fc2": "down_proj"}
_AMBIGUOUS = re.compile(r"\[.*?\]|layers|down|up|proj|weight|input|quantizer|[\W\d_]")
_MEGATRONS = re.compile(r"\.(self_attention|linear_fc[12]|eh_proj)\b")
_GATES = re.compile(r"in_proj_(a|b|ba)\.weight$")


def visible(pattern: str, names: Sequence[str]) -> Sequence[str]:
    """Some words mean other layers in Megatron's names: it calls `q_a_proj` a `down_proj`."""
    if _AMBIGUOUS.sub("", pattern):
        return names
    return [name for name in names if not _MEGATRONS.search(name)] or names


def named_quantizers(chunk: Any, bridge: Any) -> Iterator[NamedQuantizer]:
    text = language_model(chunk)
    paired = bridge is None and is_paired(text)
    lookup = _in_families(text.config.num_layers // (1 + paired)) if bridge is None else _in(bridge)
    for item in list(chunk_modules(chunk)):
        name = names.in_pairs(item.name) if paired else item.name
        for attr, child in list(own_modules(item.module).items()):
            if child is None or not is_quantizers(child):
                continue
            if isinstance(child, nn.ModuleList):
                for index, expert in enumerate(item.experts):
                    yield NamedQuantizer(
                        child, str(index), _layers(item, name, attr, expert, lookup)
                    )
                continue
            experts: Any = item.experts or [None]
            if item.projection and ".local_experts." not in name:  # it serves all of a layer's
                experts = range(text.config.num_moe_experts)
            layers = [it for each in experts for it in _layers(item, name, attr, each, lookup)]
            yield NamedQuantizer(item.module, attr, layers)


def _layers(
    item: ChunkModule, name: str, attr: str, expert: int | None, lookup: _Lookup
) -> list[list[str]]:
    own, weight = [f"{name}.{attr}"], f"{name}.weight"
    if item.projection:
        grouped = _EXPERTS.sub(".experts.linear_fc", name)
        sequential = _EXPERTS.sub(f".experts.local_experts.{expert}.linear_fc", name)
        own = [f"{sequential}.{attr}", f"{grouped}.{attr}", f"{grouped}.{attr}.{expert}"]
        weight = f"{grouped}.weight{expert}"
    if name.endswith(".core_attention"):
        outputs = lookup(f"{name.rpartition('.')[0]}.linear_proj.weight", None)
        return [[*(f"{it.rsplit('.', 2)[0]}.{attr}" for each in outputs for it in each), *own]]
    found = lookup(weight, expert)
    if unquantized_rows(item.module):
        found = [each for each in found if not _GATES.search(each[0])]
    layers = [[_beside(it, attr) for it in each] + own for each in found]
    if item.projection and found:  # Transformers keeps a layer's experts in two stacks
        layer = re.split(r"\.(?:mlp|block_sparse_moe|mixer)\.", found[0][0])[0]
        stack = f"{layer}.mlp.experts.{_STACKS[item.projection]}_{attr}"
        layers = [[*each, stack, f"{stack}s.{expert}"] for each in layers]
    return layers or [own]


def _beside(weight: str, attr: str) -> str:
    return (
        f"{weight.removesuffix('weight')}{attr}"
        if weight.endswith(".weight")
        else f"{weight}_{attr}"
    )


def _in_families(layers: int) -> _Lookup:
    """A rule names the layers of one family, so there is no need to know which."""
    tables = {(id(it.layer), id(it.mtp)): (it.layer, it.mtp) for it in FAMILIES.values()}

    def lookup(name: str, expert: int | None) -> list[list[str]]:
        found = (names.tensor_names(name, expert, *each, layers) for each in tables.values())
        spellings = dict.fromkeys(each[0] for each in found if each is not None)
        return [list(each) for each in zip(*spellings, strict=True)]

    return lookup


def _in(bridge: Any) -> _Lookup:
    bridges.require_bridge(bridge)
    known = bridges.Names(bridge)
    return lambda name, _: [[it] for it in known.of(name)]
