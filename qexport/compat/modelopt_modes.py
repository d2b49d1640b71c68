"""The modes that ModelOpt keeps on a model, and applies again when it restores a checkpoint."""

from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

from modelopt.torch.opt import apply_mode
from modelopt.torch.quantization import conversion
from modelopt.torch.quantization.config import QuantizeConfig
from modelopt.torch.quantization.mode import CalibrateModeRegistry, QuantizeModeRegistry
from modelopt.torch.quantization.nn import SequentialQuantizer, TensorQuantizer
from modelopt.torch.quantization.plugins.custom import CUSTOM_POST_CONVERSION_PLUGINS
from torch import nn

from qexport.compat.modelopt import StaticBlockScaleQuantizer
from qexport.compat.modelopt_stacks import register_stacks

_QUANTIZE, _AS_GIVEN = "quantize", "qexport_config"
_LEFT_BY_PASSES = (
    "_original_shape", "_block_reshape_size", "_padding", "_consumed_block_sizes",
    "_shared_quant_tied_attrs",
)  # fmt: skip
"""What a quantizer learns as it runs, and leaves out of a checkpoint."""


def apply_quantize(
    model: nn.Module, config: dict[str, Any], choose: Callable[[], None] | None = None
) -> None:
    """Give the model the quantizers of `config`, uncalibrated. Any that it has start afresh.

    Args:
        choose: Sets up the quantizers, in place of ModelOpt's matching of the rules.
    """
    if any(isinstance(each, TensorQuantizer) for each in model.modules()):
        _reset_quantizers(with_state(model))
    else:
        register_stacks(model)
        first = config if choose is None else config | {"quant_cfg": []}
        apply_mode(model, [(_QUANTIZE, first)], registry=QuantizeModeRegistry)
        if choose is None:
            return
    root, parsed = with_state(model), QuantizeConfig(**config)
    if choose is None:
        conversion.set_quantizer_by_cfg(root, parsed.quant_cfg)
    else:
        choose()
    metadata: dict[str, Any] = {}
    conversion.update_quantize_metadata(root, parsed, metadata)
    stored = parsed.model_dump()
    if choose is not None and (added := _chains(root, stored["quant_cfg"])):
        metadata[_AS_GIVEN] = stored
        stored = QuantizeConfig(**stored | {"quant_cfg": stored["quant_cfg"] + added}).model_dump()
    entry = (_QUANTIZE, {"config": stored, "metadata": metadata})
    modes = vars(root).get("_modelopt_state", [])
    # The earlier calibration's record names quantizers that a restore would not find.
    modes[:] = [
        entry if name == _QUANTIZE else (name, state)
        for name, state in modes
        if name not in CalibrateModeRegistry._name2descriptor
    ]


def after_every_conversion(callback: Callable[[nn.Module], None]) -> None:
    """Have ModelOpt call it on each model that it has given quantizers, or has restored them to."""
    CUSTOM_POST_CONVERSION_PLUGINS.add(callback)


def has_rules_by_local_names(model: nn.Module) -> bool:
    """Whether a restore needs rules that name this very model's modules."""
    modes = vars(with_state(model)).get("_modelopt_state", [])
    return any(name == _QUANTIZE and _AS_GIVEN in it["metadata"] for name, it in modes)


def was_quantized_with(model: nn.Module, config: dict[str, Any]) -> bool:
    def meaning(config: dict[str, Any]) -> Any:
        return QuantizeConfig(**config).model_dump()

    modes = vars(with_state(model)).get("_modelopt_state", [])
    given = (it["metadata"].get(_AS_GIVEN, it["config"]) for name, it in modes if name == _QUANTIZE)
    return meaning(config) in map(meaning, given)


def with_state(model: nn.Module) -> nn.Module:
    """The module that was quantized. An adapter may have wrapped it since."""
    return next((each for each in model.modules() if "_modelopt_state" in vars(each)), model)


def _chains(model: nn.Module, rules: list[Any]) -> list[dict[str, Any]]:
    """A restore takes a quantizer's settings from the checkpoint, but its stages from the rules.

    These are the rules that it needs besides, since it knows only the modules' own names.
    """
    configured = [it for it in reversed(rules) if it["cfg"] is not None]
    if not any(isinstance(it["cfg"], list) for it in configured):
        return []
    added = []
    for path, parent in model.named_modules():
        for attr, child in (
            () if isinstance(parent, SequentialQuantizer) else parent.named_children()
        ):
            if isinstance(child, TensorQuantizer | SequentialQuantizer):
                name = f"{path}.{attr}"
                last: Any = next(
                    (it for it in configured if fnmatch(name, it["quantizer_name"])), {}
                )
                theirs = len(last["cfg"]) if isinstance(last.get("cfg"), list) else 0
                ours = len(child) if isinstance(child, SequentialQuantizer) else 0
                if ours != theirs:
                    stage = {"num_bits": 8}
                    added.append({"quantizer_name": name, "cfg": [stage] * ours or stage})
    return added


def _reset_quantizers(model: nn.Module) -> None:
    """In place, since some of ModelOpt's modules hold on to their quantizer objects."""
    for module in list(model.modules()):
        for name, child in module._modules.items():
            if isinstance(child, SequentialQuantizer):
                module._modules[name] = child[0]
    for quantizer in model.modules():
        if not isinstance(quantizer, TensorQuantizer):
            continue
        if isinstance(quantizer, StaticBlockScaleQuantizer):
            quantizer.__class__ = TensorQuantizer
        state, fresh = vars(quantizer), vars(TensorQuantizer())
        for key in (*quantizer._get_properties_for_modelopt_state(), *_LEFT_BY_PASSES):
            state.pop(key, None)
        state.update({key: fresh[key] for key in fresh.keys() - vars(nn.Module()).keys()})
        state.update(_buffers={}, _parameters={}, _disabled=True)
