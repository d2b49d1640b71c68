"""The checks of this machine, each with a planted fault."""

import importlib.metadata
import importlib.util
import os
import shutil
from unittest import mock

import pytest
import torch
from modelopt.torch.quantization import extensions, tensor_quant

from qexport import LocalEngine, export_for_rollout
from qexport.doctor import transports
from qexport.doctor.checks import RECIPES
from qexport.formats import FORMATS
from qexport.kernels import selfcheck
from qexport.transport import shared_memory
from qexport.transport.process_group import ProcessGroup
from tests.support.doctor import finding
from tests.support.exports import quantized


def without(monkeypatch, module):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == module else find(name)
    )


@pytest.mark.parametrize(
    ("name", "release", "status", "remedy"),
    [
        ("torch", "2.8.0", "failed", "'torch>=2.11'"),
        ("nvidia-modelopt", "0.37.0", "failed", "'nvidia-modelopt>=0.44'"),
        ("peft", "0.10.0", "warning", "'peft>=0.20'"),
        ("transformers", "9.0.0", "warning", "'transformers==5."),
    ],
)
def test_an_untested_release(name, release, status, remedy, monkeypatch):
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda it: release if it == name else real(it)
    )
    found = finding("versions")
    assert (found.status, f"{name} {release}" in found.detail) == (status, True)
    assert remedy in found.remedy


def test_a_missing_library(monkeypatch):
    without(monkeypatch, "zstandard")
    assert finding("versions") == ("failed", "Not installed: zstandard.", "pip install zstandard")


def test_without_modelopt_only_a_trainer_fails(monkeypatch):
    without(monkeypatch, "modelopt")
    assert finding("versions").status == "warning"
    assert finding("versions", recipe="fp8").status == "failed"
    for name in ("nvcc", "kernels for fp8", "update"):
        assert finding(name)[:2] == ("not run", "It needs nvidia-modelopt.")


@pytest.mark.parametrize(("cuda", "status"), [(None, "warning"), ("13.0", "failed")])
def test_a_gpu_that_torch_does_not_find(cuda, status, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    assert finding("device").status == status
    assert finding("device", device="cpu").status == "passed"


def test_a_wrong_device_or_recipe():
    assert finding("device", device="cuda:99").status == "failed"
    found = finding("recipe", recipe="nvfp5")
    assert (found.status, "nvfp4" in found.detail) == ("failed", True)


def test_the_default_recipes_have_every_format():
    plans = (export_for_rollout(quantized(recipe)).plan for recipe in RECIPES)
    assert {it.format for plan in plans for it in plan.schemes.values()} == set(FORMATS)


@pytest.fixture
def other_modelopt(monkeypatch):
    """One that rounds FP8 under another amax than qexport's kernels do."""
    real = tensor_quant.scaled_e4m3_impl

    def rounded(inputs, amax=None):
        return real(inputs, amax if amax is None else amax * 1.1)

    monkeypatch.setattr(tensor_quant, "scaled_e4m3_impl", rounded)
    with mock.patch.dict(selfcheck._verdicts, clear=True):
        yield


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_that_differ_from_modelopts(device, other_modelopt):
    found = finding("kernels for fp8", device=device)
    assert found.status == "failed"
    assert "kernel" in found.detail or "differ" in found.detail


def test_a_comparison_without_modelopts_kernel_does_not_pass():
    found = finding("kernels for mxfp4", device="cpu")
    assert (found.status, "ModelOpt's cannot run" in found.detail) == ("not run", True)


def test_an_engine_that_drops_the_update(monkeypatch):
    load = LocalEngine._load
    monkeypatch.setattr(
        LocalEngine, "_load", lambda self, it: None if hasattr(self, "model") else load(self, it)
    )
    found = finding("update", device="cpu")
    assert (found.status, "differs from the trainer's" in found.detail) == ("failed", True)


def test_little_shared_memory(monkeypatch):
    monkeypatch.setattr(transports, "shared_memory_free", lambda: 64 << 20)
    found = finding("shared memory")
    assert (found.status, "64 MiB free" in found.detail) == ("warning", True)


def test_full_shared_memory(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", mock.Mock(side_effect=OSError(28, "No space")))
    found = finding("shared memory")
    assert (found.status, "no room" in found.detail) == ("failed", True)
    assert "--shm-size" in found.remedy


def test_shared_memory_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(shared_memory, "SHARED_MEMORY", tmp_path / "file")
    assert finding("shared memory").status == "failed"


def damage_broadcasts(monkeypatch):
    real = ProcessGroup.broadcast
    monkeypatch.setattr(ProcessGroup, "broadcast", lambda self, it, *more: real(self, ~it, *more))


def test_a_broadcast_that_damages(monkeypatch):
    damage_broadcasts(monkeypatch)
    found = finding("gloo")
    assert (found.status, "damaged" in found.detail) == ("failed", True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["device", "nvcc", "kernels for nvfp4", "update", "CUDA IPC"])
def test_a_sound_gpu(name):
    found = finding(name)
    unfused = "nvfp4" in name and torch.cuda.get_device_capability() < (8, 9)
    assert found.status == ("warning" if unfused else "passed"), found


@pytest.mark.gpu
def test_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    with mock.patch.object(torch.cuda, "device_count", return_value=1):
        alone = finding("NCCL")
    assert (alone.status, "NCCL_DEBUG=WARN" in alone.detail) == ("not run", True)
    if torch.cuda.device_count() > 1:
        assert finding("NCCL").status == "passed"
        damage_broadcasts(monkeypatch)
        assert "damaged" in finding("NCCL").detail


@pytest.mark.gpu
def test_cuda_ipc_that_is_denied(monkeypatch):
    denied = mock.Mock(side_effect=RuntimeError("CUDA error: operation not supported"))
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", denied)
    found = finding("CUDA IPC")
    assert (found.status, "not supported" in found.detail) == ("failed", True)


@pytest.mark.gpu
def test_missing_nvcc_fails_only_the_recipes_that_need_it(monkeypatch):
    broken = mock.Mock(side_effect=RuntimeError("CUDA_HOME is not set"), extension=None)
    monkeypatch.setattr(extensions, "get_cuda_ext_mx", broken)
    found = finding("nvcc", recipe="mxfp4")
    assert (found.status, "nvcc" in found.remedy) == ("failed", True)
    assert finding("nvcc", recipe="fp8").status == "passed"
    assert finding("nvcc").status == "warning"
    assert finding("kernels for mxfp4").status == "not run"


@pytest.mark.gpu
@pytest.mark.simulated
def test_nvfp4_without_its_fused_kernel_is_only_a_warning(monkeypatch):
    from modelopt.torch.quantization import tensor_quant

    from tests.support.cuda import simulator

    monkeypatch.setattr(tensor_quant, "DISABLE_TRITON_KERNEL", True)
    with simulator.hardware(capability=(8, 0)):
        found = finding("kernels for nvfp4")
    assert (found.status, "8.9" in found.remedy) == ("warning", True)
