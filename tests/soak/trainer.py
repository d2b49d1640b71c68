"""A trainer in a process of its own, which can be killed, frozen and interrupted."""

import contextlib
import gc
import multiprocessing.connection
import os
import signal
import time
import traceback
from typing import Any, NamedTuple
from unittest import mock

import qexport
from tests.soak.policy import Policy

BUCKET_SIZE = 300_000
DEAD = "The trainer is dead."

# Forked from a process that has done the imports, a successor is up within a second.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "qexport.training.quantize", "qexport.export.export"])


class Outcome(NamedTuple):
    """`ended` is by `time.monotonic`, which the processes of one host share."""

    result: Any
    error: str | None
    ended: float


class Trainer:
    def __init__(self, base, engine, url, **options):
        self.options = options
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        self.call("connect", base, engine, url, **options)

    def start(self, method, *args, **kwargs):
        self._pipe.send((method, args, kwargs))

    def wait(self, seconds):
        """`None` while it is still at work."""
        # A process that the trainer started may hold the pipe open after its death.
        ready = multiprocessing.connection.wait([self._pipe, self._process.sentinel], seconds)
        if self._pipe in ready:
            with contextlib.suppress(EOFError, ConnectionError):
                return self._pipe.recv()
        return Outcome(None, DEAD, time.monotonic()) if ready else None

    def call(self, method, *args, **kwargs):
        self.start(method, *args, **kwargs)
        outcome = self.wait(300)
        assert outcome is not None, f"The trainer hangs in {method}."
        assert outcome.error is None, outcome.error
        return outcome.result

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


class _Job:
    """What a user's training script does."""

    def connect(self, base, engine, url, **options):
        self._policy = Policy(base)
        self._export = qexport.export_for_rollout(self._policy.model)
        self._engine = qexport.connect(engine, url, **options)

    def send(self, version, **options):
        self._policy.become(version)
        with _interruptible():
            report = self._export.send(
                self._engine, version=version, bucket_size=BUCKET_SIZE, **options
            )
        return report.paused_seconds

    def send_slowly(self, version, **options):
        """It lives, and keeps the engine for longer than a rival watches."""
        commit = self._engine.commit
        with mock.patch.object(
            self._engine, "commit", side_effect=lambda: time.sleep(4) or commit()
        ):
            return self.send(version, **options)

    def sample(self, prompt):
        rollouts = qexport.sample(self._engine, [prompt], max_tokens=8, timeout=120)
        return rollouts.rows()[0], rollouts.versions[0]

    def collect(self):
        gc.collect()

    def close(self):
        self._engine.close()


@contextlib.contextmanager
def _interruptible():
    """A Ctrl-C that comes too late for the send must not end the trainer."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _serve(pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    job = _Job()
    while True:
        method, args, kwargs = pipe.recv()
        try:
            outcome = Outcome(getattr(job, method)(*args, **kwargs), None, time.monotonic())
        except (qexport.QExportError, KeyboardInterrupt) as error:
            text = "".join(traceback.format_exception_only(error))
            outcome = Outcome(None, text, time.monotonic())
        pipe.send(outcome)
