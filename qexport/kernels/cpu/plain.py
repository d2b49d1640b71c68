"""The loop for unquantized tensors: copy and look for bad values in one pass."""

from typing import Any

from qexport.kernels.cpu import pairs, simd
from qexport.kernels.cpu.loops import FIRST, LAST, SEEN
from qexport.kernels.cpu.pairs import FP32, FP32_AS_BF16, PAIR, magnitude
from qexport.kernels.cpu.simd import LANES, halves, maximum, words
from qexport.kernels.table import OUT, SOURCE


def build(kind: int, out_kind: int, signature: str) -> Any:
    def loop(tasks: Any, amax_kind: int, scale_kind: int) -> None:
        """Copy each task's elements. An address of 0 for the output only measures them."""
        signature  # noqa: B018 (makes it part of the cache key)
        size = 4 if kind == FP32 else 2
        for task in tasks:
            first, last, source, out = task[FIRST], task[LAST], task[SOURCE], task[OUT]
            peak = words(0)
            whole = last - (last - first) % PAIR
            for index in range(first, whole, PAIR):
                pairs.prefetch(source, kind, index)
                pair = pairs.load_pair(source, kind, index)
                peak = pairs.higher(peak, pairs.peak(pair, kind), kind)
                if out != 0 and kind == out_kind:
                    for at in range(size * index, size * (index + PAIR), 4 * LANES):
                        simd.store32(out + at, simd.load32(source + at))
                elif out != 0:
                    pairs.store_pair(out, out_kind, index, pair.even, pair.odd, halves(0))
            seen_amax = pairs.peak_bits(peak, kind)
            for index in range(whole, last, LANES):
                values = pairs.load_some(source, min(kind, FP32), index, last - index)
                if kind == FP32_AS_BF16:
                    values = pairs.as_bf16(values, values).even
                seen_amax = maximum(seen_amax, magnitude(values))
                if out != 0:
                    pairs.store_some(out, out_kind, index, last - index, values)
            task[SEEN] = simd.largest(seen_amax)

    return loop
