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
    positions = {
        STANDS_FOR[rule["quantizer_name"]]: position
        for position, rule in enumerate(rules)
        if rule["quantizer_name"] in STANDS_FOR and not rule["enable"] and not rule["parent_class"]
    }
    kinds = module_kinds(model) if positions else {}
    kind_of = {each: kind for module, kind in kinds.items() for each in module.modules()}
    if not any(
        kind in positions and quantizers.is_enabled_stage(it) for it, kind in kind_of.items()
    ):
        return
    everything = named()
    ordinary = [each for each in everything if each.parent not in kind_of]

    @functools.cache
    def is_general(position: int) -> bool:
        return any(_matches(rules[position], each) for each in ordinary)

    enabling = [position for position, rule in enumerate(rules) if rule["enable"]]
    for each in everything:
        if (kind := kind_of.get(each.parent)) in positions:
            hits = (it for it in enabling if _matches(rules[it], each))
            if all(it < positions[kind] and is_general(it) for it in hits):
                each.parent.get_submodule(each.attr).disable()


def _matches(rule: Any, quantizer: NamedQuantizer) -> bool:
    names = (name for layer in quantizer.layers for name in layer)
    pattern = rule["quantizer_name"]
    return any(fnmatch.fnmatchcase(name, pattern) for name in names) and fits(
        rule, quantizer.parent
    )
