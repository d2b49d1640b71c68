"""Planted faults: the simulator must catch each, and pass its repaired twin."""

import copy
import gc
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

from tests.support.cuda import simulator

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def gpu(size=8, device="cuda"):
    return torch.arange(size, dtype=torch.float32, device=device)


def counted(call):
    simulator.counts.clear()
    call()
    return simulator.totals()


@triton.jit
def fill(out, count, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, 1.0, mask=index < count)


def test_the_mark_follows_values_views_copies_and_gradients():
    layer = torch.nn.Linear(8, 2).cuda(1)
    layer(gpu(device="cuda:1")).sum().backward()
    found = [layer.weight[0], layer.weight.grad, copy.deepcopy(layer).bias, layer.bias.new_ones(1)]
    assert {each.device for each in found} == {torch.device("cuda", 1)}
    assert type(layer.weight) is torch.nn.Parameter
    assert layer.weight.grad.cpu().numpy().tolist() == [list(range(8))] * 2
    assert torch.empty_like(layer.bias, device="cpu").is_cpu


@pytest.mark.parametrize(
    "fault",
    [
        lambda: gpu() + torch.ones(8),
        lambda: gpu() + gpu(device="cuda:1"),
        lambda: torch.ones(()).add_(gpu().sum()),
        lambda: torch.stack([gpu().sum(), torch.tensor(1.0)]),
        lambda: torch.nn.Embedding(4, 2).cuda()(torch.tensor([1])),
        lambda: torch.ones(8)[gpu().long()],
    ],
)
def test_mixed_devices_raise(fault):
    with pytest.raises(RuntimeError, match="same device"):
        fault()


def test_host_scalars_and_indices_are_allowed():
    assert (gpu() * torch.tensor(2.0))[torch.tensor([3])].item() == 6


def test_the_host_cannot_read_device_memory():
    with pytest.raises(TypeError, match="numpy"):
        gpu().numpy()
    if not (child := os.fork()):
        __import__("faulthandler").disable()
        __import__("ctypes").string_at(gpu().data_ptr(), 4)
        os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGSEGV


def test_counts():
    x, pinned = gpu(), torch.empty(8, pin_memory=True)
    assert counted(lambda: x.view(2, 4)[0].to("cuda")) == {}
    assert counted(lambda: [bool(each > 0) for each in x]) == {"launch": 8, "sync": 8}
    assert counted(x.cpu) == {"d2h": 32, "pageable": 32, "sync": 1}
    assert counted(lambda: pinned.copy_(x, non_blocking=True)) == {"d2h": 32}
    assert counted(lambda: torch.tensor([1], device="cuda")) == {"h2d": 8, "pageable": 8, "sync": 1}
    assert counted(lambda: fill[(1,)](x, 8, SIZE=8)) == {"launch": 1}


@pytest.mark.parametrize("use", [torch.sum, torch.Tensor.zero_, lambda x: fill[(1,)](x, 8, SIZE=8)])
def test_another_stream_must_wait(use):
    x, side = gpu(), torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(simulator.RaceError):
        use(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        use(x)


def test_the_host_must_wait_for_its_pinned_memory():
    host = gpu().to("cpu", non_blocking=True)
    with pytest.raises(simulator.RaceError):
        host.numpy()
    torch.cuda.synchronize()
    host.cuda(non_blocking=True)
    with pytest.raises(simulator.RaceError):
        host.zero_()


def test_a_new_thread_starts_on_device_0_and_the_default_stream():
    seen = []
    with torch.cuda.stream(torch.cuda.Stream("cuda:1")):
        thread = threading.Thread(target=lambda: seen.append(gpu().device))
        thread.start()
        thread.join()
        assert (seen[0].index, gpu().device.index) == (0, 1)


def test_bad_launches_raise():
    with pytest.raises(ValueError, match="pointer to cpu"):
        fill[(1,)](torch.ones(8), 8, SIZE=8)
    with pytest.raises(ValueError, match="pointer to cuda:1"):
        fill[(1,)](gpu(device="cuda:1"), 8, SIZE=8)
    with pytest.raises(Exception, match="illegal memory access"):
        fill[(1,)](gpu()[:4], 5, SIZE=8)


def test_nccl_refuses_host_tensors():
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(gpu())
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


def test_freed_memory_stays_reserved_until_the_cache_is_emptied():
    gc.collect()
    torch.cuda.empty_cache()
    before, (free, _) = torch.cuda.memory_allocated(1), torch.cuda.mem_get_info(1)
    x = gpu(1024, "cuda:1")
    assert torch.cuda.memory_allocated(1) == before + 4096
    del x
    assert torch.cuda.memory_allocated(1) == before
    assert torch.cuda.mem_get_info(1)[0] == free - 4096
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info(1)[0] == free


@pytest.mark.parametrize("repair", [None, "record_stream", "wait_stream", "synchronize"])
def test_memory_that_another_stream_uses_is_not_freed_unannounced(repair):
    x, side = gpu(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if repair == "record_stream":
        x.record_stream(side)
    del x
    if repair == "wait_stream":
        torch.cuda.current_stream().wait_stream(side)
    elif repair == "synchronize":
        side.synchronize()
    if repair is None:
        with pytest.raises(simulator.RaceError, match="record_stream"):
            gpu()
    assert gpu().sum() == 28


def test_an_event_must_be_polled_until_it_is_done():
    host = gpu().to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    assert not copied.query()
    with pytest.raises(simulator.RaceError):
        host.numpy()
    assert counted(copied.query) == {}
    assert host.tolist() == list(range(8))


def test_a_kernel_that_stores_to_pinned_memory_crosses_pcie():
    host = torch.zeros(8, pin_memory=True)
    assert counted(lambda: fill[(1,)](host, 3, SIZE=8)) == {"launch": 1, "d2h": 12}
    with pytest.raises(simulator.RaceError):
        host.tolist()
    torch.cuda.synchronize()
    assert host.sum() == 3


def test_another_gpu_can_be_asked_for():
    gc.collect()
    with simulator.hardware(capability=(8, 0), total_memory=torch.cuda.memory_allocated() + 4096):
        assert torch.cuda.get_device_capability() == (8, 0)
        gpu(1024)
        with pytest.raises(torch.OutOfMemoryError):
            gpu(1025)
    assert torch.cuda.get_device_capability() == (9, 0)


def test_a_new_process_has_the_simulator():
    program = "import torch; print(torch.ones(1, device='cuda:1').device)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cuda:1\n"
