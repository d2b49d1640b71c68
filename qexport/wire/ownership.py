"""Which files in a folder qexport wrote, and so what a save may do with each."""

import contextlib
import enum
import json
import os
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import pydantic

from qexport.errors import InputError
from qexport.wire import adapter, saved_files
from qexport.wire.config import without_quantization
from qexport.wire.disk import (
    Hash,
    RelativeName,
    TokenizerFiles,
    hash_of,
    hidden_pattern,
    read_listing,
)
from qexport.wire.plan import ATTRIBUTE_ROLES, Plan
from qexport.wire.saved_files import (
    ATTRIBUTES_FILE,
    CONFIG_FILE,
    FORMAT_VERSION,
    GENERATION_FILE,
    HASHES_FILE,
    INDEX_FILE,
    JOURNAL_FILE,
    OWN_FOLDER,
    PLAN_FILE,
    SHARDS,
    VERSION_FILE,
    FileHashes,
    is_weights,
)
from qexport.wire.versioned import OtherVersionError, read_versioned

PURPOSE = "saving"
LOCK_FILE = f".{PURPOSE}.lock"

Written = dict[str, set[str]]
"""By name, the hashes of what qexport may have put there, or one of the next two."""
ANY = "any"  # it is qexport's whatever it holds
UNKNOWN = "unknown"  # it may be qexport's

# What a folder holds that nobody put there: a new volume has the last.
_EMPTY = (LOCK_FILE, hidden_pattern(PURPOSE), ".nfs*", "lost+found")
_OWN_FILES = (PLAN_FILE, ATTRIBUTES_FILE, VERSION_FILE)
# What Transformers notes in a config by itself.
_STAMPS = {"transformers_version": None, "_from_model_config": None}


class Journal(pydantic.BaseModel, strict=True):
    """`Written`, for both exports, while one replaces the other."""

    format_version: int = FORMAT_VERSION
    files: dict[RelativeName, list[Hash | Literal["any", "unknown"]]]


class Treatment(enum.Enum):
    REPLACE = enum.auto()  # or delete, if the new export has no such file
    KEEP = enum.auto()  # a user has edited it, and qexport would only write the same again
    SET_ASIDE = enum.auto()  # it is damaged, or nothing says whose it is


def written_in(folder: Path) -> tuple[Written, Plan | None]:
    """Refuses a folder that is neither empty nor an export.

    Returns:
        Also the plan of an export that has no hashes, whose files are inferred from that.
    """
    own: Written = {name: {ANY} for name in _OWN_FILES}
    if journal := _read(folder / JOURNAL_FILE, Journal):
        return {name: set(hashes) for name, hashes in journal.items()} | own, None
    if hashes := _read(folder / HASHES_FILE, FileHashes):
        return {name: {it} for name, it in hashes.items()} | own, None
    if (folder / PLAN_FILE).is_file():
        plan = None
        with contextlib.suppress(InputError):
            plan = Plan.from_json((folder / PLAN_FILE).read_bytes())
        return _inferred(folder, plan) | own, plan
    for path in folder.iterdir():
        begun = path.name == OWN_FOLDER and path.is_dir() and not any(path.iterdir())
        if not begun and not any(fnmatchcase(path.name, it) for it in _EMPTY):
            raise InputError(
                f"{folder} holds files and is not an earlier export, so it was left as it is."
                " Save to a new or empty folder."
            )
    return own, None


def without_added(
    folder: Path, written: Written, plans: tuple[Plan, Plan], new: Mapping[str, str]
) -> Written:
    """For an export without hashes: beside the same model and tokenizer, the rest is a user's."""
    unknown = [name for name, it in written.items() if it == {UNKNOWN} and name != GENERATION_FILE]
    shared = [name for name in unknown if name in new and not is_weights(name)]
    old_model, new_model = (
        without_quantization(it.config) | {"transformers_version": None} for it in plans
    )
    if old_model != new_model or any(hash_of(folder / name) != new[name] for name in shared):
        return written
    return {
        name: it
        for name, it in written.items()
        if it != {UNKNOWN} or name in new or is_weights(name)
    }


def users_among(folder: Path, written: Written, files: TokenizerFiles) -> list[str]:
    """For a model loaded from `folder`: those of its `files` that a user added there, or edited."""
    return [
        name
        for name, it in files.items()
        if isinstance(it, Path)
        and os.path.realpath(it.parent) == str((folder / name).parent)
        and not written.get(name, set()) & {hash_of(it), UNKNOWN}
    ]


def require_same_kind(folder: Path, written: Written, plan: Plan) -> None:
    """An adapter must not replace its base, and Transformers applies one left beside a model."""
    held = ("a whole model", INDEX_FILE), ("an adapter", adapter.WEIGHTS_FILE)
    kind, file = held[not plan.is_adapter]
    if file in written or (folder / file).exists():
        raise InputError(f"{folder} holds {kind}, so it was left as it is. Save to another folder.")


def require_own_weights(folder: Path, written: Written) -> None:
    """Such as `save_pretrained` leaves. Transformers loads the first in place of any shards."""
    if (folder / "model.safetensors").exists():
        raise _not_ours(folder, "model.safetensors", written)
    judge(folder, INDEX_FILE, written, None)


def judge(
    folder: Path,
    name: str,
    written: Written,
    new: Path | None,
    hash_of: Callable[[Path], str] = hash_of,
) -> Treatment:
    """What to do with the file that is there. Raises if it is a user's, and in the way.

    Args:
        new: What the new export has under this name, if anything.
    """
    path, hashes, new_hash = folder / name, written.get(name, set()), new and hash_of(new)
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink():  # as `ln -s export/* .` leaves
            raise InputError(
                f"{folder / parent} is a link, and this export would change the folder that it"
                " points to. Put a copy in its place, or save to another folder."
            )
    if not path.exists() and not path.is_symlink():
        return Treatment.REPLACE
    if not path.is_file():
        raise _not_ours(folder, name, {})
    if ANY in hashes or hash_of(path) in (*hashes, new_hash):
        return Treatment.REPLACE
    if hashes and new is not None and _says_the_same(path, new):
        return Treatment.REPLACE  # the model was loaded from here, with the edit
    if hashes and _is_damaged(path, new):
        return Treatment.SET_ASIDE
    if new is not None and new_hash in hashes and _may_stay(path, name, new):
        return Treatment.KEEP
    if UNKNOWN in hashes:
        return Treatment.SET_ASIDE
    raise _not_ours(folder, name, written)


def _not_ours(folder: Path, name: str, written: Written) -> InputError:
    why = "has changed since qexport wrote it" if name in written else "was not written by qexport"
    return InputError(
        f"{folder / name} {why}, and is in the way of this export, so the folder was left as it"
        " is. Move that file away, or save to another folder."
    )


def _says_the_same(path: Path, new: Path) -> bool:
    if path.name not in (CONFIG_FILE, GENERATION_FILE) or not (theirs := _json_in(path)):
        return False
    ours = _json_in(new) or {}
    return {**theirs, **_STAMPS} == {**ours, **_STAMPS}


def _is_damaged(path: Path, new: Path | None) -> bool:
    if fnmatchcase(path.name, SHARDS):  # someone else's shards come with an index of their own
        return True
    if path.suffix == ".json":
        return _json_in(path) is None
    if new is None or path.stat().st_size >= new.stat().st_size:
        return False
    with open(new, "rb") as whole:
        return whole.read(path.stat().st_size) == path.read_bytes()


def _may_stay(path: Path, name: str, new: Path) -> bool:
    if name != CONFIG_FILE:
        return not is_weights(name)
    theirs, ours = ((_json_in(it) or {}).get("quantization_config") for it in (path, new))
    return bool(theirs == ours)


def _inferred(folder: Path, plan: Plan | None) -> Written:
    """The first release kept no hashes, so only the plan tells."""
    with_code = plan is not None and "auto_map" in plan.config
    names = (*saved_files.tokenizer_files_in(folder, with_code), CONFIG_FILE)
    written = {name: {UNKNOWN} for name in names if (folder / name).is_file()}
    if plan is not None:
        for name, content in saved_files.config_files(plan).items():
            written[name] = {UNKNOWN, hash_of(content)}
        if plan.is_adapter:
            return written | {adapter.WEIGHTS_FILE: {UNKNOWN}}
    if (index := _json_in(folder / INDEX_FILE)) is None:
        return written | {it.name: {UNKNOWN} for it in (*folder.glob(SHARDS), folder / INDEX_FILE)}
    # Transformers gives its shards the same names. But it sorts its index, and counts parameters.
    shards, metadata = index.get("weight_map"), index.get("metadata")
    if isinstance(shards, dict) and isinstance(metadata, dict) and list(metadata) == ["total_size"]:
        tensors = [it.name for it in plan.tensors if it.role not in ATTRIBUTE_ROLES] if plan else []
        if plan is None or list(shards) == tensors:
            own = (it.name for it in folder.glob(SHARDS) if it.name in shards.values())
            written |= {name: {ANY} for name in (*own, INDEX_FILE)}
    return written


def _json_in(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
        return content if isinstance(content, dict) else {}
    return None


def _read(path: Path, kind: type[Journal | FileHashes]) -> dict[str, Any] | None:
    """One that is damaged counts as absent."""
    try:
        found: Any = read_versioned(read_listing(path), kind.model_validate, FORMAT_VERSION)
        return dict(found.files)
    except OtherVersionError as error:
        raise InputError(f"{path} {error}. Save to another folder, or delete this one.") from None
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
