import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qexport
from qexport import progress
from tests.support.exports import Recorder, quantized
from tests.support.models import tiny
from tests.support.numbers import same_bits


def with_buffers(tensors):
    model = tiny(num_hidden_layers=0, vocab_size=4)
    for index, tensor in enumerate(tensors):
        holder = torch.nn.Module()
        holder.register_buffer("value", tensor)
        model.add_module(f"extra{index}", holder)
    return model


def received(export, bucket_size):
    tensors = {}
    for bucket in export.buckets(bucket_size):
        assert (bucket.data.dtype, bucket.data.ndim) == (torch.uint8, 1)
        assert not bucket.data.requires_grad
        assert json.loads(json.dumps(bucket.entries)) == bucket.entries
        gaps = bucket.data.clone()
        for entry, (name, view) in zip(bucket.entries, bucket.tensors(), strict=True):
            assert entry["offset"] % 64 == 0
            assert name not in tensors
            tensors[name] = view.clone()
            gaps[entry["offset"] : entry["offset"] + entry["nbytes"]] = 0
        assert not gaps.any()
    return tensors


def test_odd_tensors_arrive_byte_for_byte():
    generator = torch.Generator().manual_seed(0)
    sizes = (1023, 1024, 1025, 4096, 1)
    odd = [torch.randint(1, 256, (n,), generator=generator, dtype=torch.uint8) for n in sizes]
    odd += [
        torch.tensor([1.5, -0.0, 3], dtype=torch.bfloat16),
        torch.tensor(1.001),
        torch.arange(5.0).to(torch.float8_e4m3fn),
        torch.empty(0, 3),
        torch.arange(12.0).view(3, 4).t(),
        torch.tensor([True, False]),
        torch.tensor([2**40, -1]),
        torch.tensor([0.0, -torch.inf]),
    ]
    export = qexport.export_for_rollout(with_buffers(odd))
    for tensors in (received(export, 1024), dict(export)):
        assert all(same_bits(tensors[f"extra{i}.value"], it) for i, it in enumerate(odd))
    assert export.verify().ok


@settings(max_examples=25)
@given(st.lists(st.integers(0, 700), max_size=12), st.integers(1, 2000))
def test_only_a_lone_group_exceeds_the_bucket_size(sizes, bucket_size):
    extras = [torch.full((size,), index + 1, dtype=torch.uint8) for index, size in enumerate(sizes)]
    model = with_buffers(extras)
    export = qexport.export_for_rollout(model)
    tensors = received(export, bucket_size)
    assert all(same_bits(tensors[name], it) for name, it in model.state_dict().items())
    for bucket in export.buckets(bucket_size):
        assert len(bucket.data) <= bucket_size or len(bucket.entries) == 1


@pytest.mark.parametrize("layout", ["folded", "compressed-tensors"])
def test_fusion_partners_and_scales_reach_one_load_call_at_every_size(layout):
    export = qexport.export_for_rollout(quantized("nvfp4", "deepseek_v3"), layout=layout)
    names = [spec.name for spec in export.plan.tensors]
    partners = [
        ("layers.0.self_attn.q_a_proj.", "layers.0.self_attn.kv_a_proj_with_mqa."),
        ("layers.0.mlp.gate_proj.", "layers.0.mlp.up_proj."),
        ("experts.3.gate_proj.", "experts.3.up_proj."),
        ("layers.1.self_attn.o_proj.",),
    ]
    groups = [{name for name in names if any(it in name for it in marks)} for marks in partners]
    assert all(len(group) >= 3 for group in groups)
    for size in [1, *(int(1.5**power) for power in range(15, 37))]:
        calls = []
        receiver = qexport.Receiver(export.plan, lambda got, c=calls: c.append({n for n, _ in got}))
        export.send(receiver, bucket_size=size)
        assert sorted(name for call in calls for name in call) == sorted(names)
        assert all(any(group <= call for call in calls) for group in groups)


def test_a_group_is_one_expert_and_layers_come_in_order():
    export = qexport.export_for_rollout(quantized("fp8", "qwen3_moe", num_hidden_layers=12))
    for bucket in export.buckets(1):
        experts = {e["name"].split(".")[5] for e in bucket.entries if ".experts." in e["name"]}
        assert len(experts) <= 1
    layers = [int(name.split(".")[2]) for name, _ in export if ".layers." in name]
    assert [layer for layer, _ in itertools.groupby(layers)] == list(range(12))


def test_two_passes_at_once_do_not_share_memory():
    export = qexport.export_for_rollout(quantized("fp8"))
    expected = [bucket.data.clone() for bucket in export.buckets(200_000)]
    behind, ahead = export.buckets(200_000), export.buckets(200_000)
    next(ahead)
    for want, bucket, _ in zip(expected, behind, ahead, strict=False):
        assert torch.equal(bucket.data, want)


@pytest.mark.parametrize("size", [0, -1, 1.5, "1MB", None, True])
def test_a_bad_bucket_size_is_refused_at_once(size):
    with pytest.raises(qexport.InputError, match="bucket_size must be a positive number"):
        qexport.export_for_rollout(tiny()).buckets(size)


def test_one_process_fills_buckets_to_the_size_asked_for():
    """Several ranks send buckets of half that size, since they need room for their exchange."""
    export, sizes = qexport.export_for_rollout(tiny()), []
    export.send(Recorder(lambda bucket: sizes.append(len(bucket.data))), bucket_size=300_000)
    assert sizes == [len(bucket.data) for bucket in export.buckets(300_000)]
    assert 150_000 < max(sizes) <= 300_000


def test_one_process_encodes_each_iterated_tensor_into_memory_of_its_own(monkeypatch):
    export = qexport.export_for_rollout(quantized("int4_w4a16"), layout="compressed-tensors")
    expected = received(export, 100_000)
    monkeypatch.setattr(torch.Tensor, "clone", lambda *_: pytest.fail("a needless copy"))
    tensors = dict(export)
    monkeypatch.undo()
    assert all(same_bits(tensors[name], it) for name, it in expected.items())
    assert all(it.untyped_storage().nbytes() == it.nbytes for it in tensors.values())


def test_one_process_is_refused_before_it_iterates():
    model = quantized("fp8")
    export = qexport.export_for_rollout(model, layout="modelopt")
    model.model.layers[0].self_attn.q_proj.weight_quantizer.amax *= 2
    for call in (iter, qexport.Export.buckets):
        with pytest.raises(qexport.UnsupportedError, match="under one scale"):
            call(export)


def test_one_process_is_rank_0_and_reports_its_progress():
    export, seen = qexport.export_for_rollout(tiny()), []
    with progress.watching(lambda done, total: seen.append(done / total)):
        count = len(list(export.buckets(100_000, ranks={0})))
    assert (len(seen), seen[-1], sorted(seen)) == (count, 1, seen)
    with pytest.raises(qexport.InputError, match="ranks"):
        export.buckets(ranks=[1])
