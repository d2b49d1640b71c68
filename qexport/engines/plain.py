"""What the clients of unmodified engines share. Such an engine takes checkpoint tensors only."""

import base64
import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qexport.engines.base import Settings, Status
from qexport.errors import TransferError, UnsupportedError
from qexport.formats.dtypes import dtype_named
from qexport.transport.process_group import nccl_version
from qexport.wire.bucket import Bucket, BucketLayout, Entry, layout_of
from qexport.wire.plan import Plan, TensorSpec
from qexport.wire.views import ViewMaker

T = TypeVar("T")

_INCOMPLETE = "incomplete after "


class Listing(list[Entry]):
    """Entries that every send of one layout shares, so nobody may change them."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        super().__init__(entries)
        self.derived: dict[Hashable, Any] = {}


_LISTINGS: WeakKeyDictionary[BucketLayout, Listing] = WeakKeyDictionary()


def checkpoint_part(bucket: Bucket, plan: Plan) -> Bucket:
    """The bucket without the attributes that its weights already reflect."""
    layout = layout_of(bucket)
    listing = None if layout is None else _LISTINGS.get(layout)
    if listing is None:
        entries = bucket.entries if layout is None else layout.entries()
        listing = Listing(it for it in entries if plan.by_name[it["name"]].role != "baked")
        if layout is not None:
            _LISTINGS[layout] = listing
    return Bucket(bucket.data, listing)


def derived(entries: list[Entry], key: Hashable, make: Callable[[], T]) -> T:
    """What `make` works out from `entries` and `key` alone. For a `Listing` it is called once."""
    if not isinstance(entries, Listing):
        return make()
    if key not in entries.derived:
        entries.derived[key] = make()
    return entries.derived[key]


def pieces(bucket: Bucket) -> list[Tensor]:
    """The bytes of each tensor."""
    entries = bucket.entries

    def make() -> ViewMaker:
        specs = [TensorSpec(it["name"], (it["nbytes"],), "uint8", "", "", 0) for it in entries]
        return ViewMaker(specs, [it["offset"] for it in entries])

    return derived(entries, "pieces", make).views(bucket.data)


def without_gaps(bucket: Bucket) -> Bucket:
    """The tensors end to end, each aligned for its dtype. No copy if they already lie so."""
    entries = bucket.entries
    order, packed = derived(entries, "without gaps", lambda: _packed(entries))
    if order is None:
        end = entries[-1]["offset"] + entries[-1]["nbytes"] if entries else 0
        return Bucket(bucket.data[:end], entries)
    return Bucket(torch.cat(pieces(Bucket(bucket.data, order))), packed)


def _packed(entries: list[Entry]) -> tuple[Listing | None, Listing]:
    """The order in which to join the tensors, unless they have no gaps, and their entries then."""
    ends = itertools.accumulate((it["nbytes"] for it in entries), initial=0)
    if all(it["offset"] == end for it, end in zip(entries, ends, strict=False)):
        return None, Listing(())
    order = Listing(sorted(entries, key=lambda it: -dtype_named(it["dtype"]).itemsize))
    ends = itertools.accumulate((it["nbytes"] for it in order), initial=0)
    return order, Listing({**it, "offset": end} for it, end in zip(order, ends, strict=False))


def manifest(bucket: Bucket, dtypes: str = "dtypes") -> dict[str, list[Any]]:
    def column(key: Literal["name", "dtype", "shape"]) -> list[Any]:
        return derived(bucket.entries, key, lambda: [entry[key] for entry in bucket.entries])

    return {"names": column("name"), dtypes: column("dtype"), "shapes": column("shape")}


def incomplete(status: Status) -> str:
    """The version that marks an engine while it is written, for whichever trainer comes next."""
    return f"{_INCOMPLETE}{status.version or 0}"


def status_from(label: object, halted: bool = False) -> Status:
    """What an engine's `weight_version` says about it."""
    number = str(label).removeprefix(_INCOMPLETE)
    version = int(number) if number.isascii() and number.isdecimal() else None
    return Status(version, halted or number != str(label))


def sole_version(labels: set[str]) -> int | None:
    """That of an answer computed under these labels. `None` unless there is exactly one."""
    return status_from(min(labels)).version if len(labels) == 1 else None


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
