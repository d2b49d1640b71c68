"""One line for what ModelOpt's loader or pydantic found wrong with a recipe."""

from collections.abc import Iterator
from typing import Any

from qexport.training.textfiles import suggestion

_LOADER_KEYS = ("imports", "$import")


def explain(error: BaseException, content: dict[Any, Any], schema: Any) -> str:
    """`content` is what failed to load as the pydantic model `schema`."""
    from pydantic import ValidationError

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
    from modelopt.recipe.config import RecipeMetadataConfig
    from modelopt.torch.quantization import config

    sections = {
        "metadata": RecipeMetadataConfig,
        "quantize": config.QuantizeConfig,
        "quant_cfg": config.QuantizerCfgEntry,
        "cfg": config.QuantizerAttributeConfig,
    }
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _unknown_keys(each, schema, f"{place}[{index}]")
    elif isinstance(value, dict):
        known = [*schema.model_fields, *_LOADER_KEYS]
        for key, each in value.items():
            if key in known and key in sections:
                yield from _unknown_keys(each, sections[key], f"{place}.{key}".lstrip("."))
            elif key not in known and not _is_pattern(key, each, schema):
                hint = suggestion(key, known) or f" The keys are {', '.join(known)}."
                yield f"unknown key {key!r}{f' in {place}' if place else ''}.{hint}"


def _is_pattern(key: Any, value: Any, schema: Any) -> bool:
    """ModelOpt's older spelling of a rule has its pattern or class as the key."""
    in_rule = "quantizer_name" in schema.model_fields
    return (
        in_rule and isinstance(value, dict | list) and (key == "default" or not str(key).isalpha())
    )
