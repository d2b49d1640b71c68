"""Finds the engines' interpreters, and runs programs in them."""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
INSTALLED = Path(os.environ.get("QEXPORT_ENGINES") or HERE.parents[2] / ".engines").resolve()
LIBRARIES = INSTALLED / "vllm/others"
START_TIMEOUT = 400

_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_IMPORTS = {"vllm": ["vllm_imports"], "sglang": ["sglang_imports"]}


def interpreter(engine):
    """The Python that has this engine, or `None`."""
    if named := os.environ.get(f"QEXPORT_{engine.upper()}_PYTHON"):
        return Path(named).absolute()
    if torch.cuda.is_available() and importlib.util.find_spec(engine):
        return Path(sys.executable)
    folder = INSTALLED / engine
    return folder / "bin/python" if (folder / ".installed").is_file() else None


def on_test_bed(engine):
    python = interpreter(engine)
    return python is not None and python.parents[2] == INSTALLED


@functools.cache
def vllm_release():
    """Such as `(0, 35)`."""
    code = "import importlib.metadata as it; print(it.version('vllm'))"
    version = subprocess.check_output([interpreter("vllm"), "-c", code], text=True)
    return tuple(map(int, version.split(".")[:2]))


def why_missing(engine):
    """Why the engine cannot run here, or `None` if it can."""
    if interpreter(engine):
        return None
    cpu = Path("/proc/cpuinfo")
    if not cpu.is_file() or "avx2" not in cpu.read_text():
        return f"{engine} needs a GPU, or an x86-64 CPU with AVX2"
    return f"{engine} is not installed; run `make engines`"


@functools.cache
def _forker(engine):
    if reason := why_missing(engine):
        raise RuntimeError(reason)
    environment = {**os.environ, **_QUIET, "TESTBED_FORK": "1" * on_test_bed(engine)}
    forker = subprocess.Popen(
        [interpreter(engine), HERE / "forker.py", *_IMPORTS[engine]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        env=environment,
        start_new_session=True,
    )
    atexit.register(forker.communicate)
    return forker


class Process:
    """A module run as a program in an engine's environment, in a process group of its own."""

    def __init__(self, engine, *command, environment=None):
        self._forker = _forker(engine)
        self._folder = tempfile.TemporaryDirectory(prefix="engine-")
        self.folder = Path(self._folder.name)
        job = {
            "command": [str(word).replace("{folder}", str(self.folder)) for word in command],
            "log": str(self.folder / "log"),
            "environment": {
                name: value.replace("{folder}", str(self.folder))
                for name, value in (environment or {}).items()
            },
        }
        print(json.dumps(job), file=self._forker.stdin)
        reply = self._forker.stdout.readline()
        if not reply:
            raise RuntimeError(f"{engine} could not be imported")
        self.pid = int(reply)
        self._stopped = False

    @property
    def alive(self):
        return Path(f"/proc/{self.pid}").exists()

    def log(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_until(self, ready, timeout=START_TIMEOUT):
        deadline = time.monotonic() + timeout
        while not ready():
            if (not self.alive or time.monotonic() > deadline) and not ready():
                raise RuntimeError(f"The engine did not get ready:\n{self.log()[-12000:]}")
            time.sleep(0.05)

    def members(self):
        """The ids of the process and its workers."""
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getsid(int(path.name)) == self.pid:
                    found.append(int(path.name))
        return sorted(found)

    def signal(self, number):
        for pid in self.members():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self):
        if not self._stopped:
            self._stopped = True
            segments = self._segments()
            self.signal(signal.SIGKILL)
            print(json.dumps({"stop": self.pid}), file=self._forker.stdin)
            for path in segments:
                Path(path).unlink(missing_ok=True)
            self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if isinstance(error, Exception) and not self._stopped:
            error.add_note(f"The engine's log ends:\n{self.log()[-12000:]}")
        self.stop()

    def _segments(self):
        """The engine's own shared memory, which it would leave behind when it is killed."""
        paths = set()
        for pid in self.members():
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
                paths |= {line.split()[-1] for line in lines if "/dev/shm/" in line}
        theirs = ("/dev/shm/qexport-", "/dev/shm/torch_")
        return [it for it in paths if it.startswith("/dev/shm/") and not it.startswith(theirs)]


def run_program(engine, program, *arguments):
    """The result of one of `programs/`, run in the engine's environment."""
    with Process(engine, program, "{folder}", *arguments) as process:
        process.wait_until((process.folder / "result").exists)
        return json.loads((process.folder / "result").read_text())
