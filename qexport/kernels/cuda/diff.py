"""Finds blocks' changes on a GPU, and stores only those in pinned host memory.

Each block has one program, and a place of its own in every buffer. So nothing depends on another
block's count, and the host need not learn any before the bytes move.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

WORDS = 4096
"""What a program reads at once. With a program for each MiB, that keeps the memory busy."""


@triton.jit
def _place(lines: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's block in the bucket: its first word, and its number of words."""
    origin, mine = tl.load(lines + first), lines + first + tl.program_id(0)
    start, stop = tl.load(mine), tl.load(mine + 1)
    return (start - origin) * 16, (stop - start).to(tl.int32) * 16


@triton.jit(do_not_specialize=["first"])
def _list(
    new: tl.tensor,
    old: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    changes: tl.tensor,
    counts: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    start, size = _place(lines, first)
    at, count = size * 0, size * 0
    while at < size:
        word = tl.multiple_of(at, WORDS) + tl.arange(0, WORDS)
        value = tl.load(new + start + word, mask=word < size, other=0)
        flipped = value ^ tl.load(old + start + word, mask=word < size, other=0)
        each = tl.zeros_like(flipped)
        for byte in tl.static_range(4):
            each += ((flipped >> 8 * byte & 0xFF) != 0).to(tl.int32)
        found = tl.sum(each, 0)
        if found > 0:
            tl.store(old + start + word, value, mask=flipped != 0)
            if count + found <= size:
                slot = count + tl.cumsum(each, 0) - each
                for byte in tl.static_range(4):
                    bits = flipped >> 8 * byte & 0xFF
                    tl.store(changes + start + slot, (4 * word + byte) << 8 | bits, mask=bits != 0)
                    slot += (bits != 0).to(tl.int32)
        at, count = at + WORDS, count + found
    tl.store(counts + tl.program_id(0), count)


@triton.jit(do_not_specialize=["first"])
def _deliver(
    new: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    changes: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    out_counts: tl.tensor,
    DENSE: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Apart from `_list`, whose scattered stores would each be a packet on PCIe."""
    start, size = _place(lines, first)
    count = tl.load(counts + tl.program_id(0))
    at, listed = size * 0, count <= size
    length = (tl.minimum(count, size) + 15) // 16 * 16  # whole lines, for wide stores
    while at < length:
        word = tl.multiple_of(at, WORDS) + tl.arange(0, WORDS)
        if listed:
            value = tl.load(changes + start + word, mask=word < length, other=0)
        else:
            value = tl.load(new + start + word, mask=word < length, other=0)
        tl.store(out + start + word, value, mask=word < length)
        at += WORDS
    tl.store(out_counts + tl.program_id(0), tl.where(listed, count, DENSE))


def find_changes(
    new: Tensor,
    old: Tensor,
    lines: Tensor,
    first: int,
    out: Tensor,
    out_counts: Tensor,
    dense: int,
) -> None:
    """Make `old` equal `new`, in two launches on the current stream, without a wait.

    Args:
        new: uint8, the bytes of the blocks from `first` on. So is `old`.
        lines: int64, on the GPU. Each block's start in the export, then the end, in 64 bytes.
        out: uint8, pinned. A block's place gets its changes, in the form of `kernels.cpu.diff`, or
            its bytes if those take less room.
        out_counts: int32, pinned. Gets each block's number of changes, or `dense`.
    """
    new, old, out = (each.view(torch.int32) for each in (new, old, out))
    changes, counts = torch.empty_like(new), torch.empty_like(out_counts, device=new.device)
    grid, options = (len(counts),), {"WORDS": WORDS, "num_warps": 8}
    with torch.cuda.device(new.device):
        _list[grid](new, old, lines, first, changes, counts, **options)
        _deliver[grid](new, lines, first, changes, counts, out, out_counts, dense, **options)
