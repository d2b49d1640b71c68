"""What a `quantization_config` says of each layer, read as engines read it.

Makers describe the same tensors in many ways, so configs are compared through this.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import Any

import regex  # type: ignore[import-untyped]

Config = Mapping[str, Any]
Describe = Callable[[str], str | None]
"""Gives words for a linear layer's format, or `None` if it is unquantized."""

FORMAT_KEYS = (
    "quantization", "format", "config_groups", "ignore", "kv_cache_scheme", "quant_algo",
    "group_size", "quantized_layers", "exclude_modules", "kv_cache_quant_algo", "fmt",
    "activation_scheme", "weight_block_size", "ignored_layers", "modules_to_not_convert",
    "store_dtype", "expert_dtype", "scale_fmt", "transform_config",
)  # fmt: skip
"""All the keys that are read here."""

_FUSED_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
}
# A multimodal model's layers have one of these in its checkpoint, its trainer and its engine.
_TEXT_PREFIXES = ("model.language_model.", "language_model.model.")
_ALGORITHMS = {"FP8_BLOCK_SCALES": "FP8_PB_WO"}
_GROUP_SIZES = {"NVFP4": 16, "W4A16_NVFP4": 16, "MXFP8": 32}
# Names for one code in each element, of the type that the weights' arguments give.
_UNPACKED = ("naive-quantized", "float-quantized", "int-quantized")
_MATCH_SECONDS = 2.0


def layer_formats(layout: str, config: Config) -> Describe:
    return _READERS[layout](config.get("quantization") or config)


def declares_kv_cache(config: Config) -> str | None:
    """Words for the format of the KV cache, if it is quantized."""
    inner = config.get("quantization") or config
    scheme = inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")
    if not isinstance(scheme, Mapping):
        return str(scheme).upper() if scheme else None
    words = f"{'FP' if scheme.get('type') == 'float' else 'INT'}{scheme.get('num_bits')}"
    strategy = scheme.get("strategy") or "tensor"
    words += "" if strategy == "tensor" else f" per {strategy}"
    return f"dynamic {words}" if scheme.get("dynamic") else words


def transforms_activations(config: Config) -> bool:
    """Whether the engine rotates them as it runs. A rotation of weights alone ends with them."""
    groups = (config.get("transform_config") or {}).get("config_groups") or {}
    places = (each["location"] for group in groups.values() for each in group.get("apply") or ())
    return any(not place.startswith("weight_") for place in places)


def _fp8(config: Config) -> Describe:
    names = config.get("ignored_layers") or config.get("modules_to_not_convert")
    block = config.get("weight_block_size")
    number = (config.get("fmt") or "e4m3").removeprefix("float8_").removesuffix("fn")
    words = f"{number} {f'in blocks of {list(block)}' if block else 'per tensor'}"
    words += f" with {config.get('activation_scheme') or 'dynamic'} activations"
    ignored = _matcher(names, parents=True)
    experts = config.get("store_dtype") or config.get("expert_dtype") or "fp8"

    def describe(module: str) -> str | None:
        # No engine's FP8 method applies to the head.
        if ignored(module) or module.endswith("lm_head"):
            return None
        return experts if ".experts." in module and experts != "fp8" else words

    return describe


def _modelopt(config: Config) -> Describe:
    ignored = _matcher(config.get("ignore", config.get("exclude_modules")), parents=True)
    layers = config.get("quantized_layers") or {}

    def describe(module: str) -> str | None:
        stated = config
        if str(config.get("quant_algo")).upper() == "MIXED_PRECISION":
            names = (it for name in _spellings(module) for it in (name, *_parents(name)))
            stated = next(filter(None, map(layers.get, names)), {})
        if ignored(module) or not stated.get("quant_algo"):
            return None
        name = str(stated["quant_algo"]).upper()
        size = int(stated.get("group_size") or _GROUP_SIZES[name]) if name in _GROUP_SIZES else 0
        return _ALGORITHMS.get(name, name) + (f" in groups of {size}" if size else "")

    return describe


def _mxfp4(config: Config) -> Describe:
    """Engines pack every expert and no other layer, whatever the config lists."""
    return lambda module: "MXFP4" if ".experts." in module else None


def _compressed_tensors(config: Config) -> Describe:
    ignored = _matcher(config.get("ignore"), parents=False)
    groups = [
        (_matcher(group.get("targets"), parents=False), group, _group_words(group, config))
        for group in (config.get("config_groups") or {}).values()
    ]
    for_linear = next((it for _, group, it in groups if "Linear" in group["targets"]), None)

    def describe(module: str) -> str | None:
        by_class = None if module.endswith("lm_head") else for_linear
        by_name = next((words for named, _, words in groups if named(module)), None)
        return None if ignored(module) else by_name or by_class

    return describe


def _group_words(group: Config, config: Config) -> str:
    storage = group.get("format") or config.get("format")
    storage = "unpacked" if storage in _UNPACKED else storage
    words = f"{storage}, with weights in {_argument_words(group.get('weights'))}"
    inputs, outputs = group.get("input_activations"), group.get("output_activations")
    words += f" and activations in {_argument_words(inputs)}" if inputs else ""
    return words + (f" and outputs in {_argument_words(outputs)}" if outputs else "")


def _argument_words(stated: Config | None) -> str:
    """Observers, and other settings of calibration, leave no trace in the tensors."""
    arguments = {key: value for key, value in (stated or {}).items() if value is not None}
    size = arguments.get("group_size")
    strategy = arguments.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    block = arguments.get("block_structure")
    extent = {
        "group": f"in groups of {size}",
        "tensor_group": f"in groups of {size} under a global scale",
        "block": f"in blocks of {re.findall('[0-9]+', str(block))}".replace("'", ""),
    }.get(strategy, f"per {strategy}")
    traits = {
        "dynamic ": arguments.get("dynamic"),
        "asymmetric ": not arguments.get("symmetric", True),
        "reordered ": arguments.get("actorder") in (True, "group", "dynamic"),
    }
    number = f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"
    return "".join(word for word, has in traits.items() if has) + f"{number} {extent}"


def _matcher(entries: Any, parents: bool) -> Callable[[str], bool]:
    """Entries are names, `re:` patterns or wildcards. With `parents`, any run of a name's parts."""
    entries = entries or ()
    if not isinstance(entries, list | tuple) or not all(isinstance(it, str) for it in entries):
        raise ValueError(f"{entries!r:.200} is no list of names")
    names, wildcards, patterns = set(), [], []
    for entry in entries:
        if entry.startswith("re:"):
            patterns.append(_pattern(entry))
        elif "*" in entry:
            wildcards.append(fnmatch.translate(entry))
        else:
            names.add(entry)
    if wildcards:  # as one, since a maker may list several for each layer
        patterns.append(re.compile("|".join(wildcards)).match)

    def matches(module: str) -> bool:
        spellings = _spellings(module)
        if any(match(name) for match in patterns for name in spellings):
            return True
        if parents:
            spellings = [
                tail for it in spellings for top in (it, *_parents(it)) for tail in _tails(top)
            ]
        return not names.isdisjoint(spellings)

    return matches


def _pattern(entry: str) -> Callable[[str], object]:
    """vLLM reads these with `regex`, which takes more than `re` does, and can give up."""
    try:
        compiled = regex.compile(entry.removeprefix("re:"))
    except regex.error as error:
        raise ValueError(f"{entry!r:.200} is no regular expression: {error}") from None

    def match(name: str) -> object:
        try:
            return compiled.match(name, timeout=_MATCH_SECONDS)
        except TimeoutError:
            raise ValueError(f"{entry!r:.200} takes too long to match {name}") from None

    return match


def _spellings(module: str) -> list[str]:
    """A layer goes by its own name, and by that of the engine's layer that holds it."""
    parent, dot, leaf = module.rpartition(".")
    found = [module]
    if stack := re.match(r".*\.experts(?=\.\d+\.)", module):
        found.append(stack[0])
    elif leaf in _FUSED_NAMES:
        found.append(parent + dot + _FUSED_NAMES[leaf])
    for start in _TEXT_PREFIXES:
        if module.startswith(start):
            return [other + it.removeprefix(start) for other in _TEXT_PREFIXES for it in found]
    return found


def _parents(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _tails(name: str) -> list[str]:
    return [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]


_READERS: dict[str, Callable[[Config], Describe]] = {
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
