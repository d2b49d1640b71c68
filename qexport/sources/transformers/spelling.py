"""Mends the names that Transformers gives a checkpoint's tensors when it saves.

It loads through renaming rules, and saves by running them backwards. A rule such as `blocks` to
`layers` then also renames what was called `layers` all along. The checkpoint has the true names.
"""

import copy
import re
from collections.abc import Collection
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from qexport.layouts.families import rows_for
from qexport.sources.tokenizer_files import folder_of
from qexport.wire.checkpoint import stored_names

_DEEPSEEK_V4 = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    # Transformers 5.9 renames nothing inside a layer when it saves.
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.compressor\.indexer\.(q_b_proj|weights_proj)\.", r".indexer.\1."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.position_bias$", ".ape"),
    (r"\.sinks$", ".attn_sink"),
    (r"\.([qo]_[ab]|kv)_proj\.", r".w\1."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.shared_experts\.gate_proj\.", ".shared_experts.w1."),
    (r"\.shared_experts\.down_proj\.", ".shared_experts.w2."),
    (r"\.shared_experts\.up_proj\.", ".shared_experts.w3."),
)
# For a model that has no checkpoint, or one that Transformers saved with these very mistakes.
_MISNAMED: dict[str, tuple[tuple[str, str], ...]] = {
    "deepseek_v4": _DEEPSEEK_V4,
    "hy_v4": ((r"(\.mlp\.(shared_experts\.)?)linear_gate\.", r"\1gate_proj."),),
    "kimi_k25": ((r"^(language_model\.model\.)blocks\.", r"\1layers."),),
    "kimi_linear": ((r"\.block_sparse_moe\.((gate|up|down)_proj\.)", r".mlp.\1"),),
}


def true_names(model: Any, reverted: Collection[str]) -> dict[str, str]:
    """The maker's name for each of the names that Transformers would save."""
    renames = _renamings(model)
    if not renames:
        return {name: name for name in reverted}
    folder = folder_of(model.config)
    return _mended(model, _matched(renames, reverted, stored_names(folder) if folder else ()))


def names_among(model: Any, reverted: Collection[str], known: Collection[str]) -> dict[str, str]:
    """For each name that Transformers would save, the one in `known` that loads into its place."""
    names, held = _matched(_renamings(model), reverted, known), set(known)
    return names | _mended(model, {name: it for name, it in names.items() if it not in held})


def _mended(model: Any, names: dict[str, str]) -> dict[str, str]:
    for wrong, right in rows_for(_MISNAMED, {"model_type": model.config.model_type}):
        names = {name: re.sub(wrong, right, found) for name, found in names.items()}
    return names


def _renamings(model: Any) -> list[Any]:
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if isinstance(rule, WeightRenaming)]


def _matched(
    renames: list[Any], reverted: Collection[str], known: Collection[str]
) -> dict[str, str]:
    names = {name: name for name in reverted}
    unknown, unused = names.keys() - set(known), set(known) - names.keys()
    if unknown and unused:
        by_place = {
            place: name for name, place in _places(renames, known).items() if name in unused
        }
        places = _places(renames, reverted)
        names |= {name: by_place.get(places[name], name) for name in unknown}
    return names


def _places(renames: list[Any], names: Collection[str]) -> dict[str, str]:
    """What loading renames each to. Some rules act only after a name that sorts earlier."""
    rules, places = copy.deepcopy(renames), {}
    for name in sorted(names):
        place = name
        for rule in rules:
            place = rule.rename_source_key(place)[0]
        places[name] = place
    return places
