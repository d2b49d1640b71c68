"""What a check is given, and what it finds. Importing this file loads nothing heavy."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

Status = Literal["passed", "warning", "failed", "not run"]

_WIDTH = 100


class DoctorOptions(NamedTuple):
    """The command's. `device` is `None` for the GPU, if there is one."""

    device: str | None = None
    recipe: str | None = None
    engine: str = "vllm"
    transport: str = "auto"
    directory: str | None = None
    timeout: float = 600.0


class CheckResult(NamedTuple):
    """After a warning, updates are still exact, but slower or untested."""

    status: Status
    detail: str
    remedy: str = ""


def passed(detail: str) -> CheckResult:
    return CheckResult("passed", detail)


def warning(detail: str, remedy: str) -> CheckResult:
    return CheckResult("warning", detail, remedy)


def failed(detail: str, remedy: str) -> CheckResult:
    return CheckResult("failed", detail, remedy)


def not_run(why: str, remedy: str = "") -> CheckResult:
    return CheckResult("not run", why, remedy)


def sentence(text: object) -> str:
    """An error's message on one line, with one full stop."""
    return " ".join(str(text).split()).rstrip(".") + "."


def describe(findings: Sequence[tuple[str, CheckResult]]) -> str:
    lines = []
    for name, (status, detail, remedy) in findings:
        lines += _wrapped(status.upper() if status == "failed" else status, f"{name}: {detail}")
        lines += _wrapped("", f"Remedy: {remedy}") if remedy else []
    counts = Counter(finding.status for _, finding in findings)
    totals = (
        f"{counts['passed']} passed, {counts['warning']} with a warning,"
        f" {counts['failed']} failed, {counts['not run']} not run."
    )
    return "\n".join([*lines, "", totals])


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"{label:9}",
        subsequent_indent=" " * 9,
        break_long_words=False,
        break_on_hyphens=False,
    )
