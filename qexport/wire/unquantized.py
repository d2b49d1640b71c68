"""Which layers an export leaves unquantized, and why.

It goes by the plan's names and shapes, so it also explains a saved export and a Megatron model's.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from qexport.layouts.unquantized import unquantized_in_vllm

if TYPE_CHECKING:
    from qexport.wire.plan import Plan

VOCABULARY = "embedding or head"
OUTSIDE = "outside the decoder layers"
ROUTER = "router or shared expert's gate"
CONVOLUTION = "convolution"
ENGINE = "vLLM keeps it in 16 bits"
NO_QUANTIZER = "ModelOpt has no quantizer for it"
RECIPE = "not covered by the recipe"

_MOST_SHOWN = 4
_NUMBER = re.compile(r"(?<=\.)\d+(?![^.])")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(?![^.])")
# DBRX's experts, Aria's in Transformers 5.9, and DeepSeek-V4's grouped projection.
_NO_QUANTIZER = re.compile(r"\.(experts\.(mlp\.(w1|v1|w2)|fc[12])|attn\.wo_a|o_a_proj)$")

_Shapes = dict[str, tuple[int, ...]]


def unquantized_layers(plan: "Plan") -> dict[str, list[str]]:
    """The layers that have a matrix and no format, by reason. None if no weight has a format."""
    if not plan.schemes:
        return {}
    shapes, quantized = _plain_layers(plan), [_layer(name) for name in plan.schemes]
    vocabulary = [it for it in shapes if shapes[it][0] == plan.text_config.get("vocab_size")]
    decoder = _decoder_lists([*shapes, *quantized], quantized, vocabulary)
    mixtures = {it.partition(".experts.")[0] for it in (*shapes, *quantized) if ".experts." in it}
    engines = set(unquantized_in_vllm(shapes, plan.config))

    def reason(layer: str) -> str:
        if _list_of(layer) not in decoder:
            return VOCABULARY if layer in vocabulary and not _list_of(layer) else OUTSIDE
        if _ROUTER.search(layer) or (
            layer.rpartition(".")[0] in mixtures and shapes[layer][0] == 1
        ):
            return ROUTER
        if len(shapes[layer]) > 2 and "conv" in layer:
            return CONVOLUTION
        if _NO_QUANTIZER.search(layer):
            return NO_QUANTIZER
        return ENGINE if layer in engines else RECIPE

    found: dict[str, list[str]] = {
        it: [] for it in (VOCABULARY, OUTSIDE, ROUTER, CONVOLUTION, ENGINE, NO_QUANTIZER, RECIPE)
    }
    for layer in shapes:
        found[reason(layer)].append(layer)
    return {why: layers for why, layers in found.items() if layers}


def describe_unquantized(plan: "Plan") -> list[str]:
    """A line for each reason, however many layers and experts the model has."""
    by_reason = unquantized_layers(plan)
    quantized = [_layer(name) for name in plan.schemes]
    lines = []
    for why, layers in by_reason.items():
        others = [it for each in by_reason if each != why for it in by_reason[each]] + quantized
        names = _outermost(layers, others) if why == OUTSIDE else _patterns(layers, others)
        more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
        lines.append(f"{len(layers):,} unquantized, {why}: {', '.join(names[:_MOST_SHOWN])}{more}")
    return lines


def _plain_layers(plan: "Plan") -> _Shapes:
    """A stack of experts is a layer too, and so is a head that is tied to the embedding."""
    shapes = {
        spec.name: spec.shape
        for spec in plan.tensors
        if spec.role == "values" and spec.weight not in plan.schemes
    }
    shapes |= {name: shapes[other] for name, other in plan.aliases.items() if other in shapes}
    return {
        _layer(name): shape
        for name, shape in shapes.items()
        if (len(shape) > 1 if name.endswith(".weight") else len(shape) == 3 and "experts" in name)
        or _NO_QUANTIZER.search(name)
    }


def _layer(weight: str) -> str:
    return weight.removesuffix(".weight")


def _parents(layer: str) -> list[str]:
    return [layer[: dot.start()] for dot in re.finditer(r"\.", layer)]


def _list_of(layer: str) -> str:
    """The outermost numbered list that it is in, as `model.layers.`, if there is one."""
    number = _NUMBER.search(layer)
    return layer[: number.start()] if number else ""


def _decoder_lists(layers: Iterable[str], quantized: Iterable[str], beside: list[str]) -> set[str]:
    """Those nearest to the embedding, and among them any that are quantized."""
    chosen = set(map(_list_of, quantized))

    def rank(name: str) -> tuple[int, bool]:
        shared = (len({*_parents(name)} & {*_parents(it)}) for it in beside if not _list_of(it))
        return max(shared, default=0), name in chosen

    ranks = {name: rank(name) for name in set(map(_list_of, layers)) - {""}}
    best = max(ranks.values(), default=None)
    return {name for name in ranks if ranks[name] == best}


def _outermost(layers: Sequence[str], others: Iterable[str]) -> list[str]:
    """The largest modules that hold some of `layers`, and none of `others`."""

    def shortest(layer: str) -> str:
        return next((f"{it}.*" for it in _parents(layer) if it not in taken), layer)

    taken = {parent for layer in others for parent in _parents(layer)}
    return list(dict.fromkeys(_NUMBER.sub("*", shortest(layer)) for layer in layers))


def _patterns(layers: Sequence[str], others: Iterable[str]) -> list[str]:
    """As `model.layers.*.mlp.{gate_proj,up_proj}`, with numbers where not all layers are meant."""
    partial = {_NUMBER.sub("*", layer) for layer in others}
    members = defaultdict(list)
    for layer in layers:
        members[_NUMBER.sub("*", layer)].append(layer)
    leaves = defaultdict(list)
    for pattern, own in members.items():
        if pattern in partial:
            columns = zip(*map(_NUMBER.findall, own), strict=True)
            pattern = pattern.replace("*", "%s") % tuple(map(_numbers, columns))
        parent, _, leaf = pattern.rpartition(".")
        leaves[parent if "." in parent else ""].append(leaf if "." in parent else pattern)
    return [
        name
        for parent, own in leaves.items()
        for name in ([f"{parent}.{_braces(own)}"] if parent else own)
    ]


def _numbers(numbers: Iterable[str]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(map(int, numbers))):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    texts = ["..".join(map(str, run)) for run in runs]
    return texts[0] if len(runs) == len(runs[0]) == 1 else f"{{{','.join(texts)}}}"


def _braces(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{{{','.join(names)}}}"
