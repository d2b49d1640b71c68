"""Humming, which vLLM 0.35 prefers to Marlin on Hopper. This file imports neither at first.

It chooses a layer's kernel by the values of its weights, and a CUDA graph keeps the first choice.
And it cannot prepare a layer a second time in place, so its models are reloaded layer by layer.
"""

import contextlib
import sys
from typing import Any

from qexport.errors import UnsupportedError
from qexport.worker.vllm import BACKEND

USE_MARLIN = "Start it with --linear-backend marlin --moe-backend marlin."


def keep_integer_codes() -> None:
    """Humming recodes INT4 that happens to have no -8, as a later version may have.

    It is imported when vLLM first looks one of its names up, so that is where it is changed.
    """
    with contextlib.suppress(ImportError, AttributeError):  # a vLLM without it
        from vllm.utils import humming as names

        look_up = names.__getattr__

        def look_up_and_change(name: str) -> Any:
            found = look_up(name)
            _change(getattr(sys.modules.get("humming.schema"), "HummingWeightSchema", None))
            return found

        names.__getattr__ = look_up_and_change


def _change(schema: Any) -> None:
    convert = getattr(schema, "convert_symmetric_integer_weight", None)
    if convert is None or convert.__module__ == __name__:
        return

    def convert_unless_updated(self: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        from vllm.config import get_current_vllm_config_or_none

        transfer = getattr(get_current_vllm_config_or_none(), "weight_transfer_config", None)
        updated = transfer is not None and transfer.backend == BACKEND
        return (self, tensors) if updated else convert(self, tensors, *args, **kwargs)

    schema.convert_symmetric_integer_weight = convert_unless_updated


class HummingLayers:
    """Make it before CUDA graphs are captured. It is false for a model that has none."""

    def __init__(self, model: Any) -> None:
        self._layers = {name: it for name, it in model.named_modules() if _configs(it)}
        self._at_start = {name: _configs(it) for name, it in self._layers.items()}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def check_dummy_start(self, formats: set[str]) -> None:
        if self and "nvfp4" in formats:
            raise UnsupportedError(
                f"vLLM runs {next(iter(self._layers))} on Humming, which has chosen its kernel for"
                f" the global scales of dummy weights. {USE_MARLIN}"
            )

    def check_unchanged(self) -> None:
        for name, layer in self._layers.items():
            if _configs(layer) != self._at_start[name]:
                raise UnsupportedError(
                    f"With these weights, Humming needs another kernel for {name} than the one"
                    f" that vLLM started with. {USE_MARLIN}"
                )


def _configs(layer: Any) -> list[str]:
    """What its kernels are compiled from: a linear layer's config, or those of experts."""
    holders = (getattr(layer, name, None) for name in ("scheme", "quant_method"))
    members = (it for holder in holders for it in getattr(holder, "__dict__", {}).values())
    configs = [
        it.layer_config
        for it in members
        if type(it).__name__.startswith("Humming") and hasattr(it, "layer_config")
    ]
    return [repr(it) for it in (*configs, *getattr(layer, "humming_configs", {}).values())]
