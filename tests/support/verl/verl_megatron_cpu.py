"""verl's Megatron engine on a CPU. Import it before anything imports verl or Megatron."""

import importlib
import queue
import sys
import typing
from unittest import mock

import torch
import torch.nn.functional as F
import typing_extensions

from tests.support import megatron_cpu, transformer_engine_cpu

_BRIDGES = ("megatron.bridge.training.utils.config_utils", "verl.models.mcore.mbridge")
_PACKAGES = ("megatron.core.", "megatron.bridge.", "mbridge.", "verl.utils.megatron")


class _HostTorch:
    """`torch`, with factories that put on the host what is meant for a GPU or for pinned memory."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        found = getattr(self._inner, name)
        if name not in ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros"):
            return found

        def make(*args, pin_memory=False, **kwargs):
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            return found(*args, **kwargs)

        return make


def _install_transformer_engine():
    """2.15 names attention kernels that later releases lack, and takes others by `import *`."""
    extension = transformer_engine_cpu._extension()
    extension.NVTE_Fused_Attn_Backend = mock.MagicMock()
    extension.get_cudnn_version = lambda: 92000
    extension.__all__ = [name for name in vars(extension) if not name.startswith("_")]
    with mock.patch.object(transformer_engine_cpu, "_extension", return_value=extension):
        transformer_engine_cpu.install()


def _patch_torch():
    torch.cuda.Stream.wait_event = lambda *_: None
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.manual_seed = torch.cuda.set_device = lambda *_: None
    for name, module in list(sys.modules.items()):
        is_file = name.startswith(_PACKAGES) and not hasattr(module, "__path__")
        if is_file and "torch" in vars(module):
            module.torch = _HostTorch(module.torch)


def _patch_megatron():
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.enums import ModelType

    ModelType.encoder_and_decoder = object()  # mbridge compares with it, and 0.18 has none
    filesystem_async.get_write_results_queue = queue.Queue  # its own starts another Python
    random._set_cuda_rng_state = lambda *_, **__: None


def _patch_optimizer():
    """Megatron cannot resume torch's AdamW, which it does not use where there is a GPU."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    read, load = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def state_dict(self):
        """It is read before the first step too, when AdamW has no state."""
        for each in self.get_parameters():
            if not self.optimizer.state[each]:
                moments = {name: torch.zeros_like(each) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[each].update(moments, step=torch.tensor(0.0))
        return read(self)

    def load_state_dict(self, state):
        """It leaves all parameters with one counter of steps, which is not the saved one."""
        load(self, state)
        step = float(state["optimizer"]["param_groups"][0]["step"])
        for each in self.optimizer.state.values():
            each["step"] = torch.tensor(step)

    DistributedOptimizer.state_dict = state_dict
    DistributedOptimizer.load_state_dict = load_state_dict


def _patch_attention():
    """FlashAttention's causal kernel, for which verl's masks and packed sequences are made."""
    from transformer_engine.pytorch import DotProductAttention

    def attend(*inputs):
        """inputs: [tokens, batch, heads, size]"""
        heads_first = (each.permute(1, 2, 0, 3) for each in inputs)
        found = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return found.permute(2, 0, 1, 3).flatten(2)

    def forward(self, query, key, value, mask, cu_seqlens_q_padded=None, **_):
        if cu_seqlens_q_padded is None:
            return attend(query, key, value)
        lengths = cu_seqlens_q_padded.diff().tolist()
        sequences = (each[:, None].split(lengths) for each in (query, key, value))
        return torch.cat(list(map(attend, *sequences)))[:, 0]

    DotProductAttention.forward = forward


def _patch_offloading():
    """verl loads if asked for its device, which here is "cpu" too. So it would never offload."""
    from verl.utils import megatron_utils
    from verl.utils.device import get_device_name
    from verl.workers.engine import MegatronEngine
    from verl.workers.engine.megatron import transformer_impl

    class Accelerator:
        __hash__ = None

        def __eq__(self, device):
            return device is get_device_name()

    move = MegatronEngine.to

    def to(self, *args, **kwargs):
        transformer_impl.get_device_name = Accelerator
        try:
            move(self, *args, **kwargs)
        finally:
            transformer_impl.get_device_name = get_device_name

    MegatronEngine.to = to
    # Outside DDP's buffers, a weight's copy on the host is the weight itself.
    megatron_utils._can_safely_resize_storage = lambda tensor: False


typing.override = typing_extensions.override  # all that Megatron needs of Python 3.12
_install_transformer_engine()
megatron_cpu.enable()
for each in _BRIDGES:
    importlib.import_module(each)
_patch_offloading()
_patch_megatron()
_patch_optimizer()
_patch_attention()
_patch_torch()
