"""NCCL cannot run without a GPU, so a stand-in shows the order of its calls."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from qexport.transport.deadline import in_background
from qexport.transport.process_group import PeerError, ProcessGroup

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

    class Backend:
        Options = SimpleNamespace

        def __init__(self, *arguments):
            seen.error_handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")

        def eager_connect_single_device(self, device):
            seen.handshake()
            seen.calls.append("connected")

        def abort(self):
            seen.calls.append(("abort", threading.current_thread() is threading.main_thread()))
            seen.aborted.set()

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Backend, raising=False)
    monkeypatch.delenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", raising=False)
    seen.group = ProcessGroup(dist.HashStore(), 0, 2, torch.device("cuda", 0))
    return seen


def test_an_exchange_of_nothing_still_ends_the_handshake(nccl):
    nccl.handshake = lambda: threading.Event().wait(0.2)
    nccl.group.connect(5)
    nccl.group.exchange([], [], 20)
    nccl.group.close(wait=True)
    assert nccl.calls == ["connected", ("abort", True)]
    assert nccl.error_handling == "2"  # a lost peer does not end the process
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ


def test_a_handshake_that_stalls_is_an_error(nccl):
    release = threading.Event()
    nccl.handshake = lambda: release.wait(60)
    nccl.group.connect(5)
    with pytest.raises(PeerError, match="NCCL handshake"):
        nccl.group.exchange([], [], 0.1)
    nccl.group.close(wait=True)
    assert nccl.aborted.wait(20)
    assert nccl.calls == [("abort", False)]  # on another thread
    release.set()
