"""Reads a recipe's YAML files within limits, and expands their imports as ModelOpt does.

ModelOpt's own loader reads plain UTF-8, looks for imports in the working directory only, expands
aliases and imports without end, and in 0.44 has no imports.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from qexport.errors import InputError
from qexport.training.loaders.textfiles import read_lines, suggestion

SUFFIXES = (".yaml", ".yml")
MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 32
"""Of the nesting in one file, and of a chain of imports."""
MAX_VALUES = 200_000
"""In a recipe, once its aliases and imports are expanded."""

_YAML_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SCHEMA = re.compile(r"^\s*#\s*modelopt-schema:\s*(\S+)\s*$", re.MULTILINE)
_FLOAT_FORMAT = re.compile(r"e(\d+)m(\d+)", re.IGNORECASE)
_SLIPS = {
    r":\s+\*": " Put quotes around a pattern that starts with *.",
    r"(?m)^ *\t": " Indent with spaces, not tabs.",
    "\xa0": " There is a no-break space here or on the line before; use a plain one.",
    "```": " Remove the Markdown fence.",
}
_OTHER_KINDS = {
    "auto_?quantize": "a search for formats (auto_quantize)",
    "speculative|eagle|dflash|medusa": "a recipe for speculative decoding",
    "QuantizerCfg|QuantizerAttribute": "a part for recipes to import",
}


@dataclass(frozen=True)
class RecipeFile:
    """A YAML file with its imports expanded.

    Attributes:
        schema: What its `modelopt-schema` comment names.
        content: A mapping, or a list in a part for recipes to import.
        values: The number of values in it.
    """

    schema: str | None
    content: Any
    values: int

    def other_kind(self) -> str | None:
        """What the file is, if it is clearly not a quantization recipe."""
        keys = self.content if isinstance(self.content, dict) else ["QuantizerCfg"]
        signs = " ".join([self.schema or "", *map(str, keys)])
        found = (kind for sign, kind in _OTHER_KINDS.items() if re.search(sign, signs, re.I))
        return next(found, None)


def find(name: str, folders: Iterable[Path]) -> Path | None:
    """A file, with or without its extension, or a folder that holds `quantize.yaml`."""
    name = os.path.expanduser(name)
    for folder in folders:
        for suffix in ("", *SUFFIXES, *map(str.upper, SUFFIXES)):
            if os.path.isfile(path := folder / (name + suffix)):
                return path
        if any(os.path.isfile(folder / name / f"quantize{suffix}") for suffix in SUFFIXES):
            return folder / name
    return None


def read(path: Path, library: Path) -> RecipeFile:
    """Imports are looked for beside the importing file, in the working directory, in `library`."""
    return _ImportResolver(library).file(path, ())


@dataclass
class _ImportResolver:
    library: Path
    done: dict[Path, RecipeFile] = field(default_factory=dict)
    read: int = 0

    def file(self, path: Path, chain: tuple[Path, ...]) -> RecipeFile:
        real = path.resolve()
        if real in chain:
            raise InputError(f"{path}: it imports itself, by way of {chain[-1]}.")
        if len(chain) > MAX_DEPTH:
            raise InputError(f"{chain[0]}: its imports nest deeper than the limit of {MAX_DEPTH}.")
        if real not in self.done:
            self.done[real] = self._file(path, (*chain, real))
        return self.done[real]

    def _file(self, path: Path, chain: tuple[Path, ...]) -> RecipeFile:
        text = self._text(path)
        documents, values = _parse(path, text)
        if not documents or not isinstance(documents[-1], dict | list):
            raise InputError(
                f"{path}: it holds no recipe; expected the keys metadata and quantize."
            )
        # A list can have imports only in a document before it.
        *headers, body = documents
        if len(headers) > 1 or not all(isinstance(each, dict) for each in headers):
            raise InputError(f"{path}: it has several YAML documents; keep one recipe in a file.")
        header = {**next(iter(headers), {}), **(body if isinstance(body, dict) else {})}
        imports = header.pop("imports", None) or {}
        if not isinstance(imports, dict) or not all(isinstance(v, str) for v in imports.values()):
            raise InputError(f"{path}: imports must map names to paths.")

        parts = {name: self._import(path, target, chain) for name, target in imports.items()}
        values += sum(part.values for part in parts.values())
        for name in _uses(documents):
            if not isinstance(name, str) or name not in parts:
                hint = suggestion(name, map(str, parts)) or " List it under imports."
                raise InputError(f"{path}: $import names {name!r}, which is not imported.{hint}")
            values += parts[name].values
        _check_values(path, values)
        content = _expand(path, header if isinstance(body, dict) else body, parts)
        return RecipeFile(next(iter(_SCHEMA.findall(text)), None), content, values)

    def _import(self, path: Path, target: str, chain: tuple[Path, ...]) -> RecipeFile:
        found = find(target, (path.parent, Path(), self.library))
        if found is None or found.is_dir():
            known = self.library.glob("configs/**/*.yaml")
            hint = suggestion(target, (str(each.relative_to(self.library))[:-5] for each in known))
            if not hint and target.startswith("configs/"):
                hint = " Write its rules in place, or install a ModelOpt release that has it."
            raise InputError(f"{path}: it imports {target!r}, which does not exist.{hint}")
        return self.file(found, chain)

    def _text(self, path: Path) -> str:
        lines = []
        for _, line in read_lines(path, MAX_CHARACTERS):
            self.read += len(line)
            if self.read > MAX_CHARACTERS:
                raise InputError(
                    f"{path}: with its imports, it is past the limit of {MAX_CHARACTERS:,} "
                    "characters."
                )
            lines.append(line)
        return "".join(lines)


def _expand(path: Path, value: Any, parts: dict[str, RecipeFile]) -> Any:
    """Replace each `$import` by its part, and each `e4m3` by the pair `(4, 3)`."""
    if isinstance(value, list):
        items = []
        for each in value:
            alone = isinstance(each, dict) and len(each) == 1 and each.get("$import")
            if isinstance(alone, str) and isinstance(parts[alone].content, list):
                items += parts[alone].content
            else:
                items.append(_expand(path, each, parts))
        return items
    if not isinstance(value, dict):
        return value
    merged: dict[Any, Any] = {}
    names = value.get("$import", [])
    for name in names if isinstance(names, list) else [names]:
        if not isinstance(parts[name].content, dict):
            raise InputError(
                f"{path}: {name!r} is a list, so its $import must be a rule by itself."
            )
        merged |= parts[name].content
    for key, each in value.items():
        if key in ("num_bits", "scale_bits") and (bits := _FLOAT_FORMAT.fullmatch(str(each))):
            merged[key] = int(bits[1]), int(bits[2])
        elif key != "$import":
            merged[key] = _expand(path, each, parts)
    return merged


def _parse(path: Path, text: str) -> tuple[list[Any], int]:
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
        hint = next((hint for sign, hint in _SLIPS.items() if re.search(sign, near)), "")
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
        _check_values(path, total)
    return total


def _check_values(path: Path, values: int) -> None:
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
                        f"{path}, line {key.start_mark.line + 1}: the key {key.value!r} appears "
                        "twice; keep one, or start a new rule with a dash."
                    )
                seen.add(key.value)
            _check_keys(path, child)


def _uses(value: Any) -> Iterable[Any]:
    """Every name that an `$import` gives."""
    if isinstance(value, dict):
        names = value.get("$import", [])
        yield from names if isinstance(names, list) else [names]
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _uses(child)
