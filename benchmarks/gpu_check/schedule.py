"""Runs commands in stages, all within one limit of time."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass

GRACE = 4.0
"""Seconds between the interrupt and the kill. pytest prints what it has, and a build unlocks."""

PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "failed", "timed out", "not run"


@dataclass(frozen=True)
class Step:
    """Attributes:
    markdown: It prints Markdown, and not plain text.
    why_not: If given, it is reported as not run.
    """

    name: str
    command: tuple[str, ...] = ()
    markdown: bool = False
    why_not: str = ""


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side.

    Attributes:
        most: The seconds after which they are ended.
        least: The seconds that earlier stages must leave to it. For an optional stage, those
            without which it does not start.
        essential: If it fails, no later stage runs.
    """

    steps: tuple[Step, ...]
    most: float
    least: float = 0.0
    optional: bool = False
    essential: bool = False


@dataclass(frozen=True)
class Result:
    """`counts`: that it did not pass makes the whole run fail."""

    step: Step
    status: str
    note: str = ""
    seconds: float = 0.0
    stdout: str = ""
    stderr: str = ""
    counts: bool = True


def run_stages(stages, end, environment, folder):
    """Yields each step's result, in order. No process outlives `end`, a `time.monotonic`."""
    stopped = ""
    for index, stage in enumerate(stages):
        later = [it for it in stages[index + 1 :] if not it.optional and _runnable(it)]
        left = end - time.monotonic() - GRACE - sum(it.least + GRACE for it in later)
        short = left < stage.least if stage.optional else left <= 0
        if why := stopped or (short and "no time was left"):
            counts = not stage.optional
            results = {it: Result(it, NOT_RUN, why, counts=counts) for it in _runnable(stage)}
        else:
            results, interrupted = _run(
                _runnable(stage), min(stage.most, left), environment, folder
            )
            failure = next((it for it in results.values() if it.status != PASSED), None)
            if interrupted:
                stopped = "the run was interrupted"
            elif stage.essential and failure:
                stopped = f'"{failure.step.name}" {failure.status}'
        for step in stage.steps:
            yield results.get(step) or Result(step, NOT_RUN, step.why_not, counts=False)


def _runnable(stage):
    return [step for step in stage.steps if not step.why_not]


def _run(steps, seconds, environment, folder):
    jobs, end = [], time.monotonic() + seconds
    ending, interrupted = (TIMED_OUT, f"after {seconds:.0f} s"), False
    try:
        for step in steps:
            jobs.append(_Job(step, environment, folder))
        _wait(jobs, end)
    except KeyboardInterrupt:
        ending, interrupted = (FAILED, "interrupted"), True
    finally:
        late = [job for job in jobs if not job.ended()]
        for job in late:
            job.signal(signal.SIGINT)
        with contextlib.suppress(KeyboardInterrupt):
            _wait(late, time.monotonic() + GRACE)
        for job in jobs:
            job.signal(signal.SIGKILL)  # also what a finished step has left running
    return {job.step: job.result(ending if job in late else None) for job in jobs}, interrupted


def _wait(jobs, end):
    while sum(not job.ended() for job in jobs) and time.monotonic() < end:
        time.sleep(0.02)


class _Job:
    """Its output goes to files, which no child of its can hold up as it could a pipe."""

    def __init__(self, step, environment, folder):
        self.step, self._started, self._seconds = step, time.monotonic(), None
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115  (until `result`)
        self._process = subprocess.Popen(
            step.command,
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
            env=environment,
            cwd=folder,
            start_new_session=True,
        )

    def ended(self):
        if self._seconds is None and self._process.poll() is not None:
            self._seconds = time.monotonic() - self._started
        return self._seconds is not None

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def result(self, ending):
        code, texts = self._process.poll(), []
        for file in self._files:
            with file:
                file.seek(0)
                texts.append(file.read().decode(errors="replace"))
        if ending is None:
            how = f"signal {-code}" if code < 0 else f"exit status {code}"
            ending = (FAILED, how) if code else (PASSED, "")
        return Result(self.step, *ending, self._seconds or time.monotonic() - self._started, *texts)
