"""Quantizing Megatron-Core models: lists of chunks, their wrappers, and the other stages."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from qexport.compat.megatron import hook_new_modules
from qexport.compat.modelopt_modes import apply_quantize, has_rules_by_local_names
from qexport.errors import InputError, UnsupportedError
from qexport.sources import quantizers
from qexport.sources.megatron import checks, gathering, routing
from qexport.sources.megatron.chunks import (
    bare_chunks,
    is_megatron,
    language_model,
    wrapped_chunks,
)
from qexport.sources.megatron.groups import device_of
from qexport.training.loaders.recipes import Recipe
from qexport.training.megatron_names import named_quantizers, visible
from qexport.training.renamed_rules import Applied, Matches, apply_rules, conflict_message
from qexport.training.types import AnyModel, ForwardLoop


class Chunks(nn.ModuleList):
    """One rank's virtual-pipeline chunks. ModelOpt keeps its state on each, not on this."""


def as_module(model: Any) -> Any:
    """A Megatron model without its wrappers, and several chunks as one module. Others pass."""
    if not is_megatron(model):
        return model
    chunks = bare_chunks(model)
    return chunks[0] if len(chunks) == 1 else Chunks(chunks)


def chunks_of(model: nn.Module) -> list[nn.Module]:
    return list(model) if isinstance(model, Chunks) else [model]


@contextlib.contextmanager
def student_alone(model: AnyModel) -> Iterator[None]:
    """Inside, a model that ModelOpt distils neither holds nor runs its teacher."""
    with contextlib.ExitStack() as stack:
        for chunk in bare_chunks(model) if is_megatron(model) else ():
            if hasattr(chunk, "hide_teacher_model"):
                stack.enter_context(chunk.hide_teacher_model())
                stack.enter_context(chunk.only_student_forward())
        yield


@contextlib.contextmanager
def changing(model: AnyModel) -> Iterator[None]:
    """Around a call that reads a model's weights and may give it quantizers."""
    chunks = wrapped_chunks(model) if is_megatron(model) else []
    gathering.finish(chunks)
    with student_alone(model):
        yield
    for ddp in gathering.wrappers_of(chunks):
        hook_new_modules(ddp)


def route_as_engines(model: nn.Module, *, calibrating: bool) -> None:
    if is_megatron(model):
        routing.apply_after(routing.experts_of(chunks_of(model)), calibrating=calibrating)


def hook_restored(model: nn.Module) -> None:
    """For ModelOpt to call on each model that it converts, so also on one that it restores."""
    with contextlib.suppress(InputError):  # a part of a model, or a model that qexport cannot read
        if is_megatron(model):
            routing.hook(routing.experts_of(bare_chunks(model)))


def insert(model: nn.Module, recipe: Recipe, bridge: Any) -> Matches:
    """Give each chunk its quantizers. A pattern matches if it does on any rank."""
    outcomes: list[Applied] = []
    seen: set[str] = set()

    def choose(chunk: nn.Module) -> None:
        named = list(named_quantizers(chunk, bridge))
        seen.update(name for each in named for name in each.layers[0])
        outcomes.append(apply_rules(recipe.rules, named, visible))

    for chunk in chunks_of(model):
        apply_quantize(chunk, recipe.config, functools.partial(choose, chunk))
    if any(map(has_rules_by_local_names, chunks_of(model))):
        warnings.warn(
            f"{recipe.name} chains quantizers by a layer's number or a checkpoint's name."
            " ModelOpt's own restore would lose such chains if pipeline or expert parallelism"
            " divides the model. To resume, call qexport.quantize and then load the checkpoint.",
            stacklevel=2,
        )
    conflict = next(filter(None, (it.conflict for it in outcomes)), None)
    patterns = [rule["quantizer_name"] for rule in recipe.rules]
    hits = [any(pattern in it.matched for it in outcomes) for pattern in patterns]
    conflicts, *hits = on_any_rank(model, [conflict, *hits])
    if conflicts:
        raise UnsupportedError(
            conflict_message(recipe.name, conflict or "two layers on another rank")
        )
    return Matches({it for it, hit in zip(patterns, hits, strict=True) if hit}, seen)


def pipeline_loop(
    model: AnyModel, loop: ForwardLoop | None, callers_own: bool
) -> ForwardLoop | None:
    """The loop for a Megatron model. A caller's own gets the model as the caller passed it."""
    if loop is None or not is_megatron(model):
        return loop

    def run(inner: nn.Module) -> None:
        loop(model if callers_own else inner)
        # A layer's experts share their largest input amax, but ModelOpt raises if none of one
        # rank's experts saw a token. Zeros give those an amax without changing any other.
        for name, quantizer in inner.named_modules():
            if ".experts." in name and name.endswith("input_quantizer"):
                per_tensor = quantizer.axis is None and not quantizer.is_static_block_quant
                if per_tensor and quantizers.calibrates(quantizer):
                    layer = inner.get_submodule(name.rpartition(".")[0])
                    quantizer(next(layer.parameters()).new_zeros(1, 128))

    return run


def require_support(model: nn.Module, recipe: Recipe) -> None:
    if is_megatron(model) and (failure := checks.plugin_failure()):
        raise UnsupportedError(failure)
    if isinstance(model, Chunks) and recipe.methods not in ([], ["max"]):
        raise UnsupportedError(
            f"{recipe.name}: ModelOpt runs {recipe.methods[0]} on one chunk at a time, and a"
            " virtual pipeline has several. Calibrate without virtual stages and restore the"
            " checkpoint, or choose a recipe whose algorithm is max."
        )


def check_layers(model: nn.Module) -> None:
    """Warn of layers without quantizers, and refuse those that would never call theirs."""
    if not is_megatron(model):
        return
    checks.warn_if_unconverted(chunks_of(model))
    fused = checks.fused_past_quantizers(chunks_of(model))
    if on_any_stage(model, fused):
        raise checks.fuser_error(fused or "An MLP of another stage")


def on_any_stage(model: nn.Module, holds: object) -> bool:
    """Ranks have different layers and experts, and must all take one path through calibration."""
    return on_any_rank(model, [holds])[0]


def on_any_rank(model: nn.Module, conditions: Sequence[object]) -> list[bool]:
    found = list(map(bool, conditions))
    if not is_megatron(model):
        return found
    groups = language_model(bare_chunks(model)[0]).pg_collection
    for group in (groups.pp, getattr(groups, "ep", None)):
        if group is not None and group.size() > 1:
            flags = torch.tensor(found, dtype=torch.int32, device=device_of(group))
            dist.all_reduce(flags, dist.ReduceOp.MAX, group)
            found = list(map(bool, flags.tolist()))
    return found
