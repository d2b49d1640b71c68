"""The memory that a route's windows lie in: by address for a table, and as views for the rest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qexport.errors import InputError
from qexport.export.route import SCRATCH, Window
from qexport.kernels.table import Int64s
from qexport.wire.bucket import BucketLayout


class Outputs(NamedTuple):
    """Where a bucket is written.

    Attributes:
        addresses: Of each of its tensors, and then of the scratch buffer.
    """

    device: torch.device
    addresses: Int64s
    views: Callable[[Sequence[Window]], list[Tensor]]


def require_room(buffer: Tensor, nbytes: int) -> None:
    """The kernels write by address, and the buffer may be one that a user's sender made."""
    flat = buffer.dtype == torch.uint8 and buffer.ndim == 1 and buffer.is_contiguous()
    if not flat or len(buffer) < nbytes or buffer.data_ptr() % 8:
        raise InputError(
            f"A bucket needs a flat uint8 tensor of {nbytes:,} bytes or more, at an address that"
            f" is a multiple of 8. The sender's allocate gave {buffer.dtype}{list(buffer.shape)}."
        )


def in_bucket(layout: BucketLayout, bucket: Tensor, scratch: Tensor) -> Outputs:
    def views(windows: Sequence[Window]) -> list[Tensor]:
        dtypes = {window.dtype for window in windows}
        of_bucket, of_scratch = (
            {it: _typed(raw, it) for it in dtypes} for raw in (bucket, scratch)
        )
        found = []
        for tensor, dtype, shape, strides, offset in windows:
            flat, start = of_scratch[dtype] if tensor == SCRATCH else of_bucket[dtype]
            found.append(flat.as_strided(shape, strides, start + offset))
        return found

    addresses = np.append(layout.offset_array + bucket.data_ptr(), scratch.data_ptr())
    return Outputs(bucket.device, addresses, views)


def in_tensors(layout: BucketLayout, tensors: list[Tensor], scratch: Tensor) -> Outputs:
    """For `tensors` that stand in for those of a bucket."""

    def view(window: Window) -> Tensor:
        index, dtype, shape, strides, offset = window
        if index == SCRATCH:
            flat, start = _typed(scratch, dtype)
            return flat.as_strided(shape, strides, start + offset)
        if shape == layout.specs[index].shape and window.dense:
            return tensors[index]
        offset -= layout.offsets[index] // dtype.itemsize
        return tensors[index].as_strided(shape, strides, offset)

    addresses = np.array([each.data_ptr() for each in (*tensors, scratch)], np.int64)
    return Outputs(scratch.device, addresses, lambda windows: list(map(view, windows)))


def _typed(raw: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """Bytes as elements of `dtype`, and the storage offset of the first."""
    flat = raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)
    return flat, int(flat.storage_offset())
