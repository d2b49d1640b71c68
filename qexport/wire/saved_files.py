"""The names of a saved export's files, and the hashes that it keeps of them."""

import json
import os
from pathlib import Path
from typing import Any

import pydantic

from qexport.errors import InputError
from qexport.layouts import PACKED
from qexport.wire import adapter
from qexport.wire.disk import Hash, HashCache, RelativeName, read_listing
from qexport.wire.plan import Plan
from qexport.wire.versioned import OtherVersionError, UnreadableError, read_versioned

FORMAT_VERSION = 1

CONFIG_FILE, INDEX_FILE = "config.json", "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"
SHARDS = "model-?????-of-?????.safetensors"

# In a folder of their own, since engines load every safetensors file beside the config.
OWN_FOLDER = "qexport"
PLAN_FILE = "qexport/plan.json"
ATTRIBUTES_FILE = "qexport/attrs.safetensors"
HASHES_FILE = "qexport/files.json"
VERSION_FILE = "qexport/version.json"
"""In a rebuilt checkpoint: the version that it is, with the hash of its weights."""
JOURNAL_FILE = "qexport/saving.json"
"""There while a save moves its files into place."""

_TOKENIZER_FILES = (
    "tokenizer*",
    "*.tiktoken",
    "*.model",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    GENERATION_FILE,
)


class FileHashes(pydantic.BaseModel, strict=True):
    """Of every file that the save wrote."""

    format_version: int = FORMAT_VERSION
    files: dict[RelativeName, Hash]


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def config_files(plan: Plan) -> dict[str, bytes]:
    """What tells a loader how to read the weights."""
    if plan.is_adapter:
        return {adapter.CONFIG_FILE: json_bytes(adapter.peft_config(plan))}
    files = {CONFIG_FILE: plan.config}
    if quantization := plan.config.get("quantization_config"):
        files |= PACKED[plan.layout].config_files(quantization)
    return {name: json_bytes(content) for name, content in files.items()}


def tokenizer_files_in(folder: Path, with_code: bool) -> dict[str, Path]:
    """Those of anyone's checkpoint."""
    patterns = (*_TOKENIZER_FILES, "*.py") if with_code else _TOKENIZER_FILES
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(it.relative_to(folder)): it for it in found if not it.name.startswith(".")}


def is_weights(name: str) -> bool:
    """Whether the file holds tensors or says where they are. The others are a user's to edit."""
    return name.endswith(".safetensors") or name in (INDEX_FILE, PLAN_FILE)


def read_hashes(folder: Path) -> dict[str, str] | None:
    """`None` for an export of the first release, which kept none."""
    path = folder / HASHES_FILE
    try:
        return read_versioned(read_listing(path), FileHashes.model_validate, FORMAT_VERSION).files
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OtherVersionError as error:
        raise InputError(f"{path} {error}. Use the qexport release that wrote it.") from None
    except (OSError, ValueError) as error:
        fault = error if isinstance(error, UnreadableError) else f"cannot be read: {error}"
        raise InputError(f"{path} {fault}. Copy the export or save it again.") from None


class HashChecker:
    """Checks a saved export's files."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._hashes, self._hash_of = folder, read_hashes(folder), HashCache()

    def matches(self, name: str) -> bool:
        try:
            hashes = self._hashes
            return hashes is None or self._hash_of(self._folder / name) == hashes.get(name)
        except OSError:
            return False

    def require(self, name: str) -> None:
        """Call it after opening the file, so that one which a save has just replaced is noticed."""
        if not self.matches(name):
            require_finished(self._folder)
            raise InputError(
                f"{self._folder / name} does not have the hash that it was saved with: it is"
                " damaged, or was changed. Copy the export or save it again. To use it as it is,"
                f" delete {HASHES_FILE}."
            )

    def changed(self, *, weights: bool) -> list[str]:
        """The files that are missing or not as saved: among the `weights`, or among the others."""
        names = (name for name in self._hashes or () if is_weights(name) == weights)
        return [name for name in names if not self.matches(name)]


def require_finished(folder: Path) -> None:
    """For a reader that has found a fault, to give the better reason."""
    if os.path.exists(folder / JOURNAL_FILE):
        raise InputError(
            f"A save to {folder} was cut short, or is under way. Save to that folder again."
        )
