"""Checks an update's buckets against the plan. A layout that has passed is not checked again."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from qexport.errors import TransferError
from qexport.wire.bucket import ALIGNMENT, Bucket, Entry, layout_of, same_entries
from qexport.wire.plan import Plan, TensorSpec
from qexport.wire.views import ViewMaker


class CheckedLayout:
    """Whole groups of the plan's tensors, at sound offsets.

    Attributes:
        entries: What it was made from, unless a `BucketLayout` vouches for that.
    """

    def __init__(self, specs: Sequence[TensorSpec], offsets: Sequence[int]) -> None:
        self.specs, self.offsets = specs, offsets
        self.groups = frozenset(spec.group for spec in specs)
        self.end = offsets[-1] + specs[-1].nbytes if specs else 0
        self.entries: list[Entry] | None = None

    @functools.cached_property
    def view_maker(self) -> ViewMaker:
        return ViewMaker(self.specs, self.offsets)


class BucketChecker:
    """An update is `begin`, `check` and then `add` for each bucket, and `require_all`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._group_sizes = Counter(spec.group for spec in plan.tensors)
        self._arrived: set[int] = set()
        # Those of this update and of the one before, so that other bucket sizes do not pile up.
        self._layouts: dict[Hashable, CheckedLayout] = {}
        self._earlier: dict[Hashable, CheckedLayout] = {}

    def begin(self) -> None:
        self._arrived = set()
        if self._layouts:
            self._earlier, self._layouts = self._layouts, {}

    def check(self, bucket: Bucket) -> CheckedLayout:
        """Refuse a bucket that is not as planned, or that holds what has already come."""
        data, layout = bucket.data, layout_of(bucket)
        flat = isinstance(data, Tensor) and data.ndim == 1 and data.is_contiguous()
        listed = layout is not None or isinstance(bucket.entries, list | tuple)
        if not flat or data.dtype != torch.uint8 or not listed:
            raise TransferError("A bucket is a flat uint8 tensor and a list of entries.")
        entries = list(bucket.entries) if layout is None else None
        key = _first_name(entries) if layout is None else layout.key
        found = self._layouts.get(key) or self._earlier.get(key)
        if (
            found is None
            or found.end > len(data)
            or not self._arrived.isdisjoint(found.groups)
            or (layout is None and not same_entries(entries, found.entries or []))
        ):
            found = self._check_each(layout.entries() if layout else entries or [], len(data))
            if layout is None:
                found.entries = [{**it, "shape": it["shape"][:]} for it in entries or []]
        self._layouts[key] = found
        return found

    def add(self, layout: CheckedLayout) -> None:
        """Its tensors have been loaded."""
        self._arrived |= layout.groups

    def require_all(self) -> None:
        if len(self._arrived) < len(self._group_sizes):
            missing = [spec.name for spec in self.plan.tensors if spec.group not in self._arrived]
            raise TransferError(
                f"The update lacks {len(missing)} of {len(self.plan.tensors)} tensors,"
                f" {missing[0]} first. It was not committed."
            )

    def _check_each(self, entries: list[Entry], size: int) -> CheckedLayout:
        end = 0
        specs: dict[str, TensorSpec] = {}
        for entry in entries:
            name = entry.get("name") if isinstance(entry, dict) else None
            spec = self.plan.by_name.get(name) if isinstance(name, str) else None
            if spec is None:
                raise TransferError(f"The bucket holds {name!r:.200}, which is not in the plan.")
            if name in specs or spec.group in self._arrived:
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
            end = entry["offset"] + entry["nbytes"]
            if end > size:
                raise TransferError(f"{name} ends at byte {end} of a bucket that has {size}.")
            specs[spec.name] = spec
        counts = Counter(spec.group for spec in specs.values())
        for spec in specs.values():
            if counts[spec.group] != self._group_sizes[spec.group]:
                raise TransferError(f"{spec.name} came without its scales or fusion partners.")
        return CheckedLayout(list(specs.values()), [entry["offset"] for entry in entries])


def _first_name(entries: Any) -> tuple[str] | None:
    """In a tuple, so that it is no layout's key."""
    name = entries[0].get("name") if entries and isinstance(entries[0], dict) else None
    return (name,) if isinstance(name, str) else None
