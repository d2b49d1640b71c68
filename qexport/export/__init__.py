"""`export_for_rollout`, and the `Export` that it returns."""

import difflib
import functools
from typing import Any

import torch

from qexport.errors import InputError
from qexport.export.export import Export, check_timeout
from qexport.export.sharded import ShardedExport
from qexport.export.update import DEFAULT_TIMEOUT
from qexport.formats.dtypes import COMPUTE_DTYPES
from qexport.layouts import FOLDED, LAYOUTS
from qexport.planning.planner import bind_plan
from qexport.planning.shard_map import alone
from qexport.sources import read_source
from qexport.sources.source import ReadOptions
from qexport.transport.ranks import team_of

__all__ = ["Export", "export_for_rollout"]


def export_for_rollout(
    model: Any,
    keep_attrs: bool = True,
    *,
    layout: str = FOLDED,
    hf_config: Any = None,
    dtype: torch.dtype | None = None,
    group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Export:
    """Plan the export of a model's weights to an inference engine.

    Args:
        model: A Transformers or Megatron-Core model, wrapped or not, or a list of Megatron's
            virtual-pipeline chunks.
        keep_attrs: In the folded layout, send the quantizers' attributes so that the engine can
            quantize activations as the trainer does. Otherwise the export is a plain checkpoint.
        layout: `"folded"`, `"compressed-tensors"`, `"modelopt"` or `"fp8"`.
        hf_config: The Transformers config of a Megatron model.
        dtype: What the engine computes in. By default, what the forward pass computes in.
        group: The process group of the ranks that hold this model. By default, all. Each
            of them makes this call, and every later one.
        timeout: The longest that a rank waits for the others, in seconds. `send` has its own.

    Raises:
        UnsupportedError: The layout cannot hold this model exactly.
    """
    if not isinstance(keep_attrs, bool):
        raise InputError(f"keep_attrs must be True or False, not {keep_attrs!r}.")
    if layout not in LAYOUTS:
        close = difflib.get_close_matches(str(layout), LAYOUTS, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"There is no layout {layout!r}.{hint} Layouts: {', '.join(LAYOUTS)}.")
    if dtype is not None and dtype not in COMPUTE_DTYPES:
        raise InputError(f"dtype must be one of {COMPUTE_DTYPES}, not {dtype!r}.")
    request = ReadOptions(
        absorb=layout == FOLDED and not keep_attrs, dtype=dtype, hf_config=hf_config
    )
    check_timeout(timeout)
    read = functools.partial(read_source, model, request)
    plan = functools.partial(bind_plan, layout=layout, keep_attrs=keep_attrs)
    if (team := team_of(group)) is None:
        return Export(lambda: plan(alone(read())))
    return ShardedExport(team, read, plan, f"{layout=}, {keep_attrs=}, {dtype=}", timeout)
