"""A Python process that answers requests, a line of JSON each way, and that may crash or hang."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from qexport.errors import TransferError

_GRACE = 3.0


class ChildError(TransferError):
    """The process has crashed, or has been ended because it did not answer."""


class Child:
    """Runs `python -m module`, which calls `serve`.

    Args:
        verbose: What it prints goes to standard error.
        own_group: Whatever it starts is ended with it.
    """

    def __init__(self, module: str, *, verbose: bool = False, own_group: bool = False) -> None:
        self._own_group = own_group
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (until `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else self._log,
            text=True,
            env={**os.environ, "PYTHONPATH": _python_path()},
            start_new_session=own_group,
        )
        assert self._process.stdout is not None
        self._answers = _lines_of(self._process.stdout)

    def ask(self, request: Any, timeout: float) -> Any:
        with contextlib.suppress(BrokenPipeError):  # the end of its answers says so too
            print(json.dumps(request), file=self._process.stdin, flush=True)
        try:
            line = self._answers.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            self.close(interrupt=True)
            raise ChildError(f"It did not finish within {timeout:g} s.") from None
        if line is None:
            raise ChildError(self._how_it_ended())
        return json.loads(line)

    def close(self, *, interrupt: bool = False) -> None:
        """It is asked first. Killed at once, a build of an extension would leave its lock."""
        if self._log.closed:
            return
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        if interrupt:
            self._signal(signal.SIGINT)
        self._wait()
        self._signal(signal.SIGKILL)
        self._wait()
        self._log.close()

    def _how_it_ended(self) -> str:
        self._wait()
        code = self._process.returncode or 0
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.close()
        how = f"was ended by signal {-code} ({signal.strsignal(abs(code))})" if code < 0 else ""
        said = f" It last printed: {last[:300]}" if last else ""
        return f"Its process {how or f'exited with status {code}'}.{said}"

    def _wait(self) -> None:
        # Bounded even after a kill, which a process inside a stuck driver outlives.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE)

    def _signal(self, number: int) -> None:
        if not self._own_group:
            self._process.send_signal(number)
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


def serve(answer: Callable[[Any], Any]) -> None:
    """Until the parent closes its end, or dies."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print

    def leave() -> None:
        time.sleep(_GRACE)
        os._exit(1)

    # Not `sys.stdin`, whose lock a thread must not hold when the interpreter exits.
    for line in iter(_lines_of(os.fdopen(os.dup(0)), leave).get, None):
        print(json.dumps(answer(json.loads(line))), file=answers, flush=True)


def _python_path() -> str:
    """So that it imports what this process does, after anything added for children alone."""
    own = [os.path.abspath(each) for each in sys.path]
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join([*(it for it in inherited if os.path.abspath(it) not in own), *own])


def _lines_of(
    pipe: IO[str], then: Callable[[], None] = lambda: None
) -> "queue.SimpleQueue[str | None]":
    """Its lines as they come, and `None` at its end."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def read() -> None:
        with pipe:
            for line in pipe:
                lines.put(line)
        lines.put(None)
        then()

    threading.Thread(target=read, name="qexport", daemon=True).start()
    return lines
