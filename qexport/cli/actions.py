"""What each command does. Each imports only what it needs, since ModelOpt takes seconds."""

import collections
import dataclasses
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import qexport
from qexport.arguments import check_timeout
from qexport.cli.flags import in_flags
from qexport.cli.terminal import Outcome, Terminal
from qexport.errors import InputError
from qexport.wire import checkpoint
from qexport.wire.bucket import DEFAULT_BUCKET_SIZE
from qexport.wire.plan import Plan
from qexport.wire.saved_files import HashChecker
from qexport.wire.unquantized import unquantized_layers

logger = logging.getLogger(__name__)


def export(
    terminal: Terminal, out: Path, layout: str | None, keep_attrs: bool, **model_options: Any
) -> Outcome:
    checkpoint.require_replaceable(out)
    if os.path.isdir(name := model_options["model"]) and out.is_dir() and out.samefile(name):
        raise InputError(f"{out} is the model itself, which would be lost. Name another folder.")
    checkpoint.require_intact(Path(name))
    with terminal.stage("Starting"):
        from qexport.cli import quantizing

    model = quantizing.quantized(terminal, layout=layout, **model_options)
    with terminal.stage("Writing"):
        result = quantizing.export_of(model, layout, keep_attrs)
        _check_dtype(result.plan, model_options["dtype"])
        result.save(out)
    return Outcome(
        f"{result.plan.summary()}\nSaved to {out}", _totals(result.plan) | {"out": str(out)}
    )


def plan(
    terminal: Terminal,
    model: str,
    layout: str | None,
    keep_attrs: bool,
    every_tensor: bool,
    **options: str | None,
) -> Outcome:
    with terminal.stage("Planning"):
        if _is_saved(model) and keep_attrs and not (layout or any(options.values())):
            found = checkpoint.read_plan(Path(model))
        else:
            from qexport.cli import quantizing

            outline = quantizing.outlined(model, layout, **options)
            found = quantizing.export_of(outline, layout, keep_attrs).plan
    _check_dtype(found, options["dtype"])
    shown = dataclasses.replace(found, skips={it: in_flags(why) for it, why in found.skips.items()})
    data = json.loads(found.to_json()) | {"unquantized": unquantized_layers(found)}
    return Outcome(str(shown) if every_tensor else _by_pattern(shown), data)


def send(
    terminal: Terminal,
    checkpoint: str,
    like: str | None,
    engine: str,
    url: list[str],
    version: int | None,
    timeout: float,
    bucket_size: int | None,
    **options: Any,
) -> Outcome:
    source, size = _opened(terminal, checkpoint, like), bucket_size or DEFAULT_BUCKET_SIZE
    with (
        terminal.stage("Sending"),
        qexport.connect(engine, url, timeout=min(timeout, 60), **options) as connection,
    ):
        report = source.send(connection, bucket_size=size, timeout=timeout, version=version)
    return Outcome(in_flags(str(report)), dataclasses.asdict(report))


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

    given = [name for name, value in model_options.items() if value and name != "device"]
    if model is None and given:
        raise InputError(f"--{given[0]} describes a model. Name it with --model.")
    check_timeout(timeout)
    with terminal.stage("Reading"):
        # A file that has changed is reported with the rest, which may say which tensor has.
        saved, report = open_saved(export, hashed=False), None
        collections.deque(saved.buckets(), maxlen=0)
        checker = HashChecker(export)
        changed = [*checker.changed(weights=True), *checker.changed(weights=False)]
    files = "".join(f"\n{name} is missing, or is not as it was saved." for name in changed)
    totals = _totals(saved.plan) | {"changed_files": changed}
    if model is not None:
        from qexport.cli import quantizing

        layout, dtype = saved.plan.layout, saved.plan.dtype
        trainer = quantizing.quantized(terminal, model, layout, dtype=dtype, **model_options)
        with terminal.stage("Comparing"):
            report = verify_saved(export, trainer.model, trainer.like)
    if url:
        options: dict[str, Any] = {"transport": transport, "directory": directory}
        with (
            terminal.stage("Reading the engine"),
            qexport.connect(engine, url, timeout=min(timeout, 60), **options) as connection,
        ):
            report = verify_engine(saved, connection, timeout, report)
    if report is None:
        text = "Every tensor is there, as planned and finite. --model compares their values too."
        text = f"{saved.plan.summary()}\n{text}{files}"
        return Outcome(text, totals | {"ok": not changed}, not changed)
    checks: tuple[Any, ...] = (*report.layers, *report.activations)
    data = {
        "ok": report.ok and not changed,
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
    return Outcome(in_flags(str(report)) + files, totals | data, report.ok and not changed)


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


def _check_dtype(plan: Plan, asked: str | None) -> None:
    if asked not in (None, plan.dtype):
        logger.warning(
            "The export is in %s, as the quantized checkpoint is, and not in %s. For that, name"
            " the checkpoint with --recipe, and leave --like out.",
            plan.dtype,
            asked,
        )


def _is_saved(name: str) -> bool:
    return os.path.isfile(Path(name, checkpoint.PLAN_FILE))


def _opened(terminal: Terminal, name: str, like: str | None) -> Any:
    """A saved export or a quantized checkpoint as it is. Any other model goes folded, or `like`."""
    if _is_saved(name) and like is None:
        from qexport.export.saved import open_saved

        return open_saved(Path(name))
    from qexport.cli import quantizing

    checkpoint.require_intact(Path(name))
    return quantizing.export_of(quantizing.quantized(terminal, name, like=like))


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
