"""NCCL cannot run without a GPU, so a stand-in shows the order of its calls."""

import gc
import os
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from qexport.transport import process_group
from qexport.transport.deadline import in_background
from qexport.transport.process_group import PeerBytes, PeerError, ProcessGroup

CPU = torch.device("cpu")


def test_closing_does_not_wait_for_a_broadcast_that_nobody_receives():
    store = dist.HashStore()
    root, other = (ProcessGroup(store, rank, 2, CPU) for rank in range(2))
    for connected in [in_background(it.connect, 60, "127.0.0.1") for it in (root, other)]:
        connected.result(60)
    sending = in_background(root.broadcast, torch.zeros(1 << 20), 600)
    with pytest.raises(TimeoutError):
        sending.result(0.3)
    try:
        in_background(lambda: root.close(wait=False)).result(20)
    finally:
        other.close(wait=False)
    assert isinstance(sending.exception(60), PeerError)


@pytest.fixture
def nccl(monkeypatch):
    seen = SimpleNamespace(calls=[], aborted=threading.Event(), handshake=lambda: None)
    seen.aborting = seen.making = lambda: None

    class Backend:
        Options = SimpleNamespace

        def __init__(self, *arguments):
            seen.making()
            seen.blocking_wait = os.environ.get("TORCH_NCCL_BLOCKING_WAIT")

        def eager_connect_single_device(self, device):
            seen.handshake()
            seen.calls.append("connected")

        def abort(self):
            seen.calls.append("abort")
            seen.aborted.set()
            seen.aborting()

        def allreduce(self, *arguments):
            return seen.post()

        send = recv = _start_coalescing = lambda *arguments: None
        _end_coalescing = allreduce

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Backend, raising=False)
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    seen.group = ProcessGroup(dist.HashStore(), 0, 2, torch.device("cuda", 0))
    return seen


def test_an_exchange_of_nothing_still_ends_the_handshake(nccl):
    nccl.handshake = lambda: threading.Event().wait(0.2)
    nccl.group.connect(5)
    nccl.group.exchange([], [], 20)
    nccl.group.close(wait=True)
    assert nccl.calls == ["connected", "abort"]
    assert nccl.blocking_wait == "1"  # so there is no watchdog to end the process
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def test_a_handshake_that_stalls_is_an_error(nccl):
    release = threading.Event()
    nccl.handshake = lambda: release.wait(60)
    nccl.group.connect(5)
    with pytest.raises(PeerError, match="NCCL handshake"):
        nccl.group.exchange([], [], 0.1)
    nccl.group.close(wait=True)
    assert not nccl.calls
    release.set()  # it ends after all, and must not leave a communicator behind
    assert nccl.aborted.wait(20)
    assert nccl.calls == ["connected", "abort"]


def test_a_group_that_is_closed_while_it_is_made_is_aborted(nccl):
    nccl.making = lambda: nccl.group.close(wait=False)
    nccl.group.connect(5)
    assert nccl.aborted.wait(20)
    for call in (lambda: nccl.group.exchange([], [], 5), lambda: nccl.group.connect(5)):
        with pytest.raises(PeerError, match="closed"):
            call()


def _fail():
    raise dist.DistBackendError("remote process exited")


@pytest.mark.parametrize("call", ["all_reduce", "exchange"])
@pytest.mark.parametrize("fault", ["first connection", "kernel", "error"])
def test_a_lost_peer_raises_and_its_memory_outlasts_the_kernel(nccl, call, fault):
    def post():
        if fault == "first connection":
            nccl.aborted.wait(60)
        return SimpleNamespace(is_completed=lambda: fault == "error", wait=_fail)

    data = torch.zeros(1)
    alive, seen = weakref.ref(data), []
    nccl.post, nccl.aborting = post, lambda: seen.append(alive() is not None)
    nccl.group.connect(5)
    arguments = (data, dist.ReduceOp.SUM) if call == "all_reduce" else ([], [PeerBytes(1, data)])
    with pytest.raises(PeerError, match="exited" if fault == "error" else r"no answer within 0\.3"):
        getattr(nccl.group, call)(*arguments, 0.3)
    del data, arguments
    gc.collect()
    nccl.group.close(wait=True)
    assert seen == [True]


def test_an_abort_that_hangs_does_not_hold_the_error_back(nccl, monkeypatch):
    monkeypatch.setattr(process_group, "_ABORT_SECONDS", 0.1)
    release = threading.Event()
    nccl.aborting = lambda: release.wait(60)
    nccl.group.connect(5)
    nccl.group.exchange([], [], 20)
    in_background(lambda: nccl.group.close(wait=True)).result(20)
    release.set()
