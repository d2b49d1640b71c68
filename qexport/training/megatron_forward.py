"""Runs token ids through every stage of a Megatron model, for calibration or for their logits.

All ranks of one replica must be given the same ids.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from qexport.compat.megatron import context_parallel_share
from qexport.errors import InputError
from qexport.sources.megatron.chunks import bare_chunks, language_model
from qexport.sources.megatron.groups import all_gather, device_of


def caller(model: Any) -> Callable[[Tensor], object]:
    """For calibration, which must reach the prediction layers too."""
    chunks = bare_chunks(model)
    labelled = bool(language_model(chunks[0]).config.mtp_num_layers)
    return lambda ids: _run(chunks, ids, labelled)


def logits(model: Any, ids: Tensor, vocabulary: int | None = None) -> Tensor | None:
    """[rows, length, vocabulary] on the last stage, and `None` on the others."""
    chunks = bare_chunks(model)
    text = language_model(chunks[0])
    with _without_prediction_layers(chunks):
        found = _run(chunks, ids, labelled=False)
    if found is None:
        return None
    output, positions = found
    groups = text.pg_collection
    if output.shape[-1] < text.vocab_size:
        output = torch.cat(all_gather(output, groups.tp), dim=-1)
    if text.config.context_parallel_size > 1:
        order = torch.cat(all_gather(positions[0], groups.cp)).argsort()
        output = torch.cat(all_gather(output, groups.cp), dim=1)[:, order]
    return output[:, : ids.shape[1], :vocabulary]


def _run(chunks: list[Any], ids: Tensor, labelled: bool) -> tuple[Tensor, Tensor] | None:
    """The last stage's output, and the positions that it is for."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    text, interleaved = language_model(chunks[0]), len(chunks) > 1
    config, groups = text.config, text.pg_collection
    if int(ids.max()) >= text.vocab_size:
        raise InputError(
            f"The token id {int(ids.max())} is outside the model's vocabulary; use the model's own"
            " tokenizer."
        )
    multiple = groups.tp.size() if config.sequence_parallel else 1
    if config.context_parallel_size > 1:
        multiple *= 2 * config.context_parallel_size
    # Sequences are divided among ranks. Repeated tokens do less to the amax than padding.
    rows, length = len(ids), -(-ids.shape[1] // multiple) * multiple
    positions = torch.arange(length, device=device_of(groups.tp)).expand(rows, -1)
    batch = {"ids": ids.to(positions.device)[:, positions[0] % ids.shape[1]], "at": positions}
    mask = None
    if config.context_parallel_size > 1:
        batch = context_parallel_share(batch, groups.cp)
    else:
        mask = (positions[0][None] > positions[0][:, None])[None, None]
    # Prediction layers always compute their loss.
    labels = {"labels": batch["ids"].clone()} if labelled else {}

    def step(_: Any, chunk: Any) -> tuple[Tensor, Callable[..., Tensor]]:
        return chunk(batch["ids"], batch["at"], mask, **labels), lambda output, **_: output

    outputs = get_forward_backward_func()(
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
    return (outputs[0], batch["at"]) if outputs else None


@contextlib.contextmanager
def _without_prediction_layers(chunks: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for text in map(language_model, chunks):
            if getattr(text, "mtp_process", False):
                stack.enter_context(mock.patch.object(text, "mtp_process", False))
            if text.config.mtp_num_layers:
                stack.enter_context(mock.patch.object(text.config, "mtp_num_layers", None))
        yield
