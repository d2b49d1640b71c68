"""Saved exports: a Transformers checkpoint, and qexport's own files in a folder inside it."""

import contextlib
import functools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qexport.errors import InputError
from qexport.formats.dtypes import dtype_name
from qexport.layouts import PACKED
from qexport.layouts.modelopt import QUANT_CONFIG_FILE
from qexport.wire import adapter
from qexport.wire.bucket import Bucket
from qexport.wire.plan import ATTRIBUTE_ROLES, Plan, TensorSpec

DEFAULT_SHARD_SIZE = 1 << 30

# In a folder of their own, since engines load every safetensors file beside the config.
PLAN_FILE = "qexport/plan.json"
ATTRIBUTES_FILE = "qexport/attrs.safetensors"
INDEX_FILE = "model.safetensors.index.json"

TokenizerFiles = Mapping[str, Path | bytes]
"""What a checkpoint holds besides weights and config: a path or the content, by file name."""


class ShardWriter:
    """Writes a shard for each bucket into `folder`, and at the end the index and the config."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self._plan = folder, plan
        self._attributes: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []

    def add(self, bucket: Bucket) -> None:
        tensors = dict(Bucket(bucket.data.cpu(), bucket.entries).tensors())
        for name in [name for name in tensors if self._plan.by_name[name].role in ATTRIBUTE_ROLES]:
            self._attributes[name] = tensors.pop(name).clone()
        if tensors:
            _save(tensors, self.folder / str(len(self._shards)))
            self._shards.append(list(tensors))

    def finish(self) -> None:
        folder, files = self.folder, dict[str, str]()
        if self._attributes:
            _save(self._attributes, folder / ATTRIBUTES_FILE)
        for index, names in enumerate(self._shards):
            file = f"model-{index + 1:05}-of-{len(self._shards):05}.safetensors"
            (folder / str(index)).rename(folder / file)
            files |= dict.fromkeys(names, file)
        size = sum(self._plan.by_name[name].nbytes for name in files)
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": files})
        _write_json(folder / "config.json", self._plan.config)
        if quantization := self._plan.config.get("quantization_config"):
            for name, content in PACKED[self._plan.layout].config_files(quantization).items():
                _write_json(folder / name, content)


class AdapterWriter:
    """The same for an adapter, which peft and engines read from one file."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self._plan = folder, plan
        self._tensors: dict[str, Tensor] = {}

    def add(self, bucket: Bucket) -> None:
        self._tensors.update(Bucket(bucket.data.to("cpu", copy=True), bucket.entries).tensors())

    def finish(self) -> None:
        _save(self._tensors, self.folder / adapter.WEIGHTS_FILE)
        _write_json(self.folder / adapter.CONFIG_FILE, adapter.peft_config(self._plan))


def write(
    directory: Path,
    plan: Plan,
    buckets: Iterable[Bucket],
    tokenizer_files: TokenizerFiles,
) -> Path:
    """Write one shard per bucket, beside `directory`, and then move the whole into place."""
    target = directory.expanduser().resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        require_replaceable(target)
        _require_same_kind(target, plan)
        (draft / PLAN_FILE).parent.mkdir(parents=True)
        writer = (AdapterWriter if plan.is_adapter else ShardWriter)(draft, plan)
        for bucket in buckets:
            writer.add(bucket)
        write_files(draft, tokenizer_files)
        writer.finish()
        (draft / PLAN_FILE).write_text(plan.to_json(), encoding="utf-8")
        _replace(target, draft)
    except (OSError, SafetensorError) as error:
        raise InputError(f"The export could not be written to {directory}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return directory


def write_files(folder: Path, files: TokenizerFiles) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content)


def read_plan(directory: Path) -> Plan:
    try:
        return Plan.from_json((directory / PLAN_FILE).read_bytes())
    except OSError as error:
        raise InputError(
            f"{directory} is not a saved export: {PLAN_FILE} cannot be read ({error.strerror})."
            " Write one with Export.save."
        ) from None


def read_tensors(directory: Path, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a saved export, in the plan's order."""
    read = tensor_reader(directory, plan)
    return ((spec.name, read(spec)) for spec in plan.tensors)


def tensor_reader(directory: Path, plan: Plan) -> Callable[[TensorSpec], Tensor]:
    """A function that maps a tensor of the plan from its file, and checks it against the plan."""
    if plan.is_adapter:
        shards = dict.fromkeys(plan.by_name, adapter.WEIGHTS_FILE)
    else:
        with _reading(directory / INDEX_FILE):
            shards = _shards(directory)
    open_file = functools.lru_cache(maxsize=4)(lambda name: safe_open(directory / name, "pt"))

    def read(spec: TensorSpec) -> Tensor:
        name = ATTRIBUTES_FILE if spec.role in ATTRIBUTE_ROLES else shards.get(spec.name)
        if name is None:
            raise InputError(f"{directory / INDEX_FILE} does not list {spec.name}.")
        with _reading(directory / name):
            tensor = open_file(name).get_tensor(spec.name)
        if (dtype_name(tensor.dtype), tensor.shape) != (spec.dtype, spec.shape):
            raise InputError(
                f"{spec.name} is {dtype_name(tensor.dtype)}{list(tensor.shape)} in"
                f" {directory / name}, and {spec.dtype}{list(spec.shape)} in the plan."
            )
        return tensor

    return read


def stored_names(directory: Path) -> list[str]:
    """Those of anyone's checkpoint. None, if it has gone, is damaged or is in another format."""
    with contextlib.suppress(InputError), _reading(directory):
        if (directory / INDEX_FILE).is_file():
            return list(_shards(directory))
        with safe_open(directory / "model.safetensors", "pt") as file:
            return list(file.keys())
    return []


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from None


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


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def require_replaceable(directory: Path) -> None:
    target = directory.expanduser().resolve()
    if Path.cwd().is_relative_to(target):
        raise InputError(
            f"{target} would be replaced as a whole, and the working directory is in it."
            " Save to a folder below it."
        )
    if target.exists() and not (target / PLAN_FILE).is_file() and any(target.iterdir()):
        raise InputError(
            f"{target} holds files and is not an earlier export, so it was left as it is."
            " Save to a new or empty folder."
        )


def _require_same_kind(target: Path, plan: Plan) -> None:
    """An adapter must not replace its base, and Transformers applies one left beside a model."""
    held = ("a whole model", INDEX_FILE), ("an adapter", adapter.WEIGHTS_FILE)
    kind, file = held[not plan.is_adapter]
    if (target / file).exists():
        raise InputError(f"{target} holds {kind}, so it was left as it is. Save to another folder.")


def _replace(target: Path, draft: Path) -> None:
    """Put `draft` in place of `target`. Files that a user added to an earlier export stay."""
    if not target.exists() or not any(target.iterdir()):
        draft.replace(target)
        return
    for path in target.iterdir():
        # An engine would take an earlier layout's description for this one's.
        ours = path.name in ("qexport", QUANT_CONFIG_FILE)
        stale = ours or path.match("model-?????-of-?????.safetensors")
        if not stale and not (draft / path.name).exists():
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, draft / path.name, symlinks=True)
            else:
                shutil.copy2(path, draft / path.name, follow_symlinks=False)
    previous = draft.with_suffix(".previous")
    os.rename(target, previous)
    try:
        os.rename(draft, target)
    except BaseException:
        os.rename(previous, target)
        raise
    shutil.rmtree(previous, ignore_errors=True)
