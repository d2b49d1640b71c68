"""Trainer ranks over NCCL: side streams, the cost of a send, and a rank that is lost."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import qexport
from qexport import TransferError
from qexport.transport.group_ranks import ranks_of
from qexport.transport.process_group import PeerBytes, ProcessGroup
from tests.support.cuda import simulator
from tests.support.engines.gpu_workers import GpuWorker, fingerprint, side_stream
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import Recorder, assert_same_tensors, weight_only, with_recipe

pytestmark = pytest.mark.gpu

BUCKET = 1 << 17
# Only ModelOpt can compute a chain, and only from the whole weight, so the ranks gather it.
CHAIN = weight_only(stages=[{"num_bits": 8, "axis": 0}, {"num_bits": (4, 3)}])


def sharded(recipe):
    """The export of an FSDP2 model, and the tensors that one GPU gave before it was sharded."""
    model = with_recipe(tiny(num_hidden_layers=1).cuda(), recipe)
    expected = {name: tensor.clone() for name, tensor in qexport.export_for_rollout(model)}
    fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
    return qexport.export_for_rollout(model), expected


def send_from_a_side_stream(recipe):
    (export, expected), sender = sharded(recipe), Recorder()
    with side_stream():
        export.send(sender, bucket_size=BUCKET)
        assert_same_tensors(sender.tensors, expected)


@pytest.mark.parametrize("recipe", ["fp8_channel", CHAIN], ids=["exchange", "gather"])
def test_ranks_send_from_a_side_stream(recipe):
    run_ranks(2, partial(send_from_a_side_stream, recipe), backend="nccl")


def count_a_steady_send():
    (export, expected), ops = sharded("fp8_channel"), []
    with (
        GpuWorker(dist.get_rank(), lambda message: ops.append(message["op"])) as worker,
        qexport.connect("vllm", worker) as sender,
        side_stream(),
    ):
        for _ in range(2):
            ops.clear()
            simulator.counts.clear()
            export.send(sender, bucket_size=BUCKET)
        totals, lines = simulator.totals(), str(simulator.counts)
        assert worker.state()["weights"] == {k: fingerprint(v) for k, v in expected.items()}
    buckets = ops.count("load")
    assert buckets >= 4
    assert totals["sync"] <= 2 * buckets, lines
    assert totals["d2h"] + totals["h2d"] <= 512 * buckets, lines


@pytest.mark.simulated
def test_each_rank_waits_twice_a_bucket_on_the_way_to_its_engine():
    run_ranks(2, count_a_steady_send, backend="nccl")


def lose_a_rank(when):
    ranks, data = ranks_of(None), torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
    settings = dict(os.environ)
    if when == "later":
        with ranks.collective("a first call", 60) as call:
            call.all_reduce("a sum", data)
    if dist.get_rank() == 0 and when == "stall":
        ProcessGroup.connect = lambda *arguments: None  # so it never writes NCCL's id
        ProcessGroup.exchange = lambda *arguments: None
    elif dist.get_rank() == 1 and when != "stall":  # past the barrier, which would have told
        setattr(ProcessGroup, "connect" if when == "first" else "exchange", _die)

    def receive():
        with ranks.collective("send", 3) as call:
            call.exchange("a bucket", [], [PeerBytes(1 - dist.get_rank(), data)])
            call.barrier("the end")

    with pytest.raises(TransferError, match="lost another rank during a bucket"):
        receive()
    assert dict(os.environ) == settings
    assert torch.ones(2, device="cuda").sum().item() == 2


def _die(*arguments):
    os._exit(0)


@pytest.mark.parametrize("when", ["first", "later", "stall"])
def test_a_lost_rank_raises_on_the_other(when):
    may_die = () if when == "stall" else (1,)
    run_ranks(2, partial(lose_a_rank, when), backend="nccl", may_die=may_die, timeout=120)
