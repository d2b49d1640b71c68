"""Finds a recipe's YAML files, and expands their imports as ModelOpt does.

`modelopt.recipe.load_config` cannot do it: it reads plain UTF-8 only, never looks for an import
beside the importing file, expands aliases and imports without limit, and in 0.44 has no imports.
"""

import importlib.util
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qexport.arguments import did_you_mean
from qexport.errors import InputError
from qexport.training.loaders import yaml_files
from qexport.training.loaders.textfiles import read_lines

SUFFIXES = (".yaml", ".yml")
MAX_CHARACTERS = 1 << 20

_SCHEMA = re.compile(r"^[ \t]*#[ \t]*modelopt-schema:[ \t]*(\S+)[ \t]*$", re.MULTILINE)
_FLOAT_FORMAT = re.compile(r"e(\d{1,3})m(\d{1,3})", re.IGNORECASE)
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
        depth: The longest chain of imports below it.
    """

    schema: str | None
    content: Any
    values: int
    depth: int

    def other_kind(self) -> str | None:
        """What the file is, if it is clearly not a quantization recipe."""
        # Only a part for recipes to import is a list.
        keys = self.content if isinstance(self.content, dict) else ["QuantizerCfg"]
        return other_kind([self.schema or "", *keys])


def other_kind(words: Iterable[object]) -> str | None:
    """What a recipe with this schema and these sections is, if not a quantization recipe."""
    signs = " ".join(map(str, words))
    return next((it for sign, it in _OTHER_KINDS.items() if re.search(sign, signs, re.I)), None)


def modelopt_folder() -> Path:
    spec = importlib.util.find_spec("modelopt_recipes")
    assert spec is not None
    assert spec.submodule_search_locations
    return Path(spec.submodule_search_locations[0])


def modelopt_names(pattern: str) -> list[str]:
    """The names of ModelOpt's files that match a glob."""
    folder = modelopt_folder()
    return [str(path.relative_to(folder).with_suffix("")) for path in folder.glob(pattern)]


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


def find_modelopts(name: str) -> Path | None:
    """One of ModelOpt's files, also under a folder's former name, such as `huggingface/`."""
    found = find(name, [modelopt_folder()])
    if found is None and "/" in name and not os.path.isabs(name):
        from qexport.compat.modelopt import current_recipe_name

        return find(current_recipe_name(name), [modelopt_folder()])
    return found


def read(path: Path) -> RecipeFile:
    """Imports are looked for beside the importing file, in the working directory, in ModelOpt."""
    return _ImportResolver().read(path, ())


class _ImportResolver:
    """Reads each file of one recipe once. A `chain` is the files whose imports led to a file."""

    def __init__(self) -> None:
        self._done: dict[Path, RecipeFile] = {}
        self._characters = self._values = 0

    def read(self, path: Path, chain: tuple[Path, ...]) -> RecipeFile:
        real = path.resolve()
        if real in chain:
            raise InputError(f"{path}: it imports itself, by way of {chain[-1]}.")
        below = self._done[real].depth if real in self._done else 0
        if len(chain) + below > yaml_files.MAX_DEPTH:
            raise InputError(
                f"{chain[0]}: its imports nest deeper than the limit of {yaml_files.MAX_DEPTH}."
            )
        if real not in self._done:
            self._done[real] = self._resolve(path, (*chain, real))
        return self._done[real]

    def _resolve(self, path: Path, chain: tuple[Path, ...]) -> RecipeFile:
        text = self._text(path)
        documents, values = yaml_files.parse(path, text)
        self._values += values  # a file that is imported and never used is expanded too
        yaml_files.check_values(path, self._values)
        imports, body = _imports_and_body(path, documents)
        parts = {name: self.read(_find_import(path, it), chain) for name, it in imports.items()}

        def imported(name: object) -> Any:
            nonlocal values
            if not isinstance(name, str) or name not in parts:
                hint = did_you_mean(name, list(map(str, parts))) or " List it under imports."
                raise InputError(
                    f"{path}: $import names {name!r:.200}, which is not imported.{hint}"
                )
            values += parts[name].values
            yaml_files.check_values(path, values)
            return parts[name].content

        content = _expand(path, body, imported)
        if parts and _height(content) > yaml_files.MAX_DEPTH:
            raise InputError(
                f"{path}: with its imports, it nests deeper than the limit of "
                f"{yaml_files.MAX_DEPTH} levels."
            )
        depth = max((part.depth + 1 for part in parts.values()), default=0)
        return RecipeFile(next(iter(_SCHEMA.findall(text)), None), content, values, depth)

    def _text(self, path: Path) -> str:
        lines = []
        for _, line in read_lines(path, MAX_CHARACTERS):
            self._characters += len(line)
            if self._characters > MAX_CHARACTERS:
                raise InputError(
                    f"{path}: with its imports, it is past the limit of {MAX_CHARACTERS:,} "
                    "characters."
                )
            lines.append(line)
        return "".join(lines)


def _height(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_height, value.values() if isinstance(value, dict) else value), default=0)


def _imports_and_body(path: Path, documents: list[Any]) -> tuple[dict[str, str], Any]:
    if not documents or not isinstance(documents[-1], dict | list):
        raise InputError(f"{path}: it holds no recipe; expected the keys metadata and quantize.")
    # A list can have imports only in a document before it.
    *headers, body = documents
    if len(headers) > 1 or not all(isinstance(each, dict) for each in headers):
        raise InputError(f"{path}: it has several YAML documents; keep one recipe in a file.")
    header = dict(headers[0]) if headers else {}
    if isinstance(body, dict):
        body = header = header | body
    imports = header.pop("imports", None) or {}
    if not isinstance(imports, dict) or not all(isinstance(it, str) for it in imports.values()):
        hint = " Use plain spaces, not no-break ones." if "\xa0" in str(imports) else ""
        raise InputError(f"{path}: imports must map names to paths.{hint}")
    return imports, body


def _find_import(path: Path, target: str) -> Path:
    found = find(target, (path.parent, Path())) or find_modelopts(target)
    if found is None or found.is_dir():
        hint = did_you_mean(target, modelopt_names("configs/**/*.yaml"))
        if not hint and target.startswith("configs/"):
            hint = " Write its rules in place, or install a ModelOpt release that has it."
        raise InputError(f"{path}: it imports {target!r:.200}, which does not exist.{hint}")
    return found


def _expand(path: Path, value: Any, imported: Callable[[object], Any]) -> Any:
    """Replace each `$import` by what `imported` gives, and each `e4m3` by the pair `(4, 3)`."""
    if isinstance(value, list):
        items = []
        for each in value:
            name = each.get("$import") if isinstance(each, dict) and len(each) == 1 else None
            if not isinstance(name, str):
                items.append(_expand(path, each, imported))
            elif isinstance(part := imported(name), list):
                items += part
            else:
                items.append(dict(part))
        return items
    if not isinstance(value, dict):
        return value
    merged: dict[Any, Any] = {}
    names = value.get("$import", [])
    if not isinstance(names, list):
        names = [names]
    for name in names:
        if not isinstance(part := imported(name), dict):
            raise InputError(
                f"{path}: {name!r} is a list, so its $import must be a rule by itself."
            )
        merged |= part
    for key, each in value.items():
        if key in ("num_bits", "scale_bits") and (bits := _FLOAT_FORMAT.fullmatch(str(each))):
            merged[key] = int(bits[1]), int(bits[2])
        elif key != "$import":
            merged[key] = _expand(path, each, imported)
    return merged
