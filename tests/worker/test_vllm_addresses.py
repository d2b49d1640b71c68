"""Tensors that a CUDA graph would have captured. vLLM's CPU kernels make none, so these do."""

import torch
from torch import nn

from qexport.worker.vllm.addresses import CapturedAddresses


class Kernel:
    __module__ = "vllm.model_executor.kernels.linear"

    def __init__(self, scale):
        self.alphas = scale * 2
        self.by_expert = {"w13": scale.expand(3, -1)}
        self.pair = (scale + 1, scale + 2)


def process_weights_after_loading(layer, value):
    layer.workspace = torch.full((4,), value)
    layer.kernel = Kernel(torch.full((1, 2), value))


def plain_tensors(layer):
    kernel = layer.kernel
    return [layer.workspace, kernel.alphas, kernel.by_expert["w13"], *kernel.pair]


def loaded(value):
    model = nn.Sequential(nn.Linear(2, 2))
    process_weights_after_loading(model[0], value)
    return model


def assert_hold(tensors, value):
    for tensor, expected in zip(tensors, plain_tensors(loaded(value)[0]), strict=True):
        assert torch.equal(tensor, expected)


def test_captured_tensors_hold_each_reloads_values():
    model = loaded(1.0)
    captured, addresses = plain_tensors(model[0]), CapturedAddresses(model)
    for value in (5.0, 7.0):
        addresses.note()
        process_weights_after_loading(model[0], value)
        addresses.restore()
        assert_hold(captured, value)
        assert_hold(plain_tensors(model[0]), value)
        assert model[0].workspace.data_ptr() == captured[0].data_ptr()


def test_a_reload_that_failed_does_not_hide_the_captured_tensors():
    model = loaded(1.0)
    captured, addresses = plain_tensors(model[0]), CapturedAddresses(model)
    for value in (5.0, 7.0):
        addresses.note()
        process_weights_after_loading(model[0], value)
    addresses.restore()
    assert_hold(captured, 7.0)


def test_a_tensor_of_another_shape_is_left_to_its_kernel():
    model = loaded(1.0)
    addresses = CapturedAddresses(model)
    addresses.note()
    model[0].workspace = torch.zeros(9)
    addresses.restore()
    assert model[0].workspace.tolist() == [0] * 9
