"""Extends a recipe's usual exclusions from the names that they spell to all layers of that kind."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from qexport.sources import quantizers
from qexport.sources.module_kinds import ModuleKind, module_kinds
from qexport.training.renamed_rules import NamedQuantizer, fits

# As qexport's recipes and ModelOpt's spell them.
STANDS_FOR: dict[str, ModuleKind] = {
    "*lm_head*": "head",
    "*embed*": "embedding",
    "*router*": "router",
    "*conv[123]d*": "convolution",
    "*mixer.conv1d*": "convolution",
    "*vision*": "tower",
    "*visual*": "tower",
    "*vision_tower*": "tower",
}


def exclude_by_kind(
    rules: Sequence[Any], model: nn.Module, named: Callable[[], Sequence[NamedQuantizer]]
) -> None:
    """Switch off the quantizers of each kind of layer that the rules exclude.

    One stays on if a later rule switched it on, or a rule that asks for such layers alone.
    `named` lists all the model's quantizers, which is seldom needed.
    """
    usual = {
        position: STANDS_FOR[rule["quantizer_name"]]
        for position, rule in enumerate(rules)
        if rule["quantizer_name"] in STANDS_FOR
        and not rule["enable"]
        and not rule.get("parent_class")
    }
    if not usual or not (kinds := module_kinds(model)):
        return
    kind_of = {each: kind for module, kind in kinds.items() for each in module.modules()}
    last = {kind: position for position, kind in usual.items()}
    named = functools.cache(named)
    if any(kind in last and quantizers.is_enabled_stage(it) for it, kind in kind_of.items()):
        _switch_off(rules, named(), kind_of, last)
    towers = [position for position, kind in usual.items() if kind == "tower"]
    others = [name for name, module in model.named_modules() if module not in kind_of]
    if any(fnmatch.filter(others, rules[it]["quantizer_name"]) for it in towers):
        _switch_on(rules, [each for each in named() if each.parent not in kind_of], towers)


def _switch_off(
    rules: Sequence[Any],
    named: Sequence[NamedQuantizer],
    kind_of: dict[nn.Module, ModuleKind],
    last: dict[ModuleKind, int],
) -> None:
    """`last` has the position of each kind's last exclusion."""

    @functools.cache
    def is_general(position: int) -> bool:
        return any(each.parent not in kind_of and _matches(rules[position], each) for each in named)

    enabling = [position for position, rule in enumerate(rules) if rule["enable"]]
    for each in named:
        if (kind := kind_of.get(each.parent)) is not None and kind in last:
            hits = (it for it in enabling if _matches(rules[it], each))
            if all(it < last[kind] and is_general(it) for it in hits):
                _quantizer(each).disable()


def _switch_on(rules: Sequence[Any], decoders: Sequence[NamedQuantizer], towers: list[int]) -> None:
    """A layer of the decoder is no tower, even if it is called `vision_moe`."""
    others = [rule for position, rule in enumerate(rules) if position not in towers]
    for each in decoders:
        if any(_matches(rules[it], each) for it in towers):
            deciding = next((rule for rule in reversed(others) if _matches(rule, each)), None)
            if deciding is not None and deciding["enable"]:
                _quantizer(each).enable()


def _quantizer(named: NamedQuantizer) -> quantizers.Quantizer:
    return named.parent.get_submodule(named.attr)


def _matches(rule: Any, quantizer: NamedQuantizer) -> bool:
    names = (name for layer in quantizer.layers for name in layer)
    pattern = rule["quantizer_name"]
    return any(fnmatch.fnmatchcase(name, pattern) for name in names) and fits(
        rule, quantizer.parent
    )
