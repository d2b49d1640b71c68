"""Finds anyone's checkpoint, and reads its JSON files and the headers of its shards."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qexport.errors import InputError, UnsupportedError
from qexport.wire.checkpoint import INDEX_FILE

CONFIG_FILE, SINGLE_FILE = "config.json", "model.safetensors"
LARGEST_JSON = 256 << 20
"""Bytes. The index of a mixture with a trillion parameters has about 30 MB."""

_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16,
    "I32": torch.int32, "I64": torch.int64, "F16": torch.float16, "BF16": torch.bfloat16,
    "F32": torch.float32, "F64": torch.float64, "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip


class StoredTensor(NamedTuple):
    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def find_folder(name: str) -> Path:
    """A folder as it is, or a hub name's snapshot, which is downloaded unless it is cached."""
    from huggingface_hub import snapshot_download

    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):  # `Path.is_dir` raises for a name that is too long
        return path
    if os.path.exists(path):
        raise InputError(
            f"{name} is a file. Give the checkpoint's folder, which has {CONFIG_FILE}."
        )
    if not is_hub_name(name):
        raise InputError(f"There is no folder named {name!r}, and it is no name on the hub.")
    try:
        # A repository may also hold the weights in other forms: in folders, or as Mistral's own.
        others = ["*/*", "consolidated*"]
        wanted = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": others}
        with contextlib.suppress(OSError):
            cached = Path(snapshot_download(name, local_files_only=True, **wanted))  # type: ignore[call-overload]
            if _is_complete(cached):
                return cached
        return Path(snapshot_download(name, **wanted))  # type: ignore[call-overload]
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise InputError(
            f"There is no folder named {name!r}, and the hub did not give that checkpoint:"
            f" {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        ) from error


def is_hub_name(name: str) -> bool:
    """Whether it has the form `owner/name`, and is not a path into a folder that exists."""
    owner, _, rest = name.partition("/")
    return bool(rest) and "/" not in rest and owner[:1].isalnum() and not os.path.exists(owner)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        if path.stat().st_size > LARGEST_JSON:
            raise ValueError(f"it is larger than {LARGEST_JSON >> 20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")  # noqa: TRY004 (the file is at fault)
    return content


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint. None of their bytes is read."""
    index = folder / INDEX_FILE
    if index.exists():
        files = read_json(index).get("weight_map")
        with reading(index):
            if not isinstance(files, dict) or not all(map(_is_file_name, files.values())):
                raise ValueError("its weight_map must name files in the same folder")
    elif (folder / SINGLE_FILE).exists():
        return _header(folder / SINGLE_FILE)
    else:
        raise InputError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Download the checkpoint's"
            " weights in full; qexport reads safetensors only."
        )
    headers = {file: _header(folder / file) for file in dict.fromkeys(files.values())}
    for name, file in files.items():
        if name not in headers[file]:
            raise InputError(f"{index} is damaged: it lists {name} in {file}, which lacks it.")
    return {name: headers[file][name] for name, file in files.items()}


class TensorReader:
    """Maps single tensors from their files, so that only their own pages are read."""

    def __init__(self, folder: Path, tensors: dict[str, StoredTensor]) -> None:
        self._folder, self._tensors = folder, tensors
        self._open: dict[str, Any] = {}

    def __call__(self, name: str) -> Tensor:
        """It may share the file's pages, so copy what is kept."""
        file = self._tensors[name].file
        with reading(self._folder / file), torch.device("cpu"):
            if file not in self._open:
                self._open[file] = safe_open(self._folder / file, "pt")
            return self._open[file].get_tensor(name)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError, SafetensorError) as error:
        raise InputError(
            f"{path} is missing or damaged: {error}. Download or copy it again."
        ) from None


def _is_complete(snapshot: Path) -> bool:
    """A download that was cut short leaves some of the files in the cache."""
    try:
        read_json(snapshot / CONFIG_FILE)
        read_headers(snapshot)
    except InputError:
        return False
    return True


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name


def _header(path: Path) -> dict[str, StoredTensor]:
    with reading(path), safe_open(path, "pt") as file:
        views = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
        found = [(name, view.get_dtype(), tuple(view.get_shape())) for name, view in views]
    for name, dtype, _ in found:
        if dtype not in _DTYPES:
            raise UnsupportedError(f"{path} holds {name} as {dtype}, which qexport has no use for.")
    return {name: StoredTensor(path.name, _DTYPES[dtype], shape) for name, dtype, shape in found}
