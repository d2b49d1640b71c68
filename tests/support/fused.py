"""Stand-ins for fused kernels, which read a layer's weights as they are stored."""

import contextlib
import re
import types

import modelopt.torch.quantization as mtq
import pytest
import torch
import torch.nn.functional as F

import qexport


def experts(self, hidden, index, weights):
    gate, up = torch.einsum("th,tkoh->tko", hidden, self.gate_up_proj[index]).chunk(2, -1)
    down = torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, self.down_proj[index])
    return (down * weights[..., None].to(down.dtype)).sum(1)


def mlp(self, hidden):
    """Only the last projection is fused."""
    return F.linear(F.silu(self.gate_proj(hidden)) * self.up_proj(hidden), self.down_proj.weight)


@contextlib.contextmanager
def patched(module, forward):
    vars(module)["forward"] = types.MethodType(forward, module)
    try:
        yield module
    finally:
        del vars(module)["forward"]


def refusal(call, name):
    """The message with which `call` is refused for the weight `name`."""
    with pytest.raises(qexport.UnsupportedError, match=f"{name} .* without its quantizer") as error:
        call()
    return str(error.value)


def disable_as_told(model, message):
    for pattern in re.findall(r'mtq\.disable_quantizer\(model, "(.+?)"\)', message):
        mtq.disable_quantizer(model, pattern)
