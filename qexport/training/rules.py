"""What a recipe's rules match in a model, and whether they run on a device."""

import fnmatch
import functools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence

import torch
import yaml
from torch import nn
from transformers import PreTrainedModel

from qexport.arguments import did_you_mean
from qexport.compat.modelopt import usual_exclusions
from qexport.compat.modelopt_modes import apply_quantize
from qexport.errors import UnsupportedError, printable
from qexport.sources import quantizers
from qexport.sources.quantizers import Quantizer
from qexport.sources.transformers.names import checkpoint_tensors
from qexport.sources.walk import Param, QuantizerRef, join, walk
from qexport.training.exclusions import exclude_by_kind
from qexport.training.loaders.recipes import FOLDER, Recipe
from qexport.training.messages import listed
from qexport.training.quiet import quiet
from qexport.training.renamed_rules import (
    Applied,
    Matches,
    NamedQuantizer,
    apply_rules,
    conflict_message,
)

logger = logging.getLogger(__name__)

_EXPERT_INDEX = re.compile(r"(_quantizer)s?\.\d+(?![^.])")
"""ModelOpt also matches one expert's quantizer by the name that a plain layer's would have."""
_OTHER_QUANTIZERS = ("weight_quantizer", "bmm_quantizer")


def needs_data(recipe: Recipe) -> bool:
    """Whether the rules alone show that calibration must run the model."""
    static = False
    for rule in recipe.rules:
        pattern, config = rule["quantizer_name"], rule["cfg"]
        usual = bool(rule.get("parent_class")) if pattern == "*" else pattern in _usual_exclusions()
        if pattern == "*input_quantizer" and rule["enable"] and not rule.get("parent_class"):
            stages = config if isinstance(config, list) else [config]
            static = config is not None and any(map(quantizers.config_calibrates, stages))
        elif not pattern.endswith(_OTHER_QUANTIZERS) and (rule["enable"] or not usual):
            static = False  # only the model can tell what this rule leaves
    return recipe.searches_with_data or (bool(recipe.methods) and static)


def with_checkpoint_names(recipe: Recipe, model: nn.Module) -> Matches:
    """Finish applying the rules, which ModelOpt has matched against the modules' own names."""
    matches, named = _by_checkpoint_names(recipe, model)
    exclude_by_kind(recipe.rules, model, lambda: named or _named_quantizers(model, {}))
    return matches


def _by_checkpoint_names(recipe: Recipe, model: nn.Module) -> tuple[Matches, list[NamedQuantizer]]:
    """The matches, and the quantizers under the checkpoint's names too if a rule may use those.

    Transformers has other names for some layers than their checkpoint, as for stacked experts. If
    a rule matches only the checkpoint's, the rules are applied again, that one by those names.
    """
    names = {name for name, module in model.named_modules() if quantizers.is_quantizer(module)}
    names |= {_EXPERT_INDEX.sub(r"\1", name) for name in names}
    matched = {pattern for pattern in _patterns(recipe) if fnmatch.filter(names, pattern)}
    idle = [pattern for pattern in _patterns(recipe) if pattern not in matched]
    if not idle or not isinstance(model, PreTrainedModel):
        return Matches(matched, names), []
    named = _named_quantizers(model, _checkpoint_names(model))
    saved = {name for each in named for layer in each.layers for name in layer}
    if any(fnmatch.filter(saved, pattern) for pattern in idle):
        outcomes: list[Applied] = []

        def visible(pattern: str, layer: Sequence[str]) -> Sequence[str]:
            return layer if pattern in idle else [name for name in layer if name in names]

        def choose() -> None:
            outcomes.append(apply_rules(recipe.rules, named, visible))

        apply_quantize(model, recipe.config, choose)
        matched, conflict = outcomes[0]
        if conflict:
            raise UnsupportedError(conflict_message(recipe.name, conflict))
    return Matches(matched, names), named


def check_matches(recipe: Recipe, model: nn.Module, matches: Matches, enabled: bool) -> None:
    """Warn of rules that match no layer, and refuse a recipe that quantizes nothing."""
    idle, names = [it for it in _patterns(recipe) if it not in matches.patterns], matches.names
    found = ""
    if idle:
        found = f" No layer matches {listed([repr(each) for each in idle])}.{_hint(idle, names)}"
    if not enabled:
        raise UnsupportedError(
            f"{recipe.name} quantizes nothing in this {type(model).__name__}.{found} "
            "Choose a recipe that fits the model's layers."
        )
    if idle:
        logger.warning("%s", printable(f"{recipe.name}:{found}"))


def check_runs(recipe: Recipe, enabled: list[QuantizerRef], device: torch.device) -> None:
    """Refuse a format that has no kernel on this device now, and not at the first step."""
    if device.type == "cuda":
        return
    foreign = {
        repr(quantizers.signature(ref.quantizer)): ref
        for ref in reversed(enabled)
        if ref.is_in_attention_kernel or not quantizers.has_format(ref.quantizer)
    }

    def refusal(ref: QuantizerRef, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{recipe.name}: ModelOpt cannot run {ref.name} on {device.type}: {cause}. Move the "
            "model to a GPU first, or choose one of qexport's recipes, which run anywhere."
        )

    for ref in foreign.values():
        if ref.is_in_attention_kernel:
            raise refusal(ref, "it is part of a GPU attention kernel")
        try:
            with quiet():
                quantizers.try_out(ref.quantizer, torch.ones((256, 256), device=device))
        except Exception as error:
            raise refusal(ref, " ".join(str(error).split()).rstrip(".")) from error


def _patterns(recipe: Recipe) -> list[str]:
    """Those that are meant to match in every model."""
    meant = (
        it for it in recipe.rules if it["enable"] or it["quantizer_name"] not in _usual_exclusions()
    )
    return list(dict.fromkeys(rule["quantizer_name"] for rule in meant))


def _checkpoint_names(model: nn.Module) -> dict[Quantizer, list[str]]:
    saved: dict[Quantizer, list[str]] = defaultdict(list)
    for tensor in checkpoint_tensors(model, [it for it in walk(model) if isinstance(it, Param)]):
        expert = tensor.span and tensor.span.expert
        for param in tensor.params:
            weights = param.weight_refs
            weights = (
                weights[expert : expert + 1] if param.stacked and expert is not None else weights
            )
            for ref in filter(None, (*weights, param.input_ref)):
                saved[ref.quantizer].append(tensor.quantizer_name(ref))
    return saved


def _named_quantizers(model: nn.Module, saved: dict[Quantizer, list[str]]) -> list[NamedQuantizer]:
    found = []
    for path, parent in model.named_modules():
        for attr, child in () if quantizers.is_quantizer(parent) else parent.named_children():
            if quantizers.is_quantizer(child):
                own = [join(path, attr), _EXPERT_INDEX.sub(r"\1", join(path, attr))]
                layers = [[it, *own] for it in saved.get(child, ())]
                found.append(NamedQuantizer(parent, attr, layers or [own]))
    return found


def _hint(patterns: list[str], names: set[str]) -> str:
    known = {part for name in names for part in name.split(".")}
    words = (word for pattern in patterns for word in re.findall(r"[A-Za-z]\w+", pattern))
    unknown = (word for word in words if not any(word in part for part in known))
    return next(filter(None, (did_you_mean(word, known) for word in unknown)), "")


@functools.cache
def _usual_exclusions() -> frozenset[str]:
    """Patterns that recipes list for every family, most of which any one model lacks."""
    ours = yaml.safe_load((FOLDER / "fp8.yaml").read_bytes())["quantize"]["quant_cfg"]
    return frozenset(rule["quantizer_name"] for rule in (*usual_exclusions(), *ours))
