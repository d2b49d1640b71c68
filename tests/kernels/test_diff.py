"""The CPU's search for changes, beside NumPy and the xxHash library, and the GPU's PTX."""

import numpy as np
import pytest
import xxhash

from qexport.kernels.cpu import diff
from qexport.kernels.cpu.loops import compiled

DENSE = -1
SIZES = [*range(64, 2304, 64), 8192, 8256, 1 << 20]


def run(data, old, counts):
    starts = np.cumsum([0, *SIZES])
    counts, hashes = np.array(counts, np.int32), np.zeros(len(SIZES), np.uint64)
    scratch = np.empty(max(SIZES) + 4, np.int32)
    out = np.empty((3, sum(map(diff.most_changes, SIZES))), np.uint8)
    tables = starts, starts[-1:], np.array([8])
    used, codes = compiled(diff.build, DENSE)(data, 0, old, *tables, counts, hashes, scratch, out)
    return counts.tolist(), hashes.tolist(), out[:, :used].tolist(), codes


def blocks(data):
    return np.split(data, np.cumsum(SIZES)[:-1])


def versions(share):
    random = np.random.default_rng(0)
    old = random.integers(0, 256, sum(SIZES), np.uint8)
    flips = random.integers(1, 256, len(old), np.uint8) * (random.random(len(old)) < share)
    flips[np.cumsum(SIZES) - 1] = 1
    return old, old ^ flips


@pytest.mark.parametrize("share", [0, 0.02, 0.24, 0.28, 1])
def test_hashes_counts_and_the_copy_at_every_kind_of_length(share):
    old, new = versions(share)
    differing = [np.count_nonzero(block) for block in blocks(old ^ new)]
    counts, hashes, _, codes = run(new, old, [DENSE] * len(SIZES))
    assert np.array_equal(old, new)
    assert hashes == [xxhash.xxh3_64_intdigest(block.data) for block in blocks(new)]
    assert codes == sum(differing)
    assert counts[:-1] == [
        DENSE if count > size / 4 else count
        for count, size in zip(differing[:-1], SIZES[:-1], strict=True)
    ]


@pytest.mark.parametrize("share", [0, 0.02, 0.24])
@pytest.mark.parametrize("misleading", [False, True])
def test_changes_that_are_listed_already_give_the_same(share, misleading):
    old, new = versions(share)
    if misleading:  # every line of the sample differs, and so the block goes whole
        blocks(new)[-1].reshape(-1, 64)[::513] ^= 0x55
    data, counts = new.copy(), []
    for place, flips in zip(blocks(data), blocks(old ^ new), strict=True):
        at = np.flatnonzero(flips)
        counts.append(len(at) if 4 * len(at) <= len(place) else DENSE)
        if counts[-1] != DENSE:
            place.view(np.int32)[: len(at)] = at * 256 + flips[at]
    copy = old.copy()
    found = run(data, copy, counts)
    assert found == run(new, old, [DENSE] * len(SIZES))
    assert np.array_equal(copy, new)
    assert (found[0][-1] == DENSE) == misleading


@pytest.mark.parametrize("name", ["_list", "_deliver"])
def test_the_gpus_programs_compile_with_wide_loads(name):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from qexport.kernels.cuda import diff as programs

    program = getattr(programs, name)
    if not isinstance(program, triton.JITFunction):
        pytest.skip("Triton is interpreting")
    constants = {"WORDS": programs.WORDS, "DENSE": DENSE}
    kinds = {"lines": "*i64", "first": "i32"} | dict.fromkeys(constants, "constexpr")
    signature = {each: kinds.get(each, "*i32") for each in program.arg_names}
    pointers = [at for at, kind in enumerate(signature.values()) if kind[0] == "*"]
    source = triton.compiler.ASTSource(
        program,
        signature,
        {key: value for key, value in constants.items() if key in signature},
        {(at,): [["tt.divisibility", 16]] for at in pointers},
    )
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 8})
    assert kernel.asm["cubin"]
    assert "ld.global.v4.b32" in kernel.asm["ptx"]
