"""Checks of the libraries and the device. Either may be missing or broken, so none is assumed."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import platform
import shutil
from typing import TYPE_CHECKING

from qexport.doctor.findings import CheckResult, DoctorOptions, failed, passed, warning

if TYPE_CHECKING:
    import torch

# By module, the distribution to install.
_BOTH_SIDES = {
    name: name for name in ("torch", "numpy", "packaging", "pydantic", "xxhash", "zstandard")
}
_TRAINER = {"modelopt": "nvidia-modelopt", "transformers": "transformers"}
_ALSO_SHOWN = ("vllm", "sglang")


def versions(options: DoctorOptions) -> CheckResult:
    if missing := _missing(_BOTH_SIDES):
        return failed(f"Not installed: {', '.join(missing)}.", f"pip install {' '.join(missing)}")
    from qexport.compat.releases import TESTED, installed

    names = ("qexport", *(it.distribution for it in TESTED.values()), *_ALSO_SHOWN)
    found = {name: version for name in names if (version := _version(name))}
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    detail = f"Python {platform.python_version()}, {listed}."
    absent = _missing(_TRAINER)
    # An engine's worker uses none of the others.
    judged = {"torch": TESTED["torch"]} if absent else TESTED
    findings = []
    for module, (name, oldest, newest) in judged.items():
        first, last = (".".join(map(str, each)) for each in (oldest, newest))
        if installed(module) < oldest:
            # An optional library matters only to the jobs that use it.
            kind = failed if module in ("torch", "numba", *_TRAINER) else warning
            findings.append(kind(f"{name} is older than {first}.", f"Install '{name}>={first}'."))
        elif installed(module) > newest:
            remedy = f"Run verify() on an export, or install '{name}=={last}.*'."
            findings.append(warning(f"{name} is newer than {last}, the last tested.", remedy))
    if absent:
        cause = f"Without {' and '.join(absent)}, this environment can serve but not train."
        remedy = f"For a trainer: pip install {' '.join(absent)}"
        findings.append((failed if options.recipe else warning)(cause, remedy))
    if not any(it.status == "failed" for it in findings):
        for module in (*_BOTH_SIDES, *(() if absent else ("modelopt.torch.quantization",))):
            importlib.import_module(module)
    return _joined(detail, findings)


def device(options: DoctorOptions) -> CheckResult:
    import torch

    chosen = chosen_device(options)
    if chosen.type != "cuda":
        detail = f"{chosen}."
        if options.device is not None or torch.cuda.is_available():
            return passed(detail)
        if not shutil.which("nvidia-smi"):
            return passed(f"{detail} There is no GPU.")
        if torch.version.cuda is None:
            cause = "This host has NVIDIA's driver, and torch was built without CUDA."
            return warning(f"{detail} {cause}", "Install a CUDA build of torch.")
        return failed(
            f"torch, built for CUDA {torch.version.cuda}, finds no GPU.",
            "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a CUDA version no older than"
            " torch's. To check the CPU instead, pass --device cpu.",
        )
    torch.ones(8, device=chosen).sum().item()  # a torch without code for this GPU raises here
    major, minor = torch.cuda.get_device_capability(chosen)
    free, total = (nbytes / 2**30 for nbytes in torch.cuda.mem_get_info(chosen))
    detail = (
        f"{chosen} of {torch.cuda.device_count()}, {torch.cuda.get_device_name(chosen)},"
        f" sm_{major}{minor}, CUDA {torch.version.cuda}, {free:.1f} of {total:.1f} GiB free."
    )
    if _missing({"triton": "triton"}):
        cause = "Without Triton, qexport encodes in plain torch, which is slower."
        return warning(f"{detail} {cause}", "pip install 'qexport[triton]'")
    return passed(detail)


def chosen_device(options: DoctorOptions) -> "torch.device":
    import torch

    from qexport.arguments import usable_device

    return usable_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def why_no_trainer() -> str | None:
    missing = _missing(_TRAINER)
    return f"It needs {' and '.join(missing)}." if missing else None


def _missing(distributions: dict[str, str]) -> list[str]:
    return [name for module, name in distributions.items() if not importlib.util.find_spec(module)]


def _version(distribution: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return None


def _joined(detail: str, findings: list[CheckResult]) -> CheckResult:
    if not findings:
        return passed(detail)
    kind = failed if any(it.status == "failed" for it in findings) else warning
    detail = " ".join([detail, *(it.detail for it in findings)])
    return kind(detail, " ".join(it.remedy for it in findings))
