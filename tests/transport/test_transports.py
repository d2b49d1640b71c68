import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import qexport
from qexport import TransferError
from qexport.transport import shared_memory
from qexport.transport.base import WorkerInfo
from qexport.transport.cuda_ipc import CudaIpc, CudaIpcReader
from qexport.wire.bucket import Bucket, bucket_layouts
from qexport.wire.digest import _digest, check_digest, digest
from tests.support.cuda import simulator
from tests.support.engines.workers import PLAN, Workers, send
from tests.support.ranks import run_ranks

TRANSPORTS = ["direct", "shared-memory", "directory", "broadcast"]


def connect(engines, transport, folder=None):
    directory = folder if transport == "directory" else None
    return qexport.connect("vllm", engines, transport=transport, directory=directory, device="cpu")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_slow_reader_sees_its_bucket_and_not_the_next(transport, tmp_path):
    engines = [Workers(0, 0.03), Workers(0.05)]
    with connect(engines, transport, tmp_path) as sender:
        for first in (1, 4):
            send(sender, first)
            for model in (model for engine in engines for model in engine.models):
                assert model.values() == [[first], [first + 1], [first + 2]]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_buckets_from_the_callers_own_memory(transport, tmp_path):
    engine = Workers()
    with connect(engine, transport, tmp_path) as sender:
        sender.begin(PLAN, 1)
        for layout in bucket_layouts(PLAN.tensors, 4096):
            values = torch.full((1024,), 7.0, requires_grad=True)
            sender.send(Bucket(values.view(torch.uint8), layout.bucket(values).entries))
        sender.commit()
    assert engine.models[0].values() == [[7]] * 3
    assert not any(tensor.requires_grad for tensor in engine.models[0].weights.values())


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_200_updates_hold_no_more_than_one(transport, tmp_path):
    def held():
        maps = Path("/proc/self/maps").read_text().count("qexport-")
        return len(os.listdir("/proc/self/fd")), maps, len(list(tmp_path.rglob("*")))

    with connect(Workers(), transport, tmp_path) as sender:
        send(sender)
        before, threads = held(), threading.active_count()
        for _ in range(200):
            send(sender)
        assert all(now <= then for now, then in zip(held(), before, strict=True))
        assert threading.active_count() <= threads + 2  # the last calls' may still be ending


def test_the_first_transport_that_reaches_every_worker_is_chosen():
    def on_another_host(message):
        if message.get("transport") == "direct":
            message["shipment"]["ticket"]["key"] = "another process"
        if message.get("transport") == "shared-memory":
            message["address"]["folder"] = f"/dev/shm/qexport-{'0' * 8}-{'0' * 16}"

    near, far = Workers(), Workers(0, 0, tamper=on_another_host)
    with connect([far, near], "auto") as sender:
        send(sender)
        assert list(sender.transports.values()) == ["broadcast", "direct"]
    assert far.models[1].values() == near.models[0].values() == [[1], [2], [3]]
    with (
        connect(far, "shared-memory") as sender,
        pytest.raises(TransferError, match="shared-memory transport does not reach"),
    ):
        send(sender)


def test_a_broadcast_leaves_the_trainers_own_group_working():
    def work():
        values = None
        if dist.get_rank() == 0:
            engine = Workers(0, 0)
            with connect(engine, "broadcast") as sender:
                send(sender)
            values = engine.models[1].values()
        total = torch.ones(1)
        dist.all_reduce(total)
        return values, total.item()

    assert run_ranks(2, work) == [([[1], [2], [3]], 2), (None, 2)]


def test_full_shared_memory_is_an_error_with_a_remedy(monkeypatch):
    def no_room(*arguments):
        raise OSError(28, "No space left on device")

    transport = shared_memory.SharedMemory()
    monkeypatch.setattr(os, "posix_fallocate", no_room)
    with pytest.raises(TransferError, match=r"no room .* transport=\"broadcast\""):
        transport.allocate(4096)
    transport.close()


@pytest.mark.parametrize("method", ["xxh3", "sums", "mixed-sums"])
@pytest.mark.parametrize("size", [1, 16384, 50_001])
def test_a_hash_notices_flipped_bits_and_swapped_words(method, size):
    generator = torch.Generator().manual_seed(size)
    data = torch.randint(256, (size + 1,), dtype=torch.uint8, generator=generator)[1:]
    expected = _digest(method, data)
    check_digest(data.clone(), expected)
    damaged = [data.roll(8), data.roll(16384)] if size > 16384 else []
    for place in [0, size - 1, *torch.randint(size, (20,), generator=generator).tolist()]:
        damaged.append(data.clone())
        damaged[-1][place] ^= 1 << place % 8
    for other in damaged:
        with pytest.raises(TransferError, match="hash"):
            check_digest(other, expected)


def _read_on_gpu(handle, nbytes, expected):
    data = CudaIpcReader({}, WorkerInfo(0, torch.device("cuda", 0))).fetch(handle, nbytes, 60)
    check_digest(data, expected)
    assert data.cpu().tolist() == list(range(200))


@pytest.mark.gpu
def test_another_process_maps_a_gpu_bucket():
    transport = CudaIpc(torch.device("cuda", 0))
    data = transport.allocate(200).copy_(torch.arange(200))
    arguments = (transport.handle(transport.place(data), 1), 200, digest(data))
    reader = torch.multiprocessing.get_context("spawn").Process(target=_read_on_gpu, args=arguments)
    reader.start()
    reader.join(120)
    transport.close()
    assert reader.exitcode == 0


@pytest.mark.gpu
@pytest.mark.simulated
def test_an_ipc_buffer_gets_the_memory_that_torch_has_cached():
    transport, size = CudaIpc(torch.device("cuda", 0)), 1 << 20
    torch.cuda.empty_cache()
    with simulator.hardware(total_memory=torch.cuda.memory_reserved() + size):
        torch.empty(size, dtype=torch.uint8, device="cuda")  # freed at once, into the cache
        assert len(transport.allocate(size)) == size
        with pytest.raises(TransferError, match="no room for a bucket of 1,048,576 bytes"):
            transport.allocate(size)
    transport.close()
