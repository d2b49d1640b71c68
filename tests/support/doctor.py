"""Running doctor's checks in tests, and checks that go wrong. It imports nothing heavy."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from qexport.doctor.checks import checks_for, run_here
from qexport.doctor.findings import DoctorOptions, passed


def finding(name, url=None, **options):
    """In this process, where a test can plant a fault. An engine's checks go by their function."""
    options = DoctorOptions(**options)
    checks = checks_for(options, [url] if url else [])
    check = next(it for it in checks if name in (it.name, it.function.removeprefix(".")))
    found = run_here(check, options)
    assert found.remedy or found.status not in ("failed", "warning"), found
    return found


def passes(options):
    print("A library prints this.")
    return passed(str(os.getpid()))


def raises(options):
    raise RuntimeError("CUDA error:\n an illegal address")


def crashes(options):
    print("Last words", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def interrupts(options):
    os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(300)


def hangs(options, file):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Path(file).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '300']).pid}")
    time.sleep(300)
