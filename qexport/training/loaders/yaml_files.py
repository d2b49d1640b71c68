"""Parses YAML within limits, with errors that name the line and the likely cause."""

import re
from pathlib import Path
from typing import Any

import yaml

from qexport.errors import InputError

MAX_DEPTH = 32
"""Of the nesting in one file, and of a chain of imports."""
MAX_VALUES = 200_000
"""In a recipe, once its aliases and imports are expanded."""

_YAML_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TYPOS = {
    r":\s+\*": " Put quotes around a pattern that starts with *.",
    r"(?m)^ *\t": " Indent with spaces, not tabs.",
    "\xa0": " There is a no-break space here or on the line before; use a plain one.",
    "```": " Remove the Markdown fence.",
}


def parse(path: Path, text: str) -> tuple[list[Any], int]:
    """The documents, and how many values they expand to."""
    try:
        values = _count_values(path, text)
        for root in yaml.compose_all(text, _YAML_LOADER):
            _check_keys(path, root)
        return [each for each in yaml.load_all(text, _YAML_LOADER) if each is not None], values
    except yaml.MarkedYAMLError as error:
        index = (error.problem_mark or error.context_mark).line  # type: ignore[union-attr]
        # A stray character may only upset the parser on the next line.
        near = "\n".join(text.split("\n")[max(0, index - 1) : index + 1])
        hint = next((hint for sign, hint in _TYPOS.items() if re.search(sign, near)), "")
        raise InputError(
            f"{path}, line {index + 1}: not valid YAML: {error.problem}.{hint}"
        ) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets the last three out for a scalar that does not fit its tag.
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error


def _count_values(path: Path, text: str) -> int:
    """Measure from the parser's events, before anything is built or expanded."""
    total = 0
    opened: list[list[Any]] = []  # per open collection: its anchor, `total` before it, its height
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, _YAML_LOADER):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, total, 1])
            anchored[event.anchor] = (MAX_VALUES + 1, 0)  # an alias inside its anchor never ends
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, height = opened.pop()
            anchored[anchor] = (total - before, height)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchored.get(event.anchor, (1, 0))
            total += size
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 256
            anchored[event.anchor] = (size, 0)
            total += size
        if opened:
            opened[-1][2] = max(opened[-1][2], height + 1)
        if len(opened) + height > MAX_DEPTH:
            raise InputError(f"{path}: it nests deeper than the limit of {MAX_DEPTH} levels.")
        check_values(path, total)
    return total


def check_values(path: Path, values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(
            f"{path}: with its aliases and imports expanded, it has more than the limit of "
            f"{MAX_VALUES:,} values."
        )


def _check_keys(path: Path, node: yaml.Node) -> None:
    """PyYAML would keep the last of two equal keys and say nothing."""
    if isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _check_keys(path, child)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, child in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise InputError(
                        f"{path}, line {key.start_mark.line + 1}: the key {key.value!r:.100} "
                        "appears twice; keep one, or start a new rule with a dash."
                    )
                seen.add(key.value)
            _check_keys(path, child)
