import pytest
import torch

from qexport import kernels


def test_a_gpu_without_triton_gets_plain_torch_and_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(kernels, "_HAS_TRITON", False)
    monkeypatch.setattr(kernels, "Batch", lambda device, slots: ("plain", device.type))
    with pytest.warns(UserWarning, match=r"pip install 'qexport\[triton\]'"):
        assert kernels.new_batch(torch.device("cuda"), 1) == ("plain", "cuda")
