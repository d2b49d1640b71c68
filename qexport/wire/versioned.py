"""Reads JSON that says which version of its format it has."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import pydantic

T = TypeVar("T")


class UnreadableError(ValueError):
    """Its message continues a sentence about the text, such as "The plan ..."."""


class OtherVersionError(UnreadableError):
    pass


def read_versioned(
    text: str | bytes,
    validate: Callable[[dict[str, Any]], T],
    version: int,
    key: str = "format_version",
) -> T:
    """`validate` is pydantic's. It sees only a text whose `key` has this `version`."""
    try:
        fields = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise UnreadableError(f"is not valid JSON: {error}") from None
    found = fields.get(key) if isinstance(fields, dict) else None
    if found != version:
        raise OtherVersionError(
            f"has {key.replace('_', ' ')} {found!r:.20}, and this qexport reads {version}"
        )
    try:
        return validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UnreadableError(f"is malformed at {place}: {first['msg']}") from None
