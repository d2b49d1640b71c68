"""A trainer's model, read as logical weights with their quantizer state."""

from torch import nn

from qexport.errors import InputError
from qexport.sources.source import ReadOptions, Source


def read_source(model: object, request: ReadOptions) -> Source:
    """Read a Transformers or Megatron-Core model, inside any wrappers."""
    from transformers import PreTrainedModel

    from qexport.sources.fsdp1_root import with_fsdp1_root
    from qexport.sources.megatron.chunks import is_megatron
    from qexport.sources.transformers import source
    from qexport.sources.wrappers import unwrap

    if isinstance(model, nn.Module) and isinstance(unwrap(model), PreTrainedModel):
        return source.read(with_fsdp1_root(model), request)
    if is_megatron(model):
        from qexport.sources.megatron.source import read

        return read(model, request)
    raise InputError(
        f"qexport exports Transformers and Megatron-Core models, not a {type(model).__name__}."
        " If it wraps one, pass the model inside."
    )
