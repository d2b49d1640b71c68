"""A timeout bounds each wait of a sharded send, and every rank learns which version is served."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import qexport
from qexport.transport import barrier, group_ranks
from qexport.transport.process_group import ProcessGroup
from qexport.wire.sender import Held
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.ranks_checks import Recorder
from tests.support.sweeps import slow

TIMEOUT = 2.0


@pytest.fixture(scope="module")
def model():
    model = tiny(num_hidden_layers=1)
    dict(qexport.export_for_rollout(model))  # so that no rank loads a kernel within a deadline
    return model


def sharded(model, **options):
    return qexport.export_for_rollout(fully_shard(model), **options)


def told(caught):
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def refuse():
    raise RuntimeError("the engine says no")


@pytest.mark.parametrize("bucket_size", [1, 300_000, 1 << 30])
def test_the_ranks_meet_between_any_two_waits_for_a_sender(model, bucket_size):
    """So the others never wait for more than one call. The slow test below uses the clock."""

    def work():
        from qexport.export.sender_thread import SenderThread

        export, events, sender = sharded(model), [], Recorder()
        meet, wait, begin = barrier.StoreBarrier.wait, SenderThread.wait, sender.begin
        sender.begin = lambda *arguments: begin(*arguments) or Held(41)
        barrier.StoreBarrier.wait = lambda *it: events.append("|") or meet(*it)
        SenderThread.wait = lambda it: (it._pending and events.append("w")) or wait(it)
        report = export.send(sender if dist.get_rank() else None, bucket_size=bucket_size)
        assert report.version == 42
        assert "ww" not in "".join(events)
        assert events.count("w") == len(sender.calls)

    run_ranks(2, work)


@pytest.mark.slow
def test_a_sender_that_takes_three_of_four_seconds_for_each_call(model):
    def work():
        export, sender = sharded(model), Recorder()
        sender._called = lambda name: sender.calls.append(name) or time.sleep(3)
        export.send(None if dist.get_rank() else sender, bucket_size=700_000, timeout=4)
        return sender.calls

    assert run_ranks(2, work)[0] == ["begin", "send1", "send2", "commit"]


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def stop_at(owner, name):
    method = getattr(owner, name)

    def stopping(*arguments):
        setattr(owner, name, method)
        stop()
        return method(*arguments)

    setattr(owner, name, stopping)


@pytest.mark.parametrize(
    "when",
    [
        "in a send",
        *slow("before the first call", "sharing the plan", "before the send"),
        *slow("making the group", "in an exchange", "in the abort"),
    ],
)
def test_a_frozen_rank_that_hosts_the_store(model, when):
    def work():
        rank, pids = dist.get_rank(), [None, None]
        dist.all_gather_object(pids, os.getpid())
        host, sender = psutil.Process(pids[0]), Recorder()
        fully_shard(model)
        plans = when in ("before the first call", "sharing the plan")
        export = None if plans else qexport.export_for_rollout(model)
        dist.barrier()

        def until_frozen():
            while host.status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)

        if rank == 0 and when.startswith("before"):
            stop()
        elif rank == 0 and when == "making the group":
            stop_at(ProcessGroup, "connect")
        elif rank == 0 and when == "in an exchange":
            stop_at(ProcessGroup, "exchange")
        elif rank == 0 and when == "sharing the plan":
            stop_at(group_ranks.zstandard, "compress")
        elif rank == 1 and when.startswith("before"):
            until_frozen()
        elif rank == 1 and when == "in a send":
            sender.hooks["begin"] = lambda: (host.suspend(), until_frozen())
        elif rank == 1 and when == "in the abort":
            sender.hooks["begin"] = lambda: (host.suspend(), until_frozen(), refuse())

        def call():
            if plans:
                qexport.export_for_rollout(model, timeout=TIMEOUT)
            export.send(sender if rank else None, timeout=TIMEOUT)

        try:
            with pytest.raises(qexport.TransferError) as caught:
                call()
            if rank:
                assert host.status() == psutil.STATUS_STOPPED
                assert any(it in told(caught) for it in ("frozen", "stalled", "says no"))
                assert sender.calls[-1:] in ([], ["abort"])
        finally:
            if rank:
                host.resume()
        dist.barrier()
        assert qexport.export_for_rollout(model).send(sender if rank else None).version == 1

    run_ranks(2, work, timeout=90)


def test_every_rank_learns_which_version_each_engine_serves(model):
    def work():
        export, rank = sharded(model), dist.get_rank()
        sender = [Recorder(), Recorder(), None][rank]
        export.send(sender, version=6)
        found = []
        for stage in ("send1", "commit"):
            if rank == 1:
                sender.hooks[stage] = refuse
            with pytest.raises(qexport.TransferError) as caught:
                export.send(sender)
            found.append(told(caught))
        if rank == 0:
            sender = Recorder()  # the one engine that committed version 7 has restarted
        return *found, export.send(sender).version

    for rank, (early, late, version) in enumerate(run_ranks(3, work)):
        assert "The Recorder serves version 6." in early
        assert f"{'On rank 0: ' * (rank != 0)}The Recorder serves version 7." in late
        assert f"{'On rank 1: ' * (rank != 1)}The Recorder serves version 6." in late
        assert version == 8


@pytest.mark.parametrize("stage", ["send1", "commit"])
def test_ctrl_c_reaches_a_rank_that_waits_for_the_others(model, stage):
    def work():
        export, rank, pids = sharded(model), dist.get_rank(), [None, None]
        dist.all_gather_object(pids, os.getpid())
        store, sender = dist.group.WORLD.get_group_store().clone(), Recorder()
        export.send(None if rank else sender, version=6)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fail = barrier.StoreBarrier.fail

        def reporting(*arguments):
            verdict = fail(*arguments)
            store.set("reported", "yes")
            return verdict

        def interrupt():
            threading.Event().wait(0.2)  # it is in the store's wait by then, as a rule
            os.kill(pids[1], signal.SIGINT)
            store.wait(["reported"])

        barrier.StoreBarrier.fail, sender.hooks[stage] = reporting, interrupt
        with pytest.raises(KeyboardInterrupt if rank else qexport.TransferError) as caught:
            export.send(None if rank else sender)
        assert f"The Recorder serves version {6 + (stage == 'commit')}." in told(caught)
        assert export.send(None if rank else sender).version == 7 + (stage == "commit")

    run_ranks(2, work, timeout=90)
