"""Reads a recipe's YAML files within limits, and writes copies that ModelOpt's loader can take.

That loader reads plain UTF-8, looks for imports in the working directory only, and expands
aliases and imports without end.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from qexport.errors import InputError
from qexport.training.textfiles import read_lines, suggestion

SUFFIXES = (".yaml", ".yml")
MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 32
"""Of the nesting in one file, and of a chain of imports."""
MAX_VALUES = 200_000
"""In a recipe, once its aliases and imports are expanded."""

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SCHEMA = re.compile(r"^\s*#\s*modelopt-schema:\s*(\S+)\s*$", re.MULTILINE)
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
class Copy:
    """A clean copy of a YAML file, whose imports are clean copies too.

    Attributes:
        schema: What its `modelopt-schema` comment names.
        content: Its top-level mapping, with imports unexpanded.
        values: The number of values in it once it is expanded.
        originals: The path behind each copy made for the recipe.
    """

    path: Path
    schema: str | None
    content: dict[Any, Any]
    values: int
    originals: dict[Path, Path]

    def other_kind(self) -> str | None:
        """What the file is, if it is clearly not a quantization recipe."""
        signs = " ".join([self.schema or "", *map(str, self.content)])
        found = (kind for sign, kind in _OTHER_KINDS.items() if re.search(sign, signs, re.I))
        return next(found, None)

    def rename(self, message: str) -> str:
        for copy, original in self.originals.items():
            message = message.replace(str(copy), str(original))
        return message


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


def clean_copy(path: Path, scratch: Path, library: Path) -> Copy:
    """Imports are looked for beside the importing file, in the working directory, in `library`."""
    return _Copier(scratch, library).copy(path, ())


@dataclass
class _Copier:
    scratch: Path
    library: Path
    done: dict[Path, Copy] = field(default_factory=dict)
    originals: dict[Path, Path] = field(default_factory=dict)
    read: int = 0

    def copy(self, path: Path, chain: tuple[Path, ...]) -> Copy:
        real = path.resolve()
        if real in chain:
            raise InputError(f"{path}: it imports itself, by way of {chain[-1]}.")
        if len(chain) > MAX_DEPTH:
            raise InputError(f"{chain[0]}: its imports nest deeper than the limit of {MAX_DEPTH}.")
        if real not in self.done:
            self.done[real] = self._copy(path, (*chain, real))
        return self.done[real]

    def _copy(self, path: Path, chain: tuple[Path, ...]) -> Copy:
        text = self._text(path)
        documents, values = _parse(path, text)
        if not documents or not isinstance(documents[0], dict | list):
            raise InputError(
                f"{path}: it holds no recipe; expected the keys metadata and quantize."
            )
        header = documents[0] if isinstance(documents[0], dict) else {}
        imports = header.get("imports") or {}
        if not isinstance(imports, dict) or not all(isinstance(v, str) for v in imports.values()):
            raise InputError(f"{path}: imports must map names to paths.")

        copies = {name: self._import(path, target, chain) for name, target in imports.items()}
        if copies:
            header["imports"] = {name: str(copy.path) for name, copy in copies.items()}
        values += sum(copy.values for copy in copies.values())
        for name in _uses(documents):
            if not isinstance(name, str) or name not in copies:
                hint = suggestion(name, map(str, copies)) or " List it under imports."
                raise InputError(f"{path}: $import names {name!r}, which is not imported.{hint}")
            values += copies[name].values
        _check_values(path, values)

        schema = next(iter(_SCHEMA.findall(text)), None)
        target = self.scratch / f"{len(self.originals)}.yaml"
        comment = f"# modelopt-schema: {schema}\n" if schema else ""
        target.write_text(comment + yaml.safe_dump_all(documents, sort_keys=False), "utf-8")
        self.originals[target] = path
        content = {k: v for each in documents if isinstance(each, dict) for k, v in each.items()}
        return Copy(target, schema, content, values, self.originals)

    def _import(self, path: Path, target: str, chain: tuple[Path, ...]) -> Copy:
        found = find(target, (path.parent, Path(), self.library))
        if found is None or found.is_dir():
            known = self.library.glob("configs/**/*.yaml")
            hint = suggestion(target, (str(each.relative_to(self.library))[:-5] for each in known))
            raise InputError(f"{path}: it imports {target!r}, which does not exist.{hint}")
        return self.copy(found, chain)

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


def _parse(path: Path, text: str) -> tuple[list[Any], int]:
    """The documents, and how many values they expand to."""
    try:
        values = _count_values(path, text)
        for root in yaml.compose_all(text, _Loader):
            _check_keys(path, root)
        return [each for each in yaml.load_all(text, _Loader) if each is not None], values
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
    for event in yaml.parse(text, _Loader):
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
