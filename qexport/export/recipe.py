"""`recipe=`: reads a trainer that has no quantizers as if it had just been quantized."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from qexport.compat.modelopt import layerwise
from qexport.errors import InputError, UnsupportedError
from qexport.sources import quantizers, read_source, wrappers
from qexport.sources.fsdp1_root import with_fsdp1_root
from qexport.sources.megatron import gathering
from qexport.sources.megatron.chunks import bare_chunks, is_megatron, wrapped_chunks
from qexport.sources.passes.watch import Watch
from qexport.sources.source import ReadOptions, Source
from qexport.sources.structure import Structure
from qexport.sources.walk import enabled_quantizers
from qexport.training import amax, amax_plan, megatron, unloaded
from qexport.training.loaders.recipes import Recipe, RecipeLike, load_recipe
from qexport.training.quantize import quantize, quantize_on_meta
from qexport.training.twin import Twin
from qexport.training.types import Calibration, Tokenizer

_SEARCHES = ("mse", "local_hessian", "awq_clip")
"""With `max`, the algorithms that only choose an amax."""


def has_quantizers(model: Any) -> bool:
    chunks = (it for it in wrapped_chunks(model) if isinstance(it, nn.Module))
    return any(quantizers.is_quantizer(it) for chunk in chunks for it in chunk.modules())


class RecipeReader:
    """Each call quantizes a new twin of the trainer, and reads that. Every rank makes it.

    Attributes:
        name: The recipe's.
        is_stale: Measuring has changed a checkpoint's global scale, which the plan has built in.
    """

    def __init__(
        self,
        model: Any,
        request: ReadOptions,
        recipe: RecipeLike,
        calibration: Calibration | None,
        tokenizer: Tokenizer | None,
    ) -> None:
        loaded = load_recipe(recipe)
        _require_weights_kept(loaded)
        self.name, self._model, self._request, self._recipe = loaded.name, model, request, recipe
        self._searches = any(method in _SEARCHES for method in loaded.methods)
        self._calibration, self._tokenizer = _repeatable(calibration), tokenizer
        self._is_due, self.is_stale = True, False

    @contextlib.contextmanager
    def using(self, calibration: Calibration | None, tokenizer: Tokenizer | None) -> Iterator[None]:
        """Replaces what is given, and for good unless the block raises."""
        before = self._calibration, self._tokenizer
        if calibration is not None:
            self._calibration = _repeatable(calibration)
        if tokenizer is not None:
            self._tokenizer = tokenizer
        try:
            yield
        except BaseException:
            self._calibration, self._tokenizer = before
            raise

    def is_due(self) -> bool:
        """Whether the next pass needs a new twin, although the trainer's structure is the same."""
        return self._is_due

    def __call__(self) -> Source:
        model, request = self._model, self._request
        if has_quantizers(model):
            raise InputError(
                "recipe= is for a model without quantizers, and this one has some. Leave it out"
                " to export what they compute, or load the model afresh."
            )
        roots, is_megatrons = _roots(model), is_megatron(model)
        is_loaded = not any(map(unloaded.is_on_meta, roots))
        if not is_megatrons:
            dtype = request.dtype or wrappers.autocast_dtype(model)
            request = dataclasses.replace(request, dtype=dtype)
        ddps = gathering.wrappers_of(wrapped_chunks(model)) if is_megatrons else []
        twin = Twin(roots, lambda: self._quantize(is_loaded), ddps)
        quantized = twin.roots if is_megatrons else twin.roots[0]
        with torch.inference_mode(False):
            source = read_source(quantized, request)
        measure = _WeightAmax(quantized, source.device)
        structures = list(map(Structure, roots))
        self._is_due, self.is_stale = not is_loaded, False

        def changed() -> bool:
            if any(map(Structure.changed, structures, _roots(model))) or not twin.is_attached():
                return True
            return source.changed()

        def require_storage() -> None:
            if is_megatrons:
                gathering.finish(wrapped_chunks(model), request.ranks)
            twin.follow()
            source.require_storage()

        def refresh() -> None:
            if self._searches:
                self._is_due = True
            else:
                self.is_stale = measure()

        return dataclasses.replace(
            source,
            changed=changed,
            require_storage=require_storage,
            deferred=lambda: refresh,
            passes=None,
        )

    def _quantize(self, is_loaded: bool) -> None:
        model, request = self._model, self._request
        if is_loaded:
            data = {"calibration": self._calibration, "tokenizer": self._tokenizer}
            quantize(model, self._recipe, **data, bridge=request.bridge)
        else:
            quantize_on_meta(model, self._recipe)
        if not is_megatron(model):  # which weights does the model's own code use unquantized?
            Watch(_roots(model)[0], request.dtype or wrappers.autocast_dtype(model))


class _WeightAmax:
    """Does what `recalibrate` does, to a twin. Nothing else changes a twin's structure."""

    def __init__(self, twin: Any, device: Callable[[], torch.device]) -> None:
        self._twin, self._bare, self._device = twin, megatron.as_module(twin), device
        self._plan: amax_plan.AmaxPlan | None = None

    def __call__(self) -> bool:
        """Whether a checkpoint's global scale has changed."""
        with megatron.student_alone(self._twin):
            run = None if self._plan is None else self._plan.located(self._bare, self._twin)
            if run is None:
                with torch.inference_mode(False):
                    amax.move(enabled_quantizers(self._bare), self._device())
                    self._plan = amax_plan.AmaxPlan(self._bare, self._twin)
                run = self._plan.located(self._bare, self._twin)
            assert run is not None
            assert self._plan is not None
            stored = self._plan.stored_scales
            before = stored.doublings()
            stored.restart()
            run()
            return stored.doublings() != before


def _repeatable(calibration: Any) -> Any:
    return list(calibration) if isinstance(calibration, Iterator) else calibration


def _roots(model: Any) -> list[nn.Module]:
    if is_megatron(model):
        return bare_chunks(model)
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    return [with_fsdp1_root(wrappers.unwrap_optional(model))]


def _require_weights_kept(recipe: Recipe) -> None:
    for step in recipe.steps:
        resumes = layerwise(step).get("checkpoint_dir")
        if resumes or step["method"] not in (None, "max", *_SEARCHES):
            what = "layerwise.checkpoint_dir" if resumes else step["method"]
            raise UnsupportedError(
                f"{recipe.name}: {what} changes or trains the weights, and recipe= leaves the"
                " trainer as it is. Call qexport.quantize(model, recipe) and export without"
                " recipe=, or choose a recipe that only rounds, such as int4_w4a16."
            )
