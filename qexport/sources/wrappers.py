"""Sees through what trainers wrap modules in: DDP, FSDP1, DeepSpeed, compile and peft."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from qexport.errors import UnsupportedError


class _Wrapper(NamedTuple):
    """The class `name` of the module `package`.

    Attributes:
        inner: Gives the module that an instance wraps.
        optional: Whether the wrapped module holds and names all its weights without it.
    """

    package: str
    name: str
    inner: Callable[[Any], nn.Module]
    optional: bool = False


_MODULE = attrgetter("module")
# A wrapper can only be present once its package is imported, so none is imported here.
_WRAPPERS = (
    _Wrapper("torch.nn.parallel", "DistributedDataParallel", _MODULE, optional=True),
    _Wrapper("torch.nn.parallel", "DataParallel", _MODULE, optional=True),
    _Wrapper("torch.distributed.fsdp", "FullyShardedDataParallel", _MODULE),
    _Wrapper(
        "deepspeed.runtime.engine",
        "DeepSpeedEngine",
        lambda it: _deepspeed_module(it),
        optional=True,
    ),
    _Wrapper("torch._dynamo.eval_frame", "OptimizedModule", attrgetter("_orig_mod"), optional=True),
    _Wrapper(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        attrgetter("_checkpoint_wrapped_module"),
    ),
    _Wrapper("peft.peft_model", "PeftModel", lambda it: _peft_base(it)),
    _Wrapper("peft.tuners.tuners_utils", "BaseTuner", attrgetter("model")),
    _Wrapper("peft.utils.other", "ModulesToSaveWrapper", lambda it: _saved_module(it)),
)
_by_class: dict[type, _Wrapper | None] = {}


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside all wrappers. A LoRA layer stays as it is."""
    return chain(module)[-1]


def unwrap_optional(module: nn.Module) -> nn.Module:
    """The module inside DDP, DeepSpeed's engine and `torch.compile`. FSDP1 and peft stay."""
    while (wrapper := _wrapper_of(module)) is not None and wrapper.optional:
        module = wrapper.inner(module)
    return module


def chain(module: nn.Module) -> list[nn.Module]:
    """The wrappers from the outside in, and then the module inside them."""
    found = [module]
    while (wrapper := _wrapper_of(module)) is not None:
        module = wrapper.inner(module)
        found.append(module)
    return found


def is_deepspeed(module: nn.Module) -> bool:
    return _is_a(module, "deepspeed.runtime.engine", "DeepSpeedEngine")


def autocast_dtype(model: nn.Module) -> torch.dtype | None:
    """The dtype of an autocast that Accelerate or DeepSpeed enters around the forward pass."""
    module: Any
    for module in reversed(chain(model)):
        config = module._config if is_deepspeed(module) else None  # noqa: SLF001
        if getattr(config, "torch_autocast_enabled", False):
            return module.torch_autocast_dtype()
        forward = vars(module).get("forward")
        while forward is not None:
            # `torch.autocast`, as a decorator, keeps itself in the closure of what it returns.
            for cell in getattr(forward, "__closure__", None) or ():
                value = cell.cell_contents
                if isinstance(value, torch.autocast) and value._enabled:  # noqa: SLF001
                    return value.fast_dtype
            forward = getattr(forward, "__wrapped__", None)
    return None


def offload_hook(module: nn.Module) -> Any:
    """The hook with which Accelerate brings in the module's weights for each forward pass."""
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    return next((each for each in hooks if getattr(each, "offload", False)), None)


def is_peft_layer(module: nn.Module) -> bool:
    return _is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer") or _is_a(
        module, "peft.utils.other", "AuxiliaryTrainingWrapper"
    )


def is_lora_layer(module: nn.Module) -> bool:
    return _is_a(module, "peft.tuners.lora.layer", "LoraLayer")


def live_adapters(layer: Any) -> list[str]:
    """The LoRA adapters that add to a peft layer's forward pass."""
    if layer.disable_adapters or layer.merged:
        return []
    return [a for a in layer.active_adapters if a in layer.lora_A or a in layer.lora_embedding_A]


def unreadable_adapter(layer: Any) -> str | None:
    """What a peft layer is or has, unless that is plain LoRA."""
    lora = "peft.tuners.lora.layer"
    if not (_is_a(layer, lora, "Linear") or _is_a(layer, lora, "Embedding")):
        return f"is a peft {type(layer).__name__}"
    for adapter in live_adapters(layer):
        if adapter in layer.lora_variant or layer.lora_bias.get(adapter):
            return "has a LoRA variant, such as DoRA or a LoRA bias"
    return None


def adapter_state(module: Any) -> object:
    """A cheap value that changes when a peft layer is merged, disabled or switched."""
    return module.disable_adapters, getattr(module, "merged", False), *module.active_adapters


def _wrapper_of(module: nn.Module) -> _Wrapper | None:
    kind = type(module)
    if kind not in _by_class:
        _by_class[kind] = next((it for it in _WRAPPERS if _is_a(module, it.package, it.name)), None)
    return _by_class[kind]


def _is_a(module: nn.Module, package: str, name: str) -> bool:
    kind = getattr(sys.modules.get(package), name, None)
    return kind is not None and isinstance(module, kind)


def _deepspeed_module(engine: Any) -> nn.Module:
    if engine.zero_quantized_weights():
        raise UnsupportedError(
            "Under DeepSpeed's zero_quantized_weights, the forward pass gets other values than"
            " ZeRO-3 stores. Turn that setting off."
        )
    if engine.mp_world_size > 1:
        raise UnsupportedError(
            "qexport cannot place the shards of DeepSpeed's tensor or pipeline parallelism. Use"
            " ZeRO alone, or torch's tensor parallelism with FSDP2."
        )
    return engine.module


def _peft_base(model: Any) -> nn.Module:
    if model.active_peft_config.is_prompt_learning:
        raise UnsupportedError(
            "The model learns a prompt with peft, which an engine's weights cannot hold. Use LoRA."
        )
    return model.base_model


def _saved_module(wrapper: Any) -> nn.Module:
    live = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    if wrapper.disable_adapters or not live:
        return wrapper.original_module
    return wrapper.modules_to_save[live[0]]
