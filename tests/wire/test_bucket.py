import copy
import dataclasses
import gc
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qexport import Bucket
from qexport.wire.bucket import BucketLayout, layout_of, with_data
from qexport.wire.plan import TensorSpec
from qexport.wire.views import ViewMaker
from tests.support.buckets import contents, described, lines_run, mixture, random_buckets

KINDS = st.tuples(
    st.sampled_from([(), (3,), (3,), (2, 40), (0, 3), (2, 1, 5)]),
    st.sampled_from(["uint8", "bfloat16", "int64"]),
)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.lists(KINDS, min_size=1, max_size=5), st.integers(1, 20)), max_size=4))
def test_each_view_is_its_own_bytes_however_tensors_repeat(repeats):
    kinds = [kind for period, times in repeats for kind in period * times]
    specs = [TensorSpec(str(n), *kind, "", "", n) for n, kind in enumerate(kinds)]
    layout = BucketLayout(specs)
    data = torch.empty(layout.nbytes + 64, dtype=torch.uint8)[64:]
    start = 64
    for (shape, name), view in zip(kinds, layout.open(data), strict=True):
        dtype = getattr(torch, name)
        assert (view.shape, view.dtype, view.is_contiguous()) == (shape, dtype, True)
        assert view.untyped_storage() is data.untyped_storage()
        assert view.storage_offset() * dtype.itemsize == start
        start += math.ceil(math.prod(shape) * dtype.itemsize / 64) * 64


def test_views_at_offsets_in_any_order():
    specs = [TensorSpec(str(n), (2,), "uint8", "", "", n) for n in range(4)]
    views = ViewMaker(specs, [24, 0, 16, 8]).views(torch.arange(32, dtype=torch.uint8))
    assert [view.tolist() for view in views] == [[24, 25], [0, 1], [16, 17], [8, 9]]


def test_no_view_reaches_past_a_buffer_that_is_cut_short():
    (bucket,) = random_buckets(mixture())
    with pytest.raises(ValueError, match="end at byte"):
        list(with_data(bucket, bucket.data[:-64]).tensors())


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        list(random_buckets(mixture())[0].tensors())
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_bucket_costs_nothing_for_each_tensor():
    def cost(experts):
        layout = BucketLayout(mixture(experts).tensors)
        buffer = torch.empty(layout.nbytes, dtype=torch.uint8)
        return lines_run(lambda: repr(with_data(layout.bucket(buffer), buffer)))

    assert cost(4) == cost(64) > 0


def test_entries_are_the_callers_own():
    plan = mixture()
    (bucket,) = random_buckets(plan)
    layout = layout_of(bucket)
    first = {"name": "layers.0.norm.weight", "dtype": "bfloat16", "offset": 0, "nbytes": 16}
    assert bucket.entries[0] == {**first, "shape": [8]}
    assert layout_of(bucket) is layout
    bucket.entries[0]["shape"][:] = [2, 4]
    assert layout_of(bucket) is None
    for same in (bucket, with_data(bucket, bucket.data.clone())):
        assert next(same.tensors())[1].shape == (2, 4)
    assert described(layout.bucket(bucket.data).tensors()) == contents(plan, [bucket])


@pytest.mark.parametrize(
    "again",
    [
        lambda it: pickle.loads(pickle.dumps(it)),
        copy.copy,
        copy.deepcopy,
        lambda it: dataclasses.replace(it, data=it.data.clone()),
        lambda it: Bucket(**dataclasses.asdict(it)),
    ],
)
def test_a_bucket_is_still_plain_data(again):
    plan = mixture()
    (bucket,) = random_buckets(plan)
    assert described(again(bucket).tensors()) == contents(plan, [bucket])
    with pytest.raises(dataclasses.FrozenInstanceError):
        bucket.entries = []


@pytest.mark.gpu
def test_gaps_on_a_gpu_are_zeroed_without_a_wait():
    layout = BucketLayout(mixture(1, 1).tensors)
    buffer = torch.ones(layout.nbytes, dtype=torch.uint8, device="cuda")
    layout.zero_gaps(buffer.clone())
    torch.cuda.set_sync_debug_mode("error")
    try:
        layout.zero_gaps(buffer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not buffer.any()  # each of these tensors is shorter than 64 bytes
