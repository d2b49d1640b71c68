"""A saved export, sent to an engine or checked, without a trainer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport import progress
from qexport.arguments import DEFAULT_TIMEOUT
from qexport.errors import UnsupportedError
from qexport.export.encoder import bad_value
from qexport.export.engine_check import comparing, with_engine
from qexport.export.export import Export
from qexport.export.state import ExportState
from qexport.export.verification import LayerCheck, Verification
from qexport.formats.dtypes import COMPUTE_DTYPES, dtype_named
from qexport.layouts import FOLDED
from qexport.planning.planner import BoundPlan, WriteItem, bind_plan
from qexport.sources import read_source
from qexport.sources.source import Kind, ReadOptions, Source, Weight, whole
from qexport.transport.ranks import SingleRank
from qexport.wire import checkpoint
from qexport.wire.comparison import Readings
from qexport.wire.plan import Plan, TensorSpec
from qexport.wire.quantized import open_checkpoint
from qexport.wire.saved_files import tokenizer_files_in

_PARAMETERS = (".weight", ".bias")


def open_saved(directory: Path, *, hashed: bool = True) -> Export:
    """An export whose tensors come from the files, a bucket at a time. NaN is still refused."""
    plan = checkpoint.read_plan(directory)
    read = checkpoint.tensor_reader(directory, plan, hashed=hashed)

    require_finite_parameters = functools.cache(lambda: _require_finite_parameters(plan, read))

    def require_files() -> None:
        for spec in plan.tensors:
            read(spec)  # which checks its file
        require_finite_parameters()

    return export_of(
        plan,
        read,
        require_storage=require_files,
        tokenizer_files=lambda: dict(tokenizer_files_in(directory, "auto_map" in plan.config)),
    )


def export_of(plan: Plan, read: Callable[[TensorSpec], Tensor], **fields: Any) -> Export:
    """An export of tensors that are already as `plan` has them. `fields` are its `Source`'s."""
    items = [WriteItem(_as_weight(plan, spec, read), (spec,)) for spec in plan.tensors]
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


def verify_saved(directory: Path, model: Any, like: str | None = None) -> Verification:
    """Compare a saved export with a model, as `Export.verify` does. It checks no hashes."""
    from qexport.export.compare import Found, check_part
    from qexport.export.verify import check_activations, layer_check

    plan = checkpoint.read_plan(directory)
    absorb = plan.layout == FOLDED and not plan.keep_attrs
    options = ReadOptions(
        absorb, dtype_named(plan.dtype), packs=plan.layout != FOLDED, layout=plan.layout
    )
    source = read_source(model, options)
    baked = any(spec.role == "baked" for spec in plan.tensors)
    release = None if like is None else open_checkpoint(like)
    bound = bind_plan(source, plan.layout, plan.keep_attrs, weight_attrs=baked, like=release)
    if problem := plan.difference(bound.plan, ("the export", "the model")):
        raise UnsupportedError(f"{directory} was made from another model or recipe: {problem}.")
    read, checks, done = checkpoint.tensor_reader(directory, plan, hashed=False), [], 0
    device = source.training_device()
    for item in bound.items:
        tensors = [read(spec) for spec in item.specs]
        found = (check_part(item, part, tensors, device) for part in item.weight.parts)
        checks.append(layer_check(item, functools.reduce(Found.joined, found, Found())))
        done += sum(spec.nbytes for spec in item.specs)
        progress.report(done, plan.total_bytes)
    return Verification(tuple(checks), check_activations(SingleRank(), source))


def verify_engine(
    saved: Export, engine: object, timeout: float, report: Verification | None = None
) -> Verification:
    """Compare what an engine holds with a saved export, and add that to the `report` on it."""
    plan, readings = saved.plan, Readings()
    with comparing(engine, plan, timeout, readings) as show:
        for bucket in saved.buckets():
            show(bucket)
    if report is None:
        sizes = {spec.weight: math.prod(spec.shape) for spec in reversed(plan.tensors)}
        names = dict.fromkeys(spec.weight for spec in plan.tensors)
        report = Verification(tuple(LayerCheck(it, sizes[it], reference="") for it in names))
    return dataclasses.replace(report, layers=tuple(with_engine(report.layers, plan, readings)))


def _require_finite_parameters(plan: Plan, read: Callable[[TensorSpec], Tensor]) -> None:
    """A plan does not mark buffers, so the architecture is asked about an infinity."""
    infinite = [
        spec
        for spec in plan.tensors
        if _may_be_buffer(plan, spec)
        and dtype_named(spec.dtype) in (*COMPUTE_DTYPES, torch.float64)
        and spec.nbytes
        and torch.stack(read(spec).aminmax()).isinf().any()
    ]
    parameters = _parameters_of(plan) if infinite else None
    for spec in infinite:
        # Without the architecture, only a name that torch gives parameters tells.
        known = spec.name.endswith(_PARAMETERS) if parameters is None else spec.name in parameters
        if known:
            raise bad_value(_as_weight(plan, spec, read), infinite=True)


def _parameters_of(plan: Plan) -> set[str] | None:
    """Their names in a checkpoint, or `None` if Transformers does not ship the model."""
    from qexport.engines.local.model import outline

    try:
        weights = read_source(outline(plan), ReadOptions()).weights
    except UnsupportedError:
        return None
    return {weight.name for weight in weights if weight.kind == "parameter"}


def _may_be_buffer(plan: Plan, spec: TensorSpec) -> bool:
    return spec.role == "values" and spec.weight not in plan.schemes


def _as_weight(plan: Plan, spec: TensorSpec, read: Callable[[TensorSpec], Tensor]) -> Weight:
    kind: Kind = "buffer" if _may_be_buffer(plan, spec) else "parameter"
    parts = whole(spec.shape, functools.partial(read, spec))
    return Weight(spec.name, spec.name, spec.shape, dtype_named(spec.dtype), parts, kind)
