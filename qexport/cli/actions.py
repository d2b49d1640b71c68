"""What each command does. Each imports only what it needs, since ModelOpt takes seconds."""

import collections
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import qexport
from qexport.arguments import check_timeout
from qexport.cli.terminal import Outcome, Terminal
from qexport.errors import InputError
from qexport.training.loaders.recipes import load_recipe
from qexport.wire import checkpoint
from qexport.wire.plan import Plan


def export(
    terminal: Terminal, out: Path, layout: str, keep_attrs: bool, **model_options: Any
) -> Outcome:
    checkpoint.require_replaceable(out)
    model = _quantized(terminal, **model_options)
    with terminal.stage("Writing"):
        result = qexport.export_for_rollout(model, keep_attrs, layout=layout)
        result.save(out)
    return Outcome(
        f"{result.plan.summary()}\nSaved to {out}", _totals(result.plan) | {"out": str(out)}
    )


def plan(
    terminal: Terminal,
    model: str,
    recipe: str | None,
    layout: str,
    keep_attrs: bool,
    dtype: str | None,
    every_tensor: bool,
) -> Outcome:
    with terminal.stage("Planning"):
        from qexport.cli import models
        from qexport.training.quantize import quantize_on_meta

        outline = models.outline(model, dtype)
        if recipe is not None:
            quantize_on_meta(outline, recipe)
        found = qexport.export_for_rollout(outline, keep_attrs, layout=layout).plan
    return Outcome(str(found) if every_tensor else _by_pattern(found), json.loads(found.to_json()))


def send(
    terminal: Terminal,
    checkpoint: str,
    engine: str,
    url: list[str],
    version: int | None,
    timeout: float,
    **options: Any,
) -> Outcome:
    source = _opened(terminal, checkpoint)
    with (
        terminal.stage("Sending"),
        qexport.connect(engine, url, timeout=min(timeout, 60), **options) as connection,
    ):
        report = source.send(connection, timeout=timeout, version=version)
    return Outcome(str(report), dataclasses.asdict(report))


def verify(
    terminal: Terminal,
    export: Path,
    model: str | None,
    url: list[str] | None,
    engine: str,
    transport: str,
    directory: Path | None,
    timeout: float,
    **model_options: Any,
) -> Outcome:
    from qexport.export.saved import open_saved, verify_engine, verify_saved

    if model is None and (model_options["recipe"] or model_options["calibration"]):
        raise InputError("--recipe and --calibration describe a model. Name it with --model.")
    check_timeout(timeout)
    with terminal.stage("Reading"):
        saved, report = open_saved(export), None
        collections.deque(saved.buckets(), maxlen=0)
    if model is not None:
        trainer = _quantized(terminal, model=model, dtype=saved.plan.dtype, **model_options)
        with terminal.stage("Comparing"):
            report = verify_saved(export, trainer)
    if url:
        options: dict[str, Any] = {"transport": transport, "directory": directory}
        with (
            terminal.stage("Reading the engine"),
            qexport.connect(engine, url, timeout=min(timeout, 60), **options) as connection,
        ):
            report = verify_engine(saved, connection, timeout, report)
    if report is None:
        text = "Every tensor is there, as planned and finite. --model compares their values too."
        return Outcome(f"{saved.plan.summary()}\n{text}", _totals(saved.plan) | {"ok": True})
    checks: tuple[Any, ...] = (*report.layers, *report.activations)
    data = {
        "ok": report.ok,
        "rounding": report.rounding,
        "wrong": [dataclasses.asdict(check) for check in checks if not check.ok],
        "references": dict(collections.Counter(it.reference for it in checks if it.reference)),
        "unread": [
            {"name": layer.name, "replica": held.replica, "reason": held.detail}
            for layer in report.layers
            for held in layer.engine
            if held.method == "none"
        ],
    }
    return Outcome(str(report), _totals(saved.plan) | data, report.ok)


def versions(terminal: Terminal, directory: Path) -> Outcome:
    rows: list[dict[str, Any]] = [
        {"version": it.version, "kind": "snapshot" if it.snapshot else "delta", "bytes": it.nbytes}
        for it in qexport.list_versions(directory)
    ]
    lines = [f"{row['version']:8}  {row['kind']:8}  {row['bytes']:15,} bytes" for row in rows]
    return Outcome("\n".join(lines) or f"{directory} holds no version.", rows)


def rebuild(terminal: Terminal, directory: Path, out: Path, version: int | None) -> Outcome:
    with terminal.stage("Rebuilding"):
        version = qexport.rebuild_version(directory, out, version)
    return Outcome(f"Rebuilt version {version} in {out}", {"version": version, "out": str(out)})


def prune(terminal: Terminal, directory: Path, keep: int) -> Outcome:
    with terminal.stage("Pruning"):
        deleted = qexport.prune_versions(directory, keep)
    return Outcome(f"Versions deleted: {len(deleted)}", {"deleted": deleted})


def _quantized(
    terminal: Terminal,
    model: str,
    recipe: str | None = None,
    calibration: Path | None = None,
    dtype: str | None = None,
    device: str = "cpu",
) -> Any:
    with terminal.stage(f"Loading {model}"):
        from qexport.cli import models

        # Mistakes that need no model are found before it loads.
        if recipe is not None:
            load_recipe(recipe)
        if calibration is not None and not calibration.is_file():
            raise InputError(f"The calibration file {calibration} does not exist.")
        loaded = models.load(model, dtype, device)
    with terminal.stage("Calibrating"):
        if recipe is not None:
            qexport.quantize(loaded, recipe, calibration=calibration)
        elif calibration is not None:
            qexport.recalibrate(loaded, calibration=calibration)
    return loaded


def _opened(terminal: Terminal, name: str) -> Any:
    """A saved export as it is. Any other model is loaded, and exported folded."""
    from qexport.export.saved import open_saved

    if (Path(name) / checkpoint.PLAN_FILE).is_file():
        return open_saved(Path(name))
    return qexport.export_for_rollout(_quantized(terminal, name))


def _totals(plan: Plan) -> dict[str, Any]:
    return {
        "layout": plan.layout,
        "dtype": plan.dtype,
        "tensors": len(plan.tensors),
        "bytes": plan.total_bytes,
    }


def _by_pattern(plan: Plan) -> str:
    """One line for all the tensors that differ only in their layer's or expert's number."""

    def pattern(name: str) -> str:
        return re.sub(r"\.\d+(?=\.)", ".*", name)

    kinds = collections.Counter((pattern(s.name), s.dtype, s.shape, s.nbytes) for s in plan.tensors)
    width = max((len(name) for name, *_ in kinds), default=0)
    lines = [
        plan.summary(),
        "",
        f"{'name':{width}}  {'count':>7}  {'dtype':13}  {'shape':18}  {'bytes':>17}",
    ]
    for (name, dtype, shape, nbytes), count in kinds.items():
        lines.append(
            f"{name:{width}}  {count:7,}  {dtype:13}  {list(shape)!s:18}  {count * nbytes:17,}"
        )
    lines += [f"alias {name}: same as {target}" for name, target in plan.aliases.items()]
    lines += dict.fromkeys(f"skip {pattern(name)}: {why}" for name, why in plan.skips.items())
    return "\n".join(lines)
