"""What the clients of unmodified engines share. Such an engine takes checkpoint tensors only."""

import base64
import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from qexport.engines.base import Settings, Status
from qexport.errors import TransferError, UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.transport.process_group import nccl_version
from qexport.wire.bucket import Bucket
from qexport.wire.plan import Plan

_INCOMPLETE = "incomplete after "


def checkpoint_part(bucket: Bucket, plan: Plan) -> Bucket:
    """The bucket without the attributes that its weights already reflect."""
    entries = [each for each in bucket.entries if plan.by_name[each["name"]].role != "baked"]
    return Bucket(bucket.data, entries)


def pieces(bucket: Bucket) -> list[Tensor]:
    """The bytes of each tensor."""
    return [bucket.data[it["offset"] : it["offset"] + it["nbytes"]] for it in bucket.entries]


def without_gaps(bucket: Bucket) -> Bucket:
    """The tensors end to end, each aligned for its dtype. No copy if they already lie so."""
    end = 0
    for entry in bucket.entries:
        if entry["offset"] != end:
            break
        end += entry["nbytes"]
    else:
        return Bucket(bucket.data[:end], bucket.entries)
    order = sorted(bucket.entries, key=lambda entry: -dtype_named(entry["dtype"]).itemsize)
    entries, end = [], 0
    for entry in order:
        entries.append(entry.copy())
        entries[-1]["offset"], end = end, end + entry["nbytes"]
    return Bucket(torch.cat(pieces(Bucket(bucket.data, order))), entries)


def manifest(bucket: Bucket, dtypes: str = "dtypes") -> dict[str, list[Any]]:
    return {
        "names": [entry["name"] for entry in bucket.entries],
        dtypes: [entry["dtype"] for entry in bucket.entries],
        "shapes": [entry["shape"] for entry in bucket.entries],
    }


def incomplete(status: Status) -> str:
    """The version that marks an engine while it is written, for whichever trainer comes next."""
    return f"{_INCOMPLETE}{status.version or 0}"


def status_from(label: object, halted: bool = False) -> Status:
    """What an engine's `weight_version` says about it."""
    number = str(label).removeprefix(_INCOMPLETE)
    version = int(number) if number.isascii() and number.isdecimal() else None
    return Status(version, halted or number != str(label))


def check_transport(settings: Settings, engine: str, offered: tuple[str, ...]) -> None:
    if settings.transport not in ("auto", *offered):
        raise UnsupportedError(
            f"{engine} has no transport {settings.transport!r}. It has: {', '.join(offered)}."
        )


@contextlib.contextmanager
def nccl_advice(device: torch.device, untried: bool = True) -> Iterator[None]:
    """Around a group's first use. These servers tell neither their NCCL nor its settings."""
    try:
        yield
    except (TransferError, RuntimeError) as error:
        if device.type != "cuda" or not untried:
            raise
        raise TransferError(
            f"{str(error).rstrip('.')}. Both sides need the same NCCL and the same"
            f" NCCL_CUMEM_ENABLE. The trainer has {nccl_version(device)} and"
            f" {os.environ.get('NCCL_CUMEM_ENABLE', 'no such setting')}; start the server with"
            " NCCL_DEBUG=INFO to see its own."
        ) from error


class PickledCall:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._reduced


def pickled(value: object) -> str:
    return base64.b64encode(pickle.dumps(value, protocol=4)).decode()
