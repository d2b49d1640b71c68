"""Checks on a tiny mixture of experts with random weights. They need a trainer's libraries."""

import functools
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch

import qexport
from qexport.doctor.findings import (
    CheckResult,
    DoctorOptions,
    failed,
    not_run,
    passed,
    sentence,
    warning,
)
from qexport.doctor.machine import chosen_device, why_no_trainer
from qexport.errors import InputError, UnsupportedError
from qexport.formats import FORMATS
from qexport.kernels import selfcheck

_PACKED = ("compressed-tensors", "modelopt")
_DEFAULT_RECIPE = "fp8_channel"
_TESTED_RELEASES = (
    "Install the releases of torch, Triton, Numba and ModelOpt that qexport was tested with, or"
    " choose another recipe. If they are those, report this with the output of --verbose."
)


def _for_trainers(check: Callable[..., CheckResult]) -> Callable[..., CheckResult]:
    @functools.wraps(check)
    def guarded(*arguments: Any) -> CheckResult:
        if why := why_no_trainer():
            return not_run(why)
        return check(*arguments)

    return guarded


@_for_trainers
def recipe(options: DoctorOptions) -> CheckResult:
    from qexport.training.loaders.recipes import load_recipe

    assert options.recipe is not None
    return passed(f"{load_recipe(options.recipe).name} is sound.")


@_for_trainers
def nvcc(options: DoctorOptions) -> CheckResult:
    if chosen_device(options).type != "cuda":
        return not_run("Only a GPU needs it.")
    from qexport.sources.extensions import missing_kernel

    try:
        formats = _formats(options.recipe) if options.recipe else set(FORMATS)
    except (InputError, UnsupportedError) as error:
        return not_run(f"The recipe does not suit the test model: {sentence(error)}")
    if problems := {name: why for name in sorted(formats) if (why := missing_kernel(name))}:
        detail = f"{', '.join(problems)} cannot be trained here."
        return (failed if options.recipe else warning)(
            detail, sentence(next(iter(problems.values())))
        )
    if not formats:
        return not_run("The recipe has none of qexport's formats.")
    return passed(f"ModelOpt has what it needs for {', '.join(sorted(formats))}.")


@_for_trainers
def kernels(options: DoctorOptions, recipe: str) -> CheckResult:
    """`verify` compares with ModelOpt. A failed self-check shows only as a Python warning."""
    device = chosen_device(options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = _quantized(recipe, device)
        except (InputError, UnsupportedError) as error:
            return not_run(f"The test model cannot be quantized so: {sentence(error)}")
        exports = _exports(model)
        reports = {layout: export.verify() for layout, export in exports.items()}
    for layout, report in reports.items():
        checks: tuple[Any, ...] = (*report.layers, *report.activations)
        if wrong := next((it for it in checks if not it.ok), None):
            return failed(f"In {layout}, {wrong.name}: {wrong.problem}.", _TESTED_RELEASES)
    if said := [str(it.message) for it in caught if "qexport's kernel" in str(it.message)]:
        if all(selfcheck.NO_FUSED_KERNEL in each for each in said):
            return warning(
                said[0], "For the fused kernel, train on compute capability 8.9 or later."
            )
        return failed(said[0], _TESTED_RELEASES)
    schemes, folded = exports["folded"].plan.schemes, reports["folded"]
    references = {it.reference for it in folded.layers if it.name in schemes}
    references |= {it.reference for it in folded.activations}
    layouts = " and ".join(reports)
    if references == {"modelopt"}:
        return passed(f"Equal to ModelOpt's on {device}, in {layouts}.")
    if references and references <= {"modelopt", "definition"}:
        return not_run(f"ModelOpt's cannot run on {device}. Ours equal the format's definition.")
    return not_run("No independent reference runs for some of this recipe's quantizers.")


@_for_trainers
def update(options: DoctorOptions) -> CheckResult:
    device, recipe = chosen_device(options), options.recipe or _DEFAULT_RECIPE
    try:
        model = _quantized(recipe, device)
    except (InputError, UnsupportedError) as error:
        return not_run(f"The test model cannot be quantized so: {sentence(error)}")
    *_, export = _exports(model).values()
    with tempfile.TemporaryDirectory(prefix="qexport-doctor-") as folder:
        engine = qexport.LocalEngine(export.save(folder), device=device)
        optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.1), _tokens(device)
        model.train()(tokens, labels=tokens).loss.backward()
        optimizer.step()
        report = export.send(engine)
        found = export.verify(engine)
    if not found.ok:
        detail = f"After an update, {found.first_difference} differs from the trainer's."
        return failed(detail, _TESTED_RELEASES)
    return passed(
        f"A tiny model took a step in {recipe} on {device}, and a LocalEngine holds its weights"
        f" after {report.bytes_sent:,} bytes in {export.plan.layout}."
    )


def _tiny(device: torch.device) -> Any:
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=128,
        moe_intermediate_size=128,
        num_experts=2,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=128,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to(device).eval()


def _tokens(device: torch.device) -> torch.Tensor:
    return torch.arange(3, 19, device=device)[None]


def _quantized(recipe: str, device: torch.device) -> Any:
    return qexport.quantize(_tiny(device), recipe, calibration=[_tokens(device)])


def _exports(model: Any) -> dict[str, "qexport.Export"]:
    """Folded, and in the first packed layout that holds the recipe."""
    exports = {"folded": qexport.export_for_rollout(model)}
    for layout in _PACKED:
        try:
            return exports | {layout: qexport.export_for_rollout(model, layout=layout)}
        except UnsupportedError:
            continue
    return exports


def _formats(recipe: str) -> set[str]:
    from qexport.training.quantize import quantize_on_meta

    plan = qexport.export_for_rollout(quantize_on_meta(_tiny(torch.device("meta")), recipe)).plan
    schemes = (*plan.schemes.values(), *(it.scheme for it in plan.activations.values()))
    return {scheme.format for scheme in schemes if scheme}
