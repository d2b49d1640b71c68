"""Many tensors of different shapes in one launch."""

import random

import pytest
import torch

from qexport.formats import Scheme, codec
from qexport.kernels import new_batch
from qexport.kernels.addresses import Addresses
from tests.support.numbers import awkward, calibrated_amax, same_bits

CPU = torch.device("cpu")
DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)]
SHAPES = [(1, 32), (130, 160), (3, 4096 + 32), (64, 64), (5, 384)]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("block", [(0, 0), (1, 0), (1, 32), (128, 128)], ids=str)
def test_measure_gives_each_blocks_largest_magnitude_in_bf16(block, dtype, device):
    matrices = [awkward(*shape, dtype, seed) for seed, shape in enumerate(SHAPES)]
    expected = [calibrated_amax(each.bfloat16(), Scheme("fp8", block)).float() for each in matrices]
    outs = [torch.zeros_like(each, device=device) for each in expected]
    batch = new_batch(device, 0)
    table = batch.new_table()
    for matrix, out in zip(matrices, outs, strict=True):
        source = table.keep(matrix.to(device))
        table.measure(None, source, matrix.shape, block, torch.bfloat16, table.keep(out))
    batch.run(table, Addresses([], device).values)
    assert all(same_bits(out.cpu(), amax) for out, amax in zip(outs, expected, strict=True))


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("scheme", [Scheme("int4", (1, 32)), Scheme("fp8", (128, 128))], ids=str)
def test_each_tensor_of_a_launch_has_its_own_shape_and_slot(scheme, device):
    matrices = [awkward(*shape, torch.bfloat16, seed) for seed, shape in enumerate(SHAPES)]
    amaxes = [calibrated_amax(each, scheme, 0.8) for each in matrices]
    outs = [torch.empty_like(each, device=device) for each in matrices]
    batch = new_batch(device, len(SHAPES))
    for slot, (matrix, amax, out) in enumerate(zip(matrices, amaxes, outs, strict=True)):
        batch.quantize(slot, matrix.to(device), scheme, amax.to(device), out)
    tally = batch.finish()
    for slot, (matrix, amax, out) in enumerate(zip(matrices, amaxes, outs, strict=True)):
        assert torch.equal(out.cpu(), codec.fold(matrix, scheme, amax).bfloat16())
        assert tally.clipped[slot] == codec.count_clipped(matrix, scheme, amax)
        assert tally.amax_bits[slot] == matrix.abs().max().float().view(torch.int32)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize(
    "dtypes",
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.half, torch.float32)],
    ids=str,
)
def test_a_copy_casts_as_torch_does(dtypes, device):
    sources = [awkward(1, count, dtypes[0]) for count in (1, 17, 32, 4096, 4099)]
    outs = [torch.empty_like(each, dtype=dtypes[1], device=device) for each in sources]
    batch = new_batch(device, 1)
    for source, out in zip(sources, outs, strict=True):
        batch.copy(0, source.to(device), out)
    batch.finish()
    assert all(same_bits(o.cpu(), s.to(dtypes[1])) for o, s in zip(outs, sources, strict=True))


def test_a_view_is_located_only_within_one_tensor():
    generator, memory = random.Random(0), torch.empty(40)
    for _ in range(300):
        *spans, (first, last) = (sorted(generator.sample(range(41), 2)) for _ in range(4))
        found = Addresses([memory[a:b] for a, b in spans], CPU).locate(memory[first:last])
        holders = [index for index, (a, b) in enumerate(spans) if a <= first and last <= b]
        assert (found is None) == (not holders)
        if found is not None:
            assert found.base in holders
            assert found.offset == 4 * (first - spans[found.base][0])


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_scatter_writes_a_box_of_bytes_and_nothing_else(device):
    generator, batch = random.Random(0), new_batch(device, 0)
    table, pairs = batch.new_table(), []
    for step in (1, 2, 4, 8) * 3:
        rows, cols = generator.choice([1, 3, 300]), step * generator.randint(1, 40)
        left, right = (step * generator.randint(0, 3) for _ in range(2))
        piece = torch.randint(1, 256, (rows, cols), dtype=torch.uint8)
        out = torch.zeros(rows, left + cols + right, dtype=torch.uint8, device=device)
        place = table.keep(out)._replace(offset=left)
        table.scatter(table.keep(piece.to(device)), rows, cols, place, out.shape[1])
        pairs.append((out, torch.nn.functional.pad(piece, (left, right))))
    batch.run(table, Addresses([], device).values)
    assert all(torch.equal(out.cpu(), expected) for out, expected in pairs)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "scheme", [Scheme("mxfp4", (1, 32), True), Scheme("fp8", (128, 128), True)], ids=str
)
def test_rows_of_a_transposed_matrix_are_read_in_place(scheme, dtype, device):
    cols = 2080 if device == CPU else 160  # on a CPU, wide enough to be done in strips
    stored = awkward(cols, 300, dtype).to(device)
    view, addresses = stored.mT[7:276], Addresses([stored], device)
    out, batch = torch.empty(view.shape, dtype=dtype, device=device), new_batch(device, 1)
    table = batch.new_table()
    table.quantize(
        0, addresses.locate_matrix(view), view.shape, scheme, dtype, None, table.keep(out)
    )
    batch.run(table, addresses.values)
    assert torch.equal(out.cpu(), codec.fold(view.cpu().contiguous(), scheme, None).to(dtype))
    assert Addresses([stored[:-1]], device).locate_matrix(view) is None
