"""Makes a recipe mean for stacks of experts what it means for linear layers."""

import functools
import logging
import re
from typing import Any

from torch import Tensor, nn

from qexport.compat.modelopt_experts import stack_axes
from qexport.sources import quantizers
from qexport.sources.sharded import walk_sharded
from qexport.sources.transformers.stacks import quantized_shape, stack_of
from qexport.sources.walk import Param

log = logging.getLogger(__name__)

_DBRX = re.compile(r"\.experts\.mlp\.(w1|v1|w2)$")  # its experts lie end to end in one matrix


def adapt_quantizers(model: nn.Module) -> None:
    """Once the recipe's rules have been applied, and before calibration."""
    params = [item for item in walk_sharded(model)[0] if isinstance(item, Param)]
    passed_over = []
    for param in params:
        stack = stack_of(param)
        if not param.weight_refs and (stack or _DBRX.search(param.name)):
            passed_over.append(param.name)
        elif stack and not param.stacked:
            sizes = quantized_shape(param)[1:]
            _scale_by_rows(param, *(sizes[::-1] if stack.transposed else sizes))
    refs = (ref for param in params for ref in param.weight_refs)
    if passed_over and any(quantizers.quantizes(ref.quantizer) for ref in refs):
        log.warning(
            "%s and %d more stacks of experts stay unquantized: ModelOpt has no quantizer for them"
            " as this release of Transformers builds them.",
            passed_over[0],
            len(passed_over) - 1,
        )


def _scale_by_rows(param: Param, outputs: int, inputs: int) -> None:
    """`axis: 0` would give a whole expert one amax, where a linear layer has one for each output.

    A block as wide as a row, unlike a second axis, is rounded on a GPU as a linear layer's row is.
    """
    for stage in quantizers.stages(param.weight_refs[0].quantizer):
        if stack_axes(stage) == {0} and quantizers.calibrates(stage):
            stage.set_from_attribute_config({"axis": None, "block_sizes": {-1: inputs}})
            stage.register_load_state_dict_pre_hook(functools.partial(_spread_amax, outputs))


def _spread_amax(
    outputs: int, quantizer: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """In a state dict of 0.1.0 an expert has one amax. Its outputs round alike if each has that."""
    amax = state.get(key := prefix + quantizers.AMAX)
    if isinstance(amax, Tensor) and amax.shape[1:] == (1, 1):
        state[key] = amax.repeat_interleave(outputs, dim=0).reshape(-1, 1)
