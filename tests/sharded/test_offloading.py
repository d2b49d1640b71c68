"""Shards that are offloaded from their GPUs are encoded there. Forked ranks need the simulator."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import qexport
from qexport.export import verify
from tests.support.cuda import simulator
from tests.support.device_arithmetic import SMALL, hard_model, trained, wrong_values
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import weight_only
from tests.support.sweeps import slow_but

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

CT = "compressed-tensors"
FP8 = weight_only(num_bits=(4, 3), axis=None)


def on_own_gpu(backend):
    torch.cuda.set_device(dist.get_rank())
    return dist.new_group(backend=backend)


def assert_exact(export, expected):
    assert wrong_values(export.plan, dict(export), expected) == {}
    report = export.verify()
    assert report.ok, report


CASES = [(how, backend) for how in ("policy", "cpu()", "not") for backend in ("gloo", "nccl")]


@pytest.mark.parametrize(("how", "backend"), slow_but(CASES, CASES[0], CASES[3]))
def test_fsdp2(how, backend):
    expected = trained(hard_model(FP8))

    def work():
        group, model = on_own_gpu(backend), hard_model(FP8, device="cpu")
        options = {"offload_policy": CPUOffloadPolicy()} if how == "policy" else {}
        fully_shard(model, mesh=init_device_mesh("cuda", (2,)), **options)
        if how == "cpu()":
            model.cpu()
        assert next(model.parameters()).to_local().is_cpu == (how != "not")
        assert_exact(qexport.export_for_rollout(model, layout=CT, group=group), expected)

    run_ranks(2, work)


def test_a_shard_with_one_row_of_its_layers_blocks():
    """ModelOpt would give the shard alone to its extension, and rounds the layer in Python."""
    recipe = weight_only(num_bits=(4, 3), block_sizes={-1: 32, -2: 32})
    expected = trained(hard_model(recipe, hidden_size=64))

    def work():
        on_own_gpu("gloo")
        model = hard_model(recipe, hidden_size=64)
        fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
        assert_exact(qexport.export_for_rollout(model), expected)

    run_ranks(2, work)


def test_megatron_offloaded_as_verl_does():
    expected, plain = trained(hard_model("fp8_channel")), tiny(**SMALL)
    hard = hard_model("fp8_channel", device="cpu").state_dict()
    plain.load_state_dict(hard, strict=False)

    def work():
        on_own_gpu("gloo")
        chunks = [chunk.cuda() for chunk in to_megatron(plain, use_cpu_initialization=True)]
        qexport.quantize(chunks, "fp8_channel")
        for parameter in chunks[0].parameters():
            parameter.data = parameter.data.cpu()
        export = qexport.export_for_rollout(chunks, layout=CT, hf_config=plain.config)
        assert_exact(export, expected)

    run_ranks(2, work)


def test_verify_compares_the_ranks_bytes_on_their_gpus():
    def work():
        group, model = on_own_gpu("nccl"), hard_model(FP8, vocab_size=4096)
        export = qexport.export_for_rollout(model, layout=CT, group=group)
        assert export.verify().ok
        simulator.counts.clear()
        assert export.verify().ok
        assert simulator.totals()["d2h"] < export.plan.total_bytes / 50

        # Each rank still finds its own weight in its own copy, so only the hashes can tell.
        norm = model.model.norm.weight.data
        norm[:2] = torch.tensor([1.0, 2.0]).roll(dist.get_rank())
        assert export.verify().first_difference == "model.norm.weight"

    run_ranks(2, work)


def test_the_hash_on_a_gpu_sees_every_bit_and_any_order(monkeypatch):
    monkeypatch.setattr(verify, "_WORDS_AT_ONCE", 2)
    raw = torch.arange(15, dtype=torch.uint8).cuda()
    variants = [[raw[:12], raw[12:]], [raw[12:], raw[:12]], [raw[:12].roll(8), raw[12:]]]
    for index in range(15):
        other = raw.clone()
        other[index] ^= 1 << (7 - index % 8)
        variants.append([other[:12], other[12:]])
    assert len({int(verify._hash(each)) for each in variants}) == len(variants)
