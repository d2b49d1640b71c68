"""Quantizing Megatron-Core models: lists of chunks, and calibration through the pipeline."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qexport.compat.megatron import context_parallel_share
from qexport.errors import InputError, UnsupportedError
from qexport.sources import quantizers
from qexport.sources.megatron import checks
from qexport.sources.megatron.chunks import bare, is_megatron, wrapped_chunks
from qexport.training.loaders.recipes import Recipe
from qexport.training.types import AnyModel, ForwardLoop


class Chunks(nn.ModuleList):
    """One rank's virtual-pipeline chunks. ModelOpt keeps its state on each, not on this."""


def as_module(model: Any) -> Any:
    """A Megatron model without its wrappers, and several chunks as one module. Others pass."""
    if not is_megatron(model):
        return model
    chunks = [bare(chunk) for chunk in wrapped_chunks(model)]
    return chunks[0] if len(chunks) == 1 else Chunks(chunks)


def chunks_of(model: nn.Module) -> list[nn.Module]:
    return list(model) if isinstance(model, Chunks) else [model]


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


def warn_if_unconverted(model: nn.Module) -> None:
    if is_megatron(model):
        checks.warn_if_unconverted(chunks_of(model))


def on_any_stage(model: nn.Module, holds: object) -> bool:
    """Pipeline stages have different layers, and must all take one path through calibration."""
    if not is_megatron(model):
        return bool(holds)
    group = bare(wrapped_chunks(model)[0]).pg_collection.pp
    if group.size() == 1:
        return bool(holds)
    flag = torch.tensor(int(bool(holds)), device=_device(group))
    dist.all_reduce(flag, dist.ReduceOp.MAX, group)
    return bool(flag)


def caller(model: nn.Module) -> Callable[[Tensor], None]:
    """Runs token ids through every stage. All ranks of one replica must be given the same ids."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    chunks = [bare(chunk) for chunk in wrapped_chunks(model)]
    config, groups = chunks[0].config, chunks[0].pg_collection
    context, interleaved = config.context_parallel_size, len(chunks) > 1
    multiple = groups.tp.size() if config.sequence_parallel else 1
    if context > 1:
        multiple *= 2 * context

    def call(ids: Tensor) -> None:
        if int(ids.max()) >= chunks[0].vocab_size:
            raise InputError(
                f"The token id {int(ids.max())} is outside the model's vocabulary; use the model's"
                " own tokenizer."
            )
        # Sequences are divided among ranks. Repeated tokens do less to the amax than padding.
        rows, length = len(ids), -(-ids.shape[1] // multiple) * multiple
        positions = torch.arange(length, device=_device(groups.tp)).expand(rows, -1)
        batch = {"ids": ids.to(positions.device)[:, positions[0] % ids.shape[1]], "at": positions}
        mask = None
        if context > 1:
            batch = context_parallel_share(batch, groups.cp)
        else:
            mask = (positions[0][None] > positions[0][:, None])[None, None]

        def step(_: Any, chunk: Any) -> tuple[Tensor, Callable[..., None]]:
            return chunk(batch["ids"], batch["at"], mask), lambda *_, **__: None

        get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[None] * len(chunks) if interleaved else None,
            model=chunks,
            # The interleaved schedule takes its micro-batches in groups.
            num_microbatches=config.microbatch_group_size_per_vp_stage if interleaved else 1,
            seq_length=length,
            micro_batch_size=rows,
            forward_only=True,
            collect_non_loss_data=True,
        )

    return call


def _device(group: dist.ProcessGroup) -> torch.device:
    on_gpu = "nccl" in dist.get_backend_config(group)
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
