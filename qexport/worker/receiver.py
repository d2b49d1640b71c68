"""The engine's side of an update: buckets are checked against the plan, then loaded."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.wire.bucket import ALIGNMENT, Bucket
from qexport.wire.config import check_same_plan
from qexport.wire.plan import Plan
from qexport.wire.sender import Held

LoadWeights = Callable[[list[tuple[str, Tensor]]], object]


class Receiver:
    """Hands the tensors of each sound bucket to `load_weights`, in one call.

    It is a `Sender` too, so an export in the same process can send straight to it. The tensors are
    views of the bucket: `load_weights` must copy what it keeps.

    Attributes:
        version: The last committed version, or `None` before the first.
        mixed: An update failed after some of it was loaded. The engine must not serve until
            another commits.
    """

    def __init__(self, plan: Plan | str, load_weights: LoadWeights) -> None:
        self.plan = plan if isinstance(plan, Plan) else Plan.from_json(plan)
        self.version: int | None = None
        self.mixed = False
        self._load_weights = load_weights
        self._group_sizes = Counter(spec.group for spec in self.plan.tensors)
        self._missing = set(self.plan.by_name)
        self._incoming: int | None = None

    def begin(self, plan: Plan | str | None = None, version: int | None = None) -> Held:
        """Start an update afresh. A `plan` other than the receiver's is refused."""
        if plan is not None:
            check_same_plan(self.plan, plan if isinstance(plan, Plan) else Plan.from_json(plan))
        self._missing = set(self.plan.by_name)
        self._incoming = (self.version or 0) + 1 if version is None else version
        return Held(self.version)

    def send(self, bucket: Bucket) -> None:
        """Load a bucket. Nothing of it is loaded unless all of it is as planned."""
        self._check(bucket)
        data = bucket.data.detach()
        if data.storage_offset() % 8:  # torch cannot view such bytes as a wider dtype
            data = data.clone()
        tensors = list(Bucket(data, bucket.entries).tensors())
        self.mixed = True
        self._load_weights(tensors)
        self._missing.difference_update(entry["name"] for entry in bucket.entries)

    def commit(self) -> None:
        if self._missing:
            first = next(name for name in self.plan.by_name if name in self._missing)
            raise TransferError(
                f"The update lacks {len(self._missing)} of {len(self.plan.tensors)} tensors,"
                f" {first} first. It was not committed."
            )
        self.version = self._incoming if self._incoming is not None else (self.version or 0) + 1
        self.mixed = False
        self._end()

    def abort(self, error: BaseException | None = None) -> None:
        self._end()

    def _end(self) -> None:
        self._missing, self._incoming = set(self.plan.by_name), None

    def _check(self, bucket: Bucket) -> None:
        data, entries = bucket.data, bucket.entries
        flat = isinstance(data, Tensor) and data.ndim == 1 and data.is_contiguous()
        if not flat or data.dtype != torch.uint8 or not isinstance(entries, list | tuple):
            raise TransferError("A bucket is a flat uint8 tensor and a list of entries.")
        end, seen, size = 0, set(), data.numel()
        for entry in entries:
            name = entry.get("name") if isinstance(entry, dict) else None
            spec = self.plan.by_name.get(name) if isinstance(name, str) else None
            if spec is None:
                raise TransferError(f"The bucket holds {name!r:.200}, which is not in the plan.")
            if name in seen or name not in self._missing:
                raise TransferError(f"{name} came twice in one update.")
            shape, offset, nbytes = entry.get("shape"), entry.get("offset"), entry.get("nbytes")
            whole = isinstance(shape, list | tuple) and all(
                type(number) is int for number in (*shape, offset, nbytes)
            )
            planned = (spec.dtype, spec.shape, spec.nbytes)
            if not whole or (entry.get("dtype"), tuple(entry["shape"]), nbytes) != planned:
                raise TransferError(
                    f"{name} is {spec.dtype}{list(spec.shape)} in the plan, and the bucket's entry"
                    f" is {entry!r:.300}."
                )
            if entry["offset"] < end or entry["offset"] % ALIGNMENT:
                raise TransferError(f"{name} has the offset {offset}: unaligned, or overlapping.")
            end = entry["offset"] + spec.nbytes
            if end > size:
                raise TransferError(f"{name} ends at byte {end} of a bucket that has {size}.")
            seen.add(spec.name)
        counts = Counter(self.plan.by_name[name].group for name in seen)
        for entry in entries:
            group = self.plan.by_name[entry["name"]].group
            if counts[group] != self._group_sizes[group]:
                raise TransferError(f"{entry['name']} came without its scales or fusion partners.")
