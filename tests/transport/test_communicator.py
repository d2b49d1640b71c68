"""The bare NCCL communicator. A stand-in for the library reads memory as its kernels would."""

import threading
from types import SimpleNamespace

import pytest
import torch

from qexport import TransferError
from qexport.transport import nccl
from qexport.transport.deadline import in_background
from tests.support.cuda.memory import storage_at
from tests.support.engines.gpu_workers import side_stream

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

REMOTE_ERROR = 6


@pytest.fixture
def peer(monkeypatch):
    communicator = nccl.Communicator(torch.device("cuda", 0))
    seen = SimpleNamespace(communicator=communicator, error=0, aborted=threading.Event())
    seen.handshake = lambda: None

    def init(handle, *arguments):
        seen.handshake()
        handle._obj.value = 1

    def collective(address, *arguments):
        communicator._stream.touch([(storage_at(address).mark, False)])

    library = SimpleNamespace(
        ncclCommInitRank=init,
        ncclAllReduce=collective,
        ncclBroadcast=collective,
        ncclCommGetAsyncError=lambda handle, code: setattr(code._obj, "value", seen.error),
        ncclCommAbort=lambda handle: seen.aborted.set(),
        ncclGetErrorString=lambda code: {REMOTE_ERROR: b"remote process exited"}[code],
    )
    monkeypatch.setattr(nccl, "_library", lambda: library)
    seen.join = lambda: communicator.join(bytes(nccl.UNIQUE_ID_BYTES), 0, 2, 60)
    return seen


def test_a_broadcast_is_in_order_with_the_callers_stream(peer):
    peer.join()
    with side_stream():
        data = torch.empty(64, dtype=torch.uint8, device="cuda")
        for value in range(2):  # the simulator raises on a race
            in_background(peer.communicator.broadcast, [data.fill_(value)], 60).result(60)
        assert data.tolist() == [1] * 64


@pytest.mark.parametrize(
    ("fault", "message"),
    [("error", "remote process exited"), ("silence", "No answer"), ("abort", "was closed")],
)
def test_a_broadcast_that_does_not_arrive_raises(peer, fault, message):
    def query():
        peer.error = REMOTE_ERROR if fault == "error" else 0
        if fault == "abort":
            peer.communicator.close()
        return fault == "abort"

    peer.join()
    peer.communicator._stream.query = query
    data = torch.zeros(64, dtype=torch.uint8, device="cuda")
    stream = peer.communicator._stream
    with pytest.raises(TransferError, match=message):
        peer.communicator.broadcast([data], 0.2 if fault == "silence" else 60)
    assert stream in data.untyped_storage().mark.recorded


def test_a_handshake_that_ends_too_late_leaves_no_communicator(peer):
    peer.handshake = peer.communicator.close
    with pytest.raises(TransferError, match="was closed"):
        peer.join()
    assert peer.aborted.wait(20)
