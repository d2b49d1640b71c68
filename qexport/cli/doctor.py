"""The `doctor` command. Unlike the other actions, it must start where torch does not."""

import math
from pathlib import Path
from typing import Any

from qexport.cli.terminal import Outcome, Terminal
from qexport.doctor.checks import checks_for, run_checks
from qexport.doctor.findings import DoctorOptions, describe
from qexport.errors import InputError


def doctor(
    terminal: Terminal,
    engine: str | None,
    url: list[str] | None,
    directory: Path | None,
    transport: str,
    verbose: bool,
    **more: Any,
) -> Outcome:
    if not url and (engine or directory or transport != "auto"):
        raise InputError("--engine, --transport and --directory describe a server. Give its --url.")
    if url and not engine:
        raise InputError("Name the engine at that --url with --engine.")
    if not 0 < more["timeout"] < math.inf:
        raise InputError(f"--timeout must be a positive, finite number, not {more['timeout']}.")
    if directory is not None and transport == "auto":
        transport = "directory"
    if (transport == "directory") != (directory is not None):
        raise InputError("--directory and --transport directory go together.")
    folder = None if directory is None else str(directory)
    options = DoctorOptions(engine=engine or "", transport=transport, directory=folder, **more)
    checks = checks_for(options, url or ())
    findings = list(run_checks(checks, options, verbose=verbose, stage=terminal.stage))
    ok = all(finding.status != "failed" for _, finding in findings)
    rows = [{"name": name, **finding._asdict()} for name, finding in findings]
    return Outcome(describe(findings), {"ok": ok, "checks": rows}, ok)
