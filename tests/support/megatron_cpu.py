"""Run the real Megatron-Core and ModelOpt on CPU with gloo.

`enable()` replaces device plumbing only: layers, sharding and quantizers remain the libraries' own.
It patches `torch.cuda` for the whole process, so call it in a rank, not in the test process.
"""

import contextlib
import copy
import importlib
import sys
import types
from typing import Any

import torch

TE_CLASSES = (
    "TEColumnParallelGroupedLinear",
    "TEColumnParallelLinear",
    "TEDotProductAttention",
    "TELayerNormColumnParallelLinear",
    "TELinear",
    "TERowParallelGroupedLinear",
    "TERowParallelLinear",
)


def enable() -> None:
    """Make Megatron-Core and ModelOpt's Megatron plugin usable without CUDA."""
    load_modelopt_plugin()
    if not torch.cuda.is_available() and torch.cuda.synchronize.__module__ != __name__:
        torch.compiler.set_stance("force_eager")  # Megatron's fused ops are torch.compile
        _patch_devices()
        _patch_optimizers()
        _patch_moe()
        _patch_latent_attention()
        if "transformer_engine_torch" not in sys.modules:
            _patch_placeholders()


def load_modelopt_plugin() -> None:
    """The plugin imports Transformer Engine classes and is silently skipped without them."""
    from megatron.core.extensions import transformer_engine as te
    from modelopt.torch.quantization.plugins.custom import _ParallelLinear

    plugins = "modelopt.torch.quantization.plugins"
    if f"{plugins}.megatron" in sys.modules:
        return
    stand_in = types.ModuleType(f"{plugins}.transformer_engine")
    for name in ("_QuantTEGroupedLinear", "_QuantTELayerNormLinear", "_QuantTELinear"):
        setattr(stand_in, name, type(name, (_ParallelLinear,), {}))
    sys.modules[stand_in.__name__] = stand_in
    saved = {name: getattr(te, name) for name in TE_CLASSES}
    for name in TE_CLASSES:
        setattr(te, name, type(name, (torch.nn.Module,), {"forward": lambda self: None}))
    try:
        importlib.import_module(f"{plugins}.megatron")
    finally:
        for name, value in saved.items():
            setattr(te, name, value)


def _patch_devices() -> None:
    import megatron.core.optimizer  # noqa: F401  (so that it is among the modules below)
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args, **kwargs: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()

    # Local to Megatron's modules: wrapping torch's factories globally corrupts Transformers' RoPE.
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            module.torch = _CpuTorch()
    schedules.torch = rotary_pos_embedding.torch = _CpuDevice()


class _CpuTorch:
    def __getattr__(self, name: str) -> Any:
        found = getattr(torch, name)
        if name not in ("zeros", "ones", "empty", "full", "tensor", "arange"):
            return found

        def on_cpu(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
            kwargs.pop("pin_memory", None)
            return found(*args, device="cpu" if "cuda" in str(device) else device, **kwargs)

        return on_cpu


class _CpuDevice(_CpuTorch):
    def device(self, *args: Any) -> torch.device:
        return torch.device("cpu")


def _patch_optimizers() -> None:
    """They tell a tensor's dtype by its name on CUDA."""
    from megatron.core import optimizer

    def type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        found = torch._C.TensorBase.type(tensor, *args, **kwargs)
        asks = sys._getframe(1).f_globals["__name__"].startswith(optimizer.__name__)
        return found.replace("torch.", "torch.cuda.") if asks and isinstance(found, str) else found

    torch.Tensor.type = type_name


def _patch_moe() -> None:
    from megatron.core.transformer.moe import moe_utils, token_dispatcher
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    class Stream:
        def __init__(self, *args: Any, **kwargs: Any) -> None: ...
        def wait_stream(self, other: Any) -> None: ...
        def synchronize(self) -> None: ...
        def record_event(self) -> "Stream":
            return self

    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **kwargs: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )
    moe_utils.te_general_gemm = None  # undefined without Transformer Engine in 0.16

    # MoE with TP needs sequence parallelism, which the torch norm refuses.
    make_norm = WrappedTorchNorm.__new__

    def make_parallel_norm(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
        plain = copy.copy(config)
        plain.sequence_parallel = False
        norm = make_norm(cls, plain, *args, **kwargs)
        norm.weight.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = make_parallel_norm


def _patch_latent_attention() -> None:
    """MLA passes head sizes that only Transformer Engine's attention takes."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    build = DotProductAttention.__init__

    def build_latent(
        self: Any, *args: Any, k_channels: Any = None, v_channels: Any = None, **kwargs: Any
    ) -> None:
        build(self, *args, **kwargs)

    DotProductAttention.__init__ = build_latent


def _patch_placeholders() -> None:
    """Without Transformer Engine, Megatron mistakes its own mocks for that library's classes."""
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction

    multi_latent_attention.HAVE_TE = False
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
