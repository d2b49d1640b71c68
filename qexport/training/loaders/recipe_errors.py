"""One line for what is wrong with a recipe."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from qexport.arguments import did_you_mean


def check_sections(content: dict[Any, Any]) -> str | None:
    """What is wrong with a recipe's file outside its section `quantize`."""
    if unknown := _first_unknown(content, ["metadata", "quantize"], ""):
        return unknown
    if not isinstance(content.get("quantize"), dict):
        return "it has no section quantize, which holds quant_cfg and algorithm."
    if not isinstance(metadata := content.get("metadata", {}), dict):
        return "metadata must be a mapping, with a description."
    if unknown := _first_unknown(metadata, ["recipe_type", "description"], "metadata"):
        return unknown
    if (kind := metadata.get("recipe_type") or "ptq") != "ptq":
        return f"metadata.recipe_type is {kind!r:.100}, and qexport takes 'ptq'."
    return None


def check_bits(rules: list[Any]) -> str | None:
    """ModelOpt takes any text as a number of bits, which only a custom backend can read."""
    for rule in rules:
        stages = rule["cfg"] if isinstance(rule["cfg"], list) else [rule["cfg"]]
        for stage in stages:
            if not rule["enable"] or stage is None or stage.get("backend"):
                continue
            for key, held in (("num_bits", stage), ("scale_bits", stage.get("block_sizes") or {})):
                if isinstance(bits := held.get(key), str):
                    return (
                        f"{key} of {rule['quantizer_name']!r} is the text {bits!r:.100}. Write a"
                        " number without quotes, or exponent and mantissa bits such as [4, 3]."
                    )
    return None


def explain(error: BaseException, content: dict[Any, Any], schema: Any) -> str:
    """`content` is what failed to load as the pydantic model `schema`."""
    # A misspelt key first: the error that it causes is often about something else.
    if unknown := next(_unknown_keys(content, schema, ""), None):
        return unknown
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ValidationError):
        cause = cause.__cause__
    if cause is None:
        return " ".join(str(error).split())
    problem = cause.errors()[0]
    # Pydantic puts the names of a union's types among the keys.
    keys = [key for key in map(str, problem["loc"]) if key.isidentifier() and key.islower()]
    message = " ".join(problem["msg"].removeprefix("Value error, ").split())
    return f"{'.'.join(keys)}: {message}" if keys else message


def _unknown_keys(value: Any, schema: Any, place: str) -> Iterator[str]:
    from modelopt.torch.quantization import config

    from qexport.compat.modelopt import keys_of

    sections = {"quant_cfg": config.QuantizerCfgEntry, "cfg": config.QuantizerAttributeConfig}
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _unknown_keys(each, schema, f"{place}[{index}]")
    elif isinstance(value, dict):
        known = keys_of(schema)
        for key, each in value.items():
            if key in known and key in sections:
                yield from _unknown_keys(each, sections[key], f"{place}.{key}".lstrip("."))
            elif key not in known and not ("quantizer_name" in known and _is_pattern(key, each)):
                yield _unknown(key, known, place)


def _first_unknown(section: dict[Any, Any], known: list[str], place: str) -> str | None:
    return next((_unknown(key, known, place) for key in section if key not in known), None)


def _unknown(key: Any, known: list[str], place: str) -> str:
    hint = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
    where = f" in {place}" if place else ""
    return f"unknown key {key!r:.100}{where}.{hint}"


def _is_pattern(key: Any, value: Any) -> bool:
    """ModelOpt's older spelling of a rule has its pattern or class as the key."""
    return isinstance(value, dict | list) and (key == "default" or not str(key).isalpha())
