"""Applies a recipe's rules to quantizers that go by more names than their own."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from modelopt.torch.quantization.conversion import set_quantizer_by_cfg
from modelopt.torch.quantization.nn import QuantModuleRegistry
from torch import nn

from qexport.training.messages import listed


class NamedQuantizer(NamedTuple):
    """The quantizer `attr` of `parent`.

    Attributes:
        layers: For each of the checkpoint's layers that it serves, every name that a rule may use.
            The first is shown in messages.
    """

    parent: nn.Module
    attr: str
    layers: Sequence[Sequence[str]]


class Matches(NamedTuple):
    """The patterns that match a quantizer, and the names among which to look for a misspelt one."""

    patterns: set[str]
    names: set[str]


class Applied(NamedTuple):
    """
    Attributes:
        matched: The patterns that matched a quantizer.
        conflict: Where the rules treat layers differently that have one quantizer, if they do.
    """

    matched: set[str]
    conflict: str | None


def apply_rules(
    rules: Sequence[Any],
    named: Iterable[NamedQuantizer],
    visible: Callable[[str, Sequence[str]], Sequence[str]],
) -> Applied:
    """As ModelOpt applies them, in order, but by any name that is `visible` to a pattern."""

    def matches(pattern: str, names: Sequence[str]) -> bool:
        return bool(fnmatch.filter(visible(pattern, names), pattern))

    words = [re.findall(r"\w+", re.sub(r"\[.*?\]", " ", it["quantizer_name"])) for it in rules]
    matched, conflict = set(), None
    for parent, attr, layers in named:
        text = " ".join(name for names in layers for name in names)
        # Most rules are for other families, and a model may have 100,000 of these names.
        likely = [it for it, own in zip(rules, words, strict=True) if all(w in text for w in own)]
        hits = [[it for it in likely if matches(it["quantizer_name"], n)] for n in layers]
        matched |= {rule["quantizer_name"] for each in hits for rule in each}
        chosen = [[rule for rule in each if fits(rule, parent)] for each in hits]
        effects = list(map(_effect, chosen))
        if other := next((i for i, it in enumerate(effects) if it != effects[0]), None):
            conflict = conflict or listed([layers[0][0], layers[other][0]])
        local = [{**rule, "quantizer_name": attr, "parent_class": None} for rule in chosen[0]]
        set_quantizer_by_cfg(parent, local)
    return Applied(matched, conflict)


def conflict_message(recipe: str, conflict: str) -> str:
    return (
        f"{recipe} treats {conflict} differently, and the trainer has one quantizer for both. Give"
        " them the same rule. Experts share only their input's, so a rule for one of them can end"
        " in weight_quantizer*."
    )


def fits(rule: Any, parent: nn.Module) -> bool:
    kind = rule.get("parent_class")
    if kind and kind not in QuantModuleRegistry:
        raise ValueError(f"parent_class {kind!r} not found in QuantModuleRegistry")
    return not kind or isinstance(parent, QuantModuleRegistry[kind])


def _effect(rules: list[Any]) -> object:
    """What is left after them all. A disabled quantizer's other settings do not count."""
    if rules and not rules[-1]["enable"]:
        return False
    return next((rule["cfg"] for rule in reversed(rules) if rule["cfg"] is not None), None)
