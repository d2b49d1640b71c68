"""A saved export, sent to an engine or checked, without a trainer."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport import progress
from qexport.arguments import DEFAULT_TIMEOUT
from qexport.errors import UnsupportedError
from qexport.export.export import Export
from qexport.export.state import ExportState
from qexport.export.verification import Verification
from qexport.export.verify import check_parts
from qexport.formats.dtypes import dtype_named
from qexport.layouts import FOLDED
from qexport.planning.planner import BoundPlan, WriteItem, bind_plan
from qexport.sources import read_source
from qexport.sources.source import Kind, ReadOptions, Source, Weight, whole
from qexport.sources.tokenizer_files import tokenizer_files_in
from qexport.transport.ranks import SingleRank
from qexport.wire import checkpoint
from qexport.wire.plan import Plan, TensorSpec


def open_saved(directory: Path) -> Export:
    """An export whose tensors come from the files, a bucket at a time. NaN is still refused."""
    plan = checkpoint.read_plan(directory)
    read = checkpoint.tensor_reader(directory, plan)

    def require_files() -> None:
        for spec in plan.tensors:
            read(spec)  # maps it, and reads none of its data

    return export_of(
        plan,
        read,
        require_storage=require_files,
        tokenizer_files=lambda: dict(tokenizer_files_in(directory, "auto_map" in plan.config)),
    )


def export_of(plan: Plan, read: Callable[[TensorSpec], Tensor], **fields: Any) -> Export:
    """An export of tensors that are already as `plan` has them. `fields` are its `Source`'s."""
    items = [WriteItem(_as_weight(spec, read), (spec,)) for spec in plan.tensors]
    source = Source(
        config=plan.config,
        dtype=dtype_named(plan.dtype),
        device=lambda: torch.device("cpu"),
        weights=[item.weight for item in items],
        changed=lambda: False,
        **fields,
    )
    bound = BoundPlan(source, plan, items, [])
    return Export(ExportState(SingleRank(), lambda: source, lambda _: bound, "", DEFAULT_TIMEOUT))


def verify_saved(directory: Path, model: Any) -> Verification:
    """Compare a saved export with what the model's own quantizers give."""
    plan = checkpoint.read_plan(directory)
    absorb = plan.layout == FOLDED and not plan.keep_attrs
    source = read_source(model, ReadOptions(absorb=absorb, dtype=dtype_named(plan.dtype)))
    bound = bind_plan(source, plan.layout, plan.keep_attrs)
    if problem := plan.difference(bound.plan, ("the export", "the model")):
        raise UnsupportedError(f"{directory} was made from another model or recipe: {problem}.")
    read, checks, done = checkpoint.tensor_reader(directory, plan), [], 0
    for item in bound.items:
        checks.append(check_parts(item, item.weight.parts, [read(spec) for spec in item.specs]))
        done += sum(spec.nbytes for spec in item.specs)
        progress.report(done, plan.total_bytes)
    return Verification(tuple(checks))


def _as_weight(spec: TensorSpec, read: Callable[[TensorSpec], Tensor]) -> Weight:
    # A plan does not mark buffers, which may hold infinities. A weight or an amax is none.
    kind: Kind = "parameter" if spec.weight.endswith((".weight", "._amax")) else "buffer"
    parts = whole(spec.shape, functools.partial(read, spec))
    return Weight(spec.name, spec.name, spec.shape, dtype_named(spec.dtype), parts, kind)
