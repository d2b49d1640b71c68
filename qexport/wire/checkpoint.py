"""Saved exports: a Transformers checkpoint, and qexport's own files in a folder inside it."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qexport.arguments import DEFAULT_TIMEOUT, user_path
from qexport.errors import InputError, printable
from qexport.formats.dtypes import dtype_name
from qexport.wire import adapter, ownership, saved_files
from qexport.wire.bucket import Bucket
from qexport.wire.disk import TokenizerFiles, write_files
from qexport.wire.plan import ATTRIBUTE_ROLES, Plan, TensorSpec
from qexport.wire.replacing import drafting
from qexport.wire.saved_files import ATTRIBUTES_FILE, HashChecker, json_bytes
from qexport.wire.saved_files import INDEX_FILE as INDEX_FILE
from qexport.wire.saved_files import PLAN_FILE as PLAN_FILE

log = logging.getLogger(__name__)

DEFAULT_SHARD_SIZE = 1 << 30


class ShardWriter:
    """Writes a shard for each bucket into `folder`, and at the end the index and the config."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self._plan = folder, plan
        self._attributes: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []

    def add(self, bucket: Bucket) -> Path | None:
        """Returns the shard, if the bucket makes one."""
        tensors = dict(Bucket(bucket.data.cpu(), bucket.entries).tensors())
        for name in [name for name in tensors if self._plan.by_name[name].role in ATTRIBUTE_ROLES]:
            self._attributes[name] = tensors.pop(name).clone()
        if not tensors:
            return None
        _save(tensors, shard := self.folder / str(len(self._shards)))
        self._shards.append(list(tensors))
        return shard

    def finish(self) -> None:
        folder, files = self.folder, dict[str, str]()
        if self._attributes:
            _save(self._attributes, folder / ATTRIBUTES_FILE)
        for number, names in enumerate(self._shards):
            file = f"model-{number + 1:05}-of-{len(self._shards):05}.safetensors"
            (folder / str(number)).rename(folder / file)
            files |= dict.fromkeys(names, file)
        size = sum(self._plan.by_name[name].nbytes for name in files)
        index = {"metadata": {"total_size": size}, "weight_map": files}
        write_files(folder, {INDEX_FILE: json_bytes(index), **saved_files.config_files(self._plan)})


class AdapterWriter:
    """The same for an adapter, which peft and engines read from one file."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self._plan = folder, plan
        self._tensors: dict[str, Tensor] = {}

    def add(self, bucket: Bucket) -> None:
        self._tensors.update(Bucket(bucket.data.to("cpu", copy=True), bucket.entries).tensors())

    def finish(self) -> None:
        _save(self._tensors, self.folder / adapter.WEIGHTS_FILE)


def write(
    directory: Path,
    plan: Plan,
    buckets: Iterable[Bucket],
    tokenizer_files: TokenizerFiles,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    inherit: bool = False,
) -> Path:
    """Write one shard per bucket under a hidden name, and then move the whole into place.

    Args:
        timeout: How long to wait for another save to `directory`.
        inherit: The earlier export's tokenizer files stay.
    """
    directory = user_path(directory)
    with (
        _writing(directory) as target,
        drafting(target, plan, tokenizer_files, timeout, inherit) as draft,
    ):
        write_files(draft.folder, {PLAN_FILE: plan.to_json().encode()})
        writer = (AdapterWriter if plan.is_adapter else ShardWriter)(draft.folder, plan)
        for bucket in buckets:
            if shard := writer.add(bucket):
                draft.added(shard)
        writer.finish()
    return directory


def require_replaceable(directory: Path) -> None:
    """What `write` would refuse whatever the export, ahead of long work."""
    with _writing(user_path(directory)) as target:
        if target.exists():
            ownership.require_own_weights(target, ownership.written_in(target)[0])


def read_plan(directory: Path) -> Plan:
    try:
        plan = Plan.from_json((directory / PLAN_FILE).read_bytes())
    except OSError as error:
        saved_files.require_finished(directory)
        raise InputError(
            f"{directory} is not a saved export: {PLAN_FILE} cannot be read ({error.strerror})."
            " Write one with Export.save."
        ) from None
    HashChecker(directory).require(PLAN_FILE)
    return plan


def read_tensors(directory: Path, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a saved export, in the plan's order."""
    read = tensor_reader(directory, plan)
    return ((spec.name, read(spec)) for spec in plan.tensors)


def tensor_reader(
    directory: Path, plan: Plan, *, hashed: bool = True
) -> Callable[[TensorSpec], Tensor]:
    """A function that maps a tensor of the plan from its file, and checks it against the plan.

    Args:
        hashed: Check each file against its hash too, which reads all of it.
    """
    checker = HashChecker(directory)
    require = checker.require if hashed else lambda name: None
    if plan.is_adapter:
        shards = dict.fromkeys(plan.by_name, adapter.WEIGHTS_FILE)
    else:
        with _reading(directory, INDEX_FILE):
            shards = _shards(directory)
        require(INDEX_FILE)
    if hashed:
        _warn_of_edits(directory, checker)

    @functools.lru_cache(maxsize=4)
    def open_file(name: str) -> Any:
        file = safe_open(directory / name, "pt")
        require(name)
        return file

    def read(spec: TensorSpec) -> Tensor:
        name = ATTRIBUTES_FILE if spec.role in ATTRIBUTE_ROLES else shards.get(spec.name)
        if name is None:
            saved_files.require_finished(directory)
            raise InputError(f"{directory / INDEX_FILE} does not list {spec.name}.")
        with _reading(directory, name):
            tensor: Tensor = open_file(name).get_tensor(spec.name)
        if (dtype_name(tensor.dtype), tensor.shape) != (spec.dtype, spec.shape):
            raise InputError(
                f"{spec.name} is {dtype_name(tensor.dtype)}{list(tensor.shape)} in"
                f" {directory / name}, and {spec.dtype}{list(spec.shape)} in the plan."
            )
        return tensor

    return read


def require_intact(directory: Path) -> None:
    """Before anyone's checkpoint is read, which may be a saved export."""
    if not os.path.isfile(directory / PLAN_FILE):
        return
    checker = HashChecker(directory)
    for name in checker.changed(weights=True):
        checker.require(name)
    _warn_of_edits(directory, checker)


def stored_names(directory: Path) -> list[str]:
    """Those of anyone's checkpoint. None, if it has gone, is damaged or is in another format."""
    with contextlib.suppress(InputError), _reading(directory):
        if (directory / INDEX_FILE).is_file():
            return list(_shards(directory))
        with safe_open(directory / "model.safetensors", "pt") as file:
            return list(file.keys())
    return []


def _warn_of_edits(directory: Path, checker: HashChecker) -> None:
    if names := checker.changed(weights=False):
        log.warning(
            "These files of %s are edited, damaged or missing: %s.",
            printable(directory),
            printable(", ".join(names)),
        )


@contextlib.contextmanager
def _writing(directory: Path) -> Iterator[Path]:
    try:
        yield Path(os.path.realpath(directory))
    except filelock.Timeout:
        raise InputError(
            f"Another process is still saving to {directory}. Wait for it, or save to another"
            " folder."
        ) from None
    except (OSError, SafetensorError) as error:
        state = "What was there is as it was."
        if os.path.exists(directory / saved_files.JOURNAL_FILE):
            state = "Save there again before anything loads it."
        raise InputError(
            f"The export could not be written to {directory}: {error}. {state}"
        ) from error


@contextlib.contextmanager
def _reading(directory: Path, name: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError, SafetensorError) as error:
        saved_files.require_finished(directory)
        raise InputError(f"{directory / name} is missing or damaged: {error}") from None


def _shards(directory: Path) -> dict[str, str]:
    """The file of each tensor."""
    index = json.loads((directory / INDEX_FILE).read_bytes())
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise ValueError("its weight_map must name files in the same folder")
    return shards


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    # As readable as any other new file: an engine often runs as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)
