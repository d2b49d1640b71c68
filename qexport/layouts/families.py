"""Looks a model up in a table whose keys are the beginnings of Transformers' `model_type`."""

from collections.abc import Mapping
from typing import Any, TypeVar

Row = TypeVar("Row")


def rows_for(table: Mapping[str, tuple[Row, ...]], config: Mapping[str, Any]) -> list[Row]:
    """Those of the model, and of its language model. `"glm5_next"` covers `"glm5_next_text"`."""
    sections = [config, *(each for each in config.values() if isinstance(each, Mapping))]
    families = [str(section["model_type"]) for section in sections if "model_type" in section]
    return [
        row
        for start, rows in table.items()
        if any(family.startswith(start) for family in families)
        for row in rows
    ]
