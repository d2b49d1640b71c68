"""A quantizer's settings as JSON, and a quantizer from them."""

from typing import Any

from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import SequentialQuantizer, TensorQuantizer

from qexport.compat import modelopt as compat
from qexport.sources.quantizers import Quantizer, quantizes


def settings(quantizer: Quantizer) -> dict[str, Any]:
    """The settings that differ from ModelOpt's defaults, ready for JSON."""
    if isinstance(quantizer, SequentialQuantizer):
        return {"stages": [settings(stage) for stage in quantizer]}
    config = compat.attribute_config(quantizer)
    if consumed := compat.consumed_block_sizes(quantizer):
        config["block_sizes"] = consumed
    if config.get("block_sizes"):
        config["axis"] = None  # ModelOpt derives one from the blocks on the first forward pass
    config["enable"] = quantizes(quantizer)
    fields = QuantizerAttributeConfig.model_fields
    return {
        key: _to_json(value)
        for key, value in sorted(config.items())
        if key == "num_bits" or value != fields[key].default
    }


def from_settings(config: dict[str, Any]) -> Quantizer:
    if "stages" in config:
        return SequentialQuantizer(*map(from_settings, config["stages"]))
    return TensorQuantizer(QuantizerAttributeConfig(**compat.readable(_from_json(config))))


def _to_json(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, dict):
        return {str(key): _to_json(each) for key, each in value.items()}
    return [_to_json(each) for each in value] if isinstance(value, tuple | list) else value


def _from_json(value: Any) -> Any:
    """JSON has neither tuples nor the integer keys of `block_sizes`."""
    if isinstance(value, dict):
        return {
            int(key) if key.removeprefix("-").isdecimal() else key: _from_json(each)
            for key, each in value.items()
        }
    return tuple(value) if isinstance(value, list) else value
