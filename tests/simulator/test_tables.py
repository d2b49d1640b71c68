"""Planted faults in kernels that load their addresses from a table."""

import pytest
import torch

from tests.support.cuda import simulator

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@triton.jit
def double(table, count):
    """A row of `table` has the addresses of a source, a target and a running maximum."""
    row, index = table + 3 * tl.program_id(0), tl.arange(0, 16)
    source = tl.multiple_of(tl.load(row).to(tl.pointer_type(tl.float32)), 16)
    values = tl.load(source + index, mask=index < count, other=0.0)
    tl.store(tl.load(row + 1).to(tl.pointer_type(tl.float32)) + index, 2 * values, index < count)
    tl.atomic_max(tl.load(row + 2).to(tl.pointer_type(tl.float32)), tl.max(values))


@triton.jit
def gather(table, out):
    index = tl.arange(0, 2)
    tl.store(out + index, tl.load(tl.load(table + index).to(tl.pointer_type(tl.float32))))


def row(first=0):
    source = torch.arange(first, first + 8.0, device="cuda")
    return [source, torch.zeros(8, device="cuda"), torch.zeros(1, device="cuda")]


def table_of(tensors):
    return torch.tensor([each.data_ptr() for each in tensors], device="cuda")


def test_one_launch_loads_stores_and_reduces_through_a_table():
    tensors = row() + row(10)
    table = table_of(tensors)
    simulator.counts.clear()
    double[(2,)](table, 8)
    assert simulator.totals() == {"launch": 1}
    assert tensors[4].tolist() == list(range(20, 36, 2))
    assert (tensors[2].item(), tensors[5].item()) == (7, 17)


def test_each_lane_may_point_into_another_storage():
    first, second, out = row()[0], row(10)[0], torch.empty(2, device="cuda")
    table = table_of([first[3:], second[5:]])
    gather[(1,)](table, out)
    assert out.tolist() == [3, 15]
    del second
    with pytest.raises(Exception, match="freed memory"):
        gather[(1,)](table, out)


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize(
    ("move", "why"),
    [
        (lambda tensor: tensor.cpu(), "host memory"),
        (lambda tensor: tensor.cuda(1), "memory of cuda:1"),
        (lambda tensor: tensor.new_empty(2, dtype=torch.uint8), "outside a storage"),
    ],
)
def test_an_address_must_be_inside_a_storage_of_this_gpu(column, move, why):
    tensors = row()
    tensors[column] = move(tensors[column])
    with pytest.raises(Exception, match=f"illegal memory access.*{why}"):
        double[(1,)](table_of(tensors), 8)


def test_one_element_too_many_is_illegal():
    tensors = row()
    with pytest.raises(Exception, match="outside a storage"):
        double[(1,)](table_of(tensors), 9)


@pytest.mark.parametrize("how", ["replaced", "resized"])
def test_a_stale_table_is_illegal(how):
    tensors = row()
    table = table_of(tensors)
    if how == "replaced":
        tensors[0].data = tensors[0].clone()
    else:
        tensors[0].untyped_storage().resize_(0).resize_(32)
    with pytest.raises(Exception, match="freed memory"):
        double[(1,)](table, 8)
    double[(1,)](table_of(tensors), 8)


def test_a_false_hint_of_alignment_faults():
    source, *rest = row()
    double[(1,)](table_of([source[4:], *rest]), 4)
    with pytest.raises(Exception, match="misaligned"):
        double[(1,)](table_of([source[1:], *rest]), 4)


@pytest.mark.parametrize(
    ("column", "use", "races"),
    [(0, torch.sum, False), (0, torch.zero_, True), (1, torch.sum, True), (2, torch.sum, True)],
)
def test_an_access_through_a_table_is_a_use_of_that_storage(column, use, races):
    tensors, side = row(), torch.cuda.Stream()
    table = table_of(tensors)
    with torch.cuda.stream(side):
        double[(1,)](table, 8)
    if races:
        with pytest.raises(simulator.RaceError):
            use(tensors[column])
        torch.cuda.current_stream().wait_stream(side)
    use(tensors[column])
    torch.cuda.synchronize()


def test_sharing_a_storage_keeps_its_address():
    tensors = row()
    table = table_of(tensors)
    tensors[1].untyped_storage()._share_cuda_()
    double[(1,)](table, 8)
    assert tensors[1].tolist() == list(range(0, 16, 2))
