"""The loop for unquantized tensors: copy and look for bad values in one pass."""

from typing import Any

from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.pairs import FP32, PAIR, magnitude
from qexport.kernels.cpu.simd import LANES, maximum, words


def build(kind: int, signature: str) -> Any:
    def loop(first: int, last: int, source: int, out: int) -> tuple[int, int]:
        """Copy the elements `first` to `last`. An address of 0 for `out` only measures them."""
        signature  # noqa: B018 (makes it part of the cache key)
        size = 4 if kind == FP32 else 2
        seen_amax = words(0)
        whole = last - (last - first) % PAIR
        for index in range(first, whole, PAIR):
            even, odd = pairs.load_pair(source, kind, index)
            seen_amax = maximum(seen_amax, maximum(magnitude(even), magnitude(odd)))
            if out != 0:
                for at in range(size * index, size * (index + PAIR), 4 * LANES):
                    simd.store32(out + at, simd.load32(source + at))
        for index in range(whole, last, LANES):
            values = pairs.load_some(source, kind, index, last - index)
            seen_amax = maximum(seen_amax, magnitude(values))
        if out != 0:
            for at in range(size * whole, size * last, LANES):
                rest = size * last - at
                simd.store_first8(out + at, simd.load_first8(source + at, rest), rest)
        return simd.largest(seen_amax), 0

    return loop
