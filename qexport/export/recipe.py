"""`recipe=`: reads a trainer that has no quantizers as if it had just been quantized."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from qexport.compat.modelopt import layerwise
from qexport.compat.torch import local_shard
from qexport.errors import InputError, UnsupportedError
from qexport.sources import quantizers, read_source, wrappers
from qexport.sources.fsdp1_root import with_fsdp1_root
from qexport.sources.megatron import gathering
from qexport.sources.megatron.chunks import bare_chunks, is_megatron, wrapped_chunks
from qexport.sources.passes.watch import Watch
from qexport.sources.source import ReadOptions, Source, Watched
from qexport.sources.structure import Structure
from qexport.sources.tokenizer_files import with_tokenizer
from qexport.sources.walk import enabled_quantizers
from qexport.training import amax, amax_plan, megatron, sharded, unloaded
from qexport.training.loaders.recipes import Recipe, RecipeLike, load_recipe
from qexport.training.quantize import quantize, quantize_on_meta, recalibrate
from qexport.training.twin import QuantizedTwin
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
        group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        loaded = load_recipe(recipe)
        _require_weights_kept(loaded)
        self.name, self._model, self._request = loaded.name, model, request
        self._recipe = copy.deepcopy(recipe)  # the caller may go on to edit an `mtq` config
        self._is_checkpoint, self._was_recalibrated = loaded.checkpoint is not None, False
        self._searches = any(method in _SEARCHES for method in loaded.methods)
        self._calibration, self._tokenizer = _repeatable(calibration), tokenizer
        self._group, self._is_due, self._awaits_pass, self.is_stale = group, True, False, False

    @contextlib.contextmanager
    def recalibrating(
        self, calibration: Calibration | None, tokenizer: Tokenizer | None
    ) -> Iterator[None]:
        """Replaces what is given, and for good unless the block raises."""
        before = self._calibration, self._tokenizer, self._was_recalibrated
        self._was_recalibrated = True
        if calibration is not None:
            self._calibration = _repeatable(calibration)
        if tokenizer is not None:
            self._tokenizer = tokenizer
        try:
            yield
        except BaseException:
            self._calibration, self._tokenizer, self._was_recalibrated = before
            raise

    def begin_pass(self) -> bool:
        """Whether the pass needs a new twin, even if the trainer's structure is the same."""
        self._awaits_pass = False
        return self._is_due

    def __call__(self) -> Source:
        model, request = self._model, self._request
        if has_quantizers(model):
            raise InputError(
                "recipe= is for a model without quantizers, and this one has some. Leave it out"
                " to export what they compute, or load the model afresh."
            )
        roots, is_megatrons = _roots(model), is_megatron(model)
        if not is_megatrons:  # the twin lacks the wrappers that enter an autocast
            dtype = request.dtype or wrappers.autocast_dtype(model)
            request = dataclasses.replace(request, dtype=dtype)
        ddps = gathering.wrappers_of(wrapped_chunks(model)) if is_megatrons else []
        with sharded.among(self._group), torch.inference_mode(False):
            # After `to_empty` a model looks loaded, so only a pass shows that it is.
            is_loaded = not self._awaits_pass and not _lacks_weights(roots)
            twin = QuantizedTwin(roots, lambda: self._quantize(is_loaded, request), ddps)
            quantized = twin.roots if is_megatrons else twin.roots[0]
            source = read_source(quantized, request)
        measure = _WeightAmax(quantized, source.device)
        searches = self._searches or measure.has_offsets()
        structures = list(map(Structure, roots))
        self._awaits_pass, self._is_due = not is_loaded, searches or not is_loaded
        self.is_stale = False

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
            if not is_loaded:
                raise InputError(
                    "One rank or more has no weights yet. Make this call once all are loaded:"
                    " with Accelerate's fsdp_cpu_ram_efficient_loading, after accelerator.prepare."
                )
            if not searches:
                self.is_stale = measure()

        return dataclasses.replace(
            source,
            changed=changed,
            require_storage=require_storage,
            deferred=lambda: refresh,
            passes=None,
            tokenizer_files=lambda: with_tokenizer(source.tokenizer_files(), self._tokenizer),
            calibrated=Watched(),
        )

    def _quantize(self, is_loaded: bool, request: ReadOptions) -> None:
        model = self._model
        if is_loaded:
            data = {"calibration": self._calibration, "tokenizer": self._tokenizer}
            quantize(model, self._recipe, **data, bridge=request.bridge)
            if self._is_checkpoint and self._was_recalibrated and self._calibration is not None:
                recalibrate(model, **data)  # `quantize` has taken the checkpoint's, without data
        else:
            quantize_on_meta(model, self._recipe, request.bridge)
            megatron.route_as_engines(megatron.as_module(model), calibrating=True)
        if not is_megatron(model):  # finds the weights that the model's own code leaves unquantized
            Watch(_roots(model)[0], request.dtype)


class _WeightAmax:
    """Does to a twin what `recalibrate` does, without looking for changes in its structure."""

    def __init__(self, twin: Any, device: Callable[[], torch.device]) -> None:
        self._twin, self._bare, self._device = twin, megatron.as_module(twin), device
        self._refs, self._last_device = enabled_quantizers(self._bare), device()
        self._plan: amax_plan.AmaxPlan | None = None

    def has_offsets(self) -> bool:
        """Only ModelOpt's calibration measures those."""
        return any(ref.is_weight and ref.quantizer.bias is not None for ref in self._refs)

    def __call__(self) -> bool:
        """Whether a checkpoint's global scale has changed."""
        with megatron.student_alone(self._twin), torch.inference_mode(False):
            if (device := self._device()) != self._last_device:  # as `Module.to` would
                amax.move(self._refs, device)
                self._last_device = device
            run = None if self._plan is None else self._plan.located(self._bare, self._twin)
            if run is None:
                self._plan = amax_plan.AmaxPlan(self._bare, self._twin)
                run = self._plan.located(self._bare, self._twin)
            assert run is not None
            assert self._plan is not None
            stored = self._plan.stored_scales
            before = stored.doublings()
            stored.restart()
            run()
            return stored.doublings() != before


def _lacks_weights(roots: list[nn.Module]) -> bool:
    """On any rank. Megatron's trainers offload by freeing a tensor's storage."""
    held = (it for root in roots for it in root.parameters())
    shards = (it if (local := local_shard(it)) is None else local for it in held)
    freed = any(it.numel() and not it.untyped_storage().nbytes() for it in shards)
    lacks = freed or any(map(unloaded.is_on_meta, roots))
    return sharded.on_any_rank(lacks, roots[0]) or unloaded.must_wait(roots[0], can_wait=True)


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
