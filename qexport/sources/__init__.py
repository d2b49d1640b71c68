"""A trainer's model, read as logical weights with their quantizer state."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from qexport.errors import InputError
from qexport.sources.source import ReadOptions, Source


def read_source(model: Any, request: ReadOptions) -> Source:
    """Read a Transformers or Megatron-Core model, inside any wrappers."""
    from transformers import PreTrainedModel

    from qexport.sources import folded, training_device
    from qexport.sources.fsdp1_root import with_fsdp1_root
    from qexport.sources.megatron.chunks import is_megatron
    from qexport.sources.passes.watch import Watch
    from qexport.sources.tokenizer_files import remembered_tokenizer, with_tokenizer
    from qexport.sources.transformers import source
    from qexport.sources.wrappers import unwrap

    read: Callable[[Any, ReadOptions], Source]
    if isinstance(model, nn.Module) and isinstance(unwrap(model), PreTrainedModel):
        model, read = with_fsdp1_root(model), source.read
    elif is_megatron(model):
        from qexport.sources.megatron import source as megatron

        read = megatron.read
    else:
        raise InputError(
            f"qexport exports Transformers and Megatron-Core models, not a {type(model).__name__}."
            " If it wraps one, pass the model inside."
        )
    watch = Watch(model, request.dtype)
    chunks = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    found = folded.checked(read(model, request), chunks, request.packs)
    return dataclasses.replace(
        found,
        changed=lambda: found.changed() or watch.changed(),
        skips=found.skips | watch.skips(),
        passes=watch,
        tokenizer_files=lambda: with_tokenizer(
            found.tokenizer_files(), remembered_tokenizer(model)
        ),
        trains_on=training_device.follow(model),
    )
