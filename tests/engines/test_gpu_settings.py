"""What trainer and server must agree on for NCCL and CUDA IPC. Only the last test uses a GPU."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import qexport
from qexport import TransferError, UnsupportedError
from qexport.engines import plain
from qexport.engines.base import Settings
from qexport.engines.outgoing import Transports
from qexport.engines.sglang import processes
from qexport.engines.sglang.routes import SGLang
from qexport.transport import cuda_ipc, ipc_memory
from qexport.transport.deadline import Deadline
from tests.support.models import tiny

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("trainer", "launcher", "flags", "advice"),
    [
        (None, {}, {}, "0"),
        ("1", {}, {}, "0"),
        ("0", {}, {}, None),
        (None, {"NCCL_CUMEM_ENABLE": "1"}, {}, None),
        ("0", {"NCCL_CUMEM_ENABLE": "1"}, {}, "1"),
        ("0", {}, {"enable_symm_mem": True}, "1"),
        (None, None, {}, "0"),
        ("1", None, {}, None),
    ],
)
def test_sglangs_cumem_setting_is_checked_first(trainer, launcher, flags, advice, monkeypatch):
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    if trainer:
        monkeypatch.setenv("NCCL_CUMEM_ENABLE", trainer)
    monkeypatch.setattr(processes, "find", lambda: ["scheduler"])
    settings = None if launcher is None else {"PATH": "", **launcher}
    monkeypatch.setattr(processes, "environment", lambda scheduler: settings)
    options, joined = Settings(transport="broadcast"), []
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda it: SimpleNamespace(uuid="a"))
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    engine = SGLang("http://127.0.0.1:1", options, Transports(GPU, None), Deadline(1))
    answer = {"model_path": "", "model_type": "llama", "tp_size": 1, "device": "cuda", **flags}
    engine._server.get, engine._join = lambda route: answer, lambda: joined.append(True)
    engine._server.post = lambda route, body: {}  # the handshake, which no plugin answers
    engine.status()
    plan = qexport.export_for_rollout(tiny()).plan
    if advice is None:
        engine.prepare(plan)
    else:
        with pytest.raises(UnsupportedError, match=f"trainer with NCCL_CUMEM_ENABLE={advice}"):
            engine.prepare(plan)
    assert bool(joined) == (advice is None)


def test_a_first_nccl_failure_names_what_must_agree(monkeypatch):
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "1")
    advice = r"internal error\. Both sides need the same NCCL.*has 2\.28\.9 and 1"
    with pytest.raises(TransferError, match=advice), plain.nccl_advice(GPU):
        raise RuntimeError("NCCL internal error")
    for device, untried in ((GPU, False), (torch.device("cpu"), True)):
        with pytest.raises(RuntimeError, match=r"^lost$"), plain.nccl_advice(device, untried):
            raise RuntimeError("lost")


def test_only_a_plain_handle_gets_the_older_version_byte():
    body = bytes(range(64))
    others = (7, None, b"\3e" + body, b"\3c" + body[2:], b"\1c" + body, b"/torch_1_2_3")
    assert cuda_ipc.for_older_torch((b"\3c" + body, *others)) == (b"\2c" + body, *others)


@pytest.mark.skipif(
    not hasattr(torch._C, "_accelerator_getAllocatorSettings"),
    reason="this torch tells its allocator's settings only with a GPU",
)
def test_buffers_are_allocated_with_expandable_segments_off(monkeypatch):
    read, before = torch._C._accelerator_getAllocatorSettings, ipc_memory._allocator_settings()
    users, seen = "max_split_size_mb:64,expandable_segments:True", []
    for name in ("device", "MemPool", "use_mem_pool"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: contextlib.nullcontext())
    monkeypatch.setattr(torch, "empty", lambda *args, **options: seen.append(read()))
    torch._C._accelerator_setAllocatorSettings(users)
    try:
        ipc_memory.IpcMemory(64, GPU)
        assert (seen, read()) == (["max_split_size_mb:64,expandable_segments:False"], users)
    finally:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:False,{before}".strip(","))


@pytest.mark.gpu
def test_handles_are_plain_under_expandable_segments(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    code = """
import torch
from qexport.transport.ipc_memory import IpcMemory
own = torch.zeros(1 << 22, device="cuda")
ours = IpcMemory(1 << 22, own.device)
for each in (own, ours.tensor, torch.zeros(1 << 25, device="cuda")):
    print(chr(each.untyped_storage()._share_cuda_()[1][1]), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "ece"
