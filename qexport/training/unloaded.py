"""A model that is quantized before it has weights, and calibrated when it is first used.

Until then each amax is NaN, also after `to_empty`. So any other value came from a checkpoint.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qexport.errors import InputError
from qexport.sources import deferred, quantizers
from qexport.sources.fsdp1_root import with_fsdp1_root
from qexport.sources.quantizers import AMAX, GLOBAL_AMAX, Quantizer
from qexport.sources.training_device import compute_device
from qexport.sources.walk import QuantizerRef, enabled_quantizers
from qexport.sources.wrappers import unwrap
from qexport.training import amax, sharded
from qexport.training.messages import listed
from qexport.training.types import ForwardLoop

MeasureAmax = Callable[[nn.Module, ForwardLoop | None], None]


def is_on_meta(model: nn.Module) -> bool:
    """What Accelerate has offloaded is on the meta device too, but has values."""
    offloads = any(hasattr(module, "_hf_hook") for module in model.modules())
    return not offloads and any(parameter.is_meta for parameter in model.parameters())


def _loads_on_first_rank() -> bool:
    loader: Any = sys.modules.get("transformers.modeling_utils")
    return loader is not None and loader.is_fsdp_enabled()


def _awaits_broadcast(model: nn.Module) -> bool:
    """Whether Transformers has left its weights, or only its buffers, for FSDP to bring."""
    if not _loads_on_first_rank() or sharded.is_sharded(model):
        return False
    return not sys.modules["transformers.modeling_utils"].is_local_dist_rank_0()


def _has_zeros(model: nn.Module) -> bool:
    """Whether it has zeros in place of weights, as older Transformers leaves on the other ranks."""
    matrices = (each for each in model.parameters() if each.ndim > 1)
    return _awaits_broadcast(model) and not next(matrices).any()


def must_wait(model: nn.Module, can_wait: bool) -> bool:
    """Whether any rank lacks its weights, or lacks buffers that calibration `can_wait` for."""
    lacks = is_on_meta(model) or (_awaits_broadcast(model) if can_wait else _has_zeros(model))
    return sharded.on_any_rank(lacks, model)


def due(model: nn.Module) -> "DeferredCalibration | None":
    return next(
        (vars(it)[deferred.KEY] for it in model.modules() if deferred.KEY in vars(it)), None
    )


class DeferredCalibration:
    """The calibration that is due. The first forward pass or export calls it, on every rank.

    Args:
        model: With a meta tensor for each amax that calibration will give.
        measure: Sets the amax of weights, and with a loop that of activations.
    """

    def __init__(self, model: nn.Module, loop: ForwardLoop | None, measure: MeasureAmax) -> None:
        self._model, self._loop, self._measure, self._running = model, loop, measure, False
        refs = [ref for ref in enabled_quantizers(model) if _amax(ref.quantizer) is not None]
        self._quantizers = {ref: ref.quantizer for ref in refs}
        self._handles, self._finished = [], False
        on_meta = is_on_meta(model)
        for quantizer in self._quantizers.values():
            if not on_meta:
                _materialize(quantizer, torch.device("cpu"))
            quantizer.__dict__["_apply"] = functools.partial(_apply, quantizer)
            self._handles.append(quantizer.register_load_state_dict_pre_hook(_before_load))
        # Not hooks, since FSDP2's come before any other. Trainers also call the decoder directly.
        inner = unwrap(model)
        self._entries = list(dict.fromkeys([model, inner, getattr(inner, "base_model", inner)]))
        for module in self._entries:
            vars(module)["_call_impl"] = functools.partial(_first_call, self, module)
        vars(inner)[deferred.KEY] = self

    def __call__(self, entry: nn.Module | None = None) -> None:
        """Measure each amax that no checkpoint has restored. `entry` is about to be run."""
        if self._running or self._finished:  # a compiled module goes on calling this
            return
        model = self._loaded()
        unset = self._unset(model)
        static = [ref for ref in unset if not ref.is_weight]
        if static and entry not in (None, self._model):
            raise InputError(
                "The model was quantized before it was loaded, and is being called from inside."
                " Call qexport.recalibrate(model) once it is loaded."
            )
        if unset:
            missing = {ref.quantizer for ref in unset}
            kept = [_amax(ref.quantizer) for ref in self._refs if ref.quantizer not in missing]
            values = [each.clone() for each in kept]
            # With an entry, FSDP1's root is in its forward pass already.
            self._run(model, static, None, entry or model)
            for each, value in zip(kept, values, strict=True):
                each.copy_(value)
        self._finish()

    def recalibrate(self, loop: ForwardLoop | None) -> None:
        """Measure every weight, and the activations if `loop` is given or they have no amax."""
        model = self._loaded()
        self._run(model, [ref for ref in self._unset(model) if not ref.is_weight], loop, model)
        self._finish()

    @property
    def _refs(self) -> list[QuantizerRef]:
        """Without those whose quantizer the user has replaced since."""
        return [ref for ref, quantizer in self._quantizers.items() if ref.quantizer is quantizer]

    def _loaded(self) -> nn.Module:
        model = with_fsdp1_root(self._model)
        if is_on_meta(model):
            raise InputError("The model is still on the meta device. Load its weights first.")
        if _loads_on_first_rank() and sharded.on_any_rank(_has_zeros(model), model):
            raise InputError(
                "Only the first rank has weights, until FSDP broadcasts them. Make this call after"
                " accelerator.prepare, or set fsdp_cpu_ram_efficient_loading: false."
            )
        return model

    def _unset(self, model: nn.Module) -> list[QuantizerRef]:
        device = compute_device(model)
        for ref in self._refs:
            _materialize(ref.quantizer, device)
        amax.move(self._refs, device)
        flags = [_amax(ref.quantizer).isnan().any() for ref in self._refs]
        found = torch.stack(flags).tolist() if flags else []
        return [ref for ref, unset in zip(self._refs, found, strict=True) if unset]

    def _run(
        self,
        model: nn.Module,
        static: list[QuantizerRef],
        loop: ForwardLoop | None,
        entry: nn.Module,
    ) -> None:
        loop = loop or (self._loop if static else None)
        if static and loop is None:
            raise InputError(
                f"No checkpoint has restored the amax of {listed([it.name for it in static])},"
                " and measuring it takes data. Call qexport.recalibrate(model, calibration=...)."
            )
        # Without an amax, a quantizer that the data does not reach gets that of its peers.
        blanks = {ref.quantizer: quantizers.pop_attribute(ref.quantizer, AMAX) for ref in static}
        self._running = True
        try:
            self._measure(model, None if loop is None else lambda _: loop(entry))
        except BaseException:
            for quantizer, blank in blanks.items():
                quantizers.set_attribute(quantizer, AMAX, blank)
            raise
        finally:
            self._running = False

    def _finish(self) -> None:
        self._finished = True
        for handle in self._handles:
            handle.remove()
        for quantizer in self._quantizers.values():
            del quantizer.__dict__["_apply"]
        for module in self._entries:
            del vars(module)["_call_impl"]
            vars(module).pop(deferred.KEY, None)


def _first_call(
    calibrate: DeferredCalibration, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    torch.compiler.disable(_outside_inference)(calibrate, module)
    return type(module)._call_impl(module, *args, **kwargs)  # noqa: SLF001


def _outside_inference(calibrate: DeferredCalibration, module: nn.Module) -> None:
    with torch.inference_mode(False), torch.no_grad():
        calibrate(module)


def _amax(quantizer: Quantizer) -> Any:
    if quantizers.has_stored_scales(quantizer):
        return quantizers.stored_amax(quantizer)
    return quantizers.attribute(quantizer, AMAX) if quantizers.calibrates(quantizer) else None


def _materialize(quantizer: Quantizer, device: torch.device) -> None:
    if (blank := _amax(quantizer)).is_meta and not quantizers.has_stored_scales(quantizer):
        quantizers.set_attribute(quantizer, AMAX, torch.full_like(blank, torch.nan, device=device))


def _apply(quantizer: Quantizer, function: Any, recurse: bool = True) -> Quantizer:
    """`Module._apply`, through which both `to` and `to_empty` go. The values stay."""
    _materialize(quantizer, torch.device("cpu"))
    before = dict(quantizer.named_buffers())
    type(quantizer)._apply(quantizer, function, recurse)  # noqa: SLF001
    for name, buffer in quantizer.named_buffers():
        if buffer is not before[name] and not before[name].is_meta:
            buffer.copy_(before[name])
    return quantizer


def _before_load(quantizer: Quantizer, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint of the unquantized model is complete, and loads with `strict=True`."""
    _materialize(quantizer, torch.device("cpu"))
    for name, buffer in quantizer.named_buffers():
        state.setdefault(prefix + name, buffer)
    state.pop(prefix + GLOBAL_AMAX, None)  # ModelOpt's integer formats save one and never read it
