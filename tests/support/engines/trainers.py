"""Trainers in processes of their own, to be held at a step, frozen or killed."""

import contextlib
import multiprocessing
import os
import signal
import threading

import psutil
import torch

from tests.support.engines.proxy import Proxy

FORK = multiprocessing.get_context("fork")


class TrainerProcess:
    """Runs `work()` in a fork. As a context manager, it is killed at the end."""

    def __init__(self, work):
        self._outcome, theirs = FORK.Pipe(duplex=False)

        def run():
            torch.set_num_threads(1)
            try:
                work()
            except Exception as error:
                theirs.send("\n".join([str(error), *getattr(error, "__notes__", ())]))
            else:
                theirs.send("committed")

        self._process = FORK.Process(target=run)
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def outcome(self):
        """Its error, or "committed"."""
        assert self._outcome.poll(120)
        return self._outcome.recv()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        while psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
            os.sched_yield()

    def wake(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()


@contextlib.contextmanager
def held_at(stage, url, send):
    """A trainer in `send(its own proxy's URL)`, which is answered at `stage` once `go` is set."""
    reached, go = threading.Event(), threading.Event()

    def hold(request):
        reply = request.forward()
        reached.set()
        go.wait(120)
        return reply

    with Proxy(url) as proxy:
        proxy.at(stage, hold)
        with TrainerProcess(lambda: send(proxy.url)) as trainer:
            try:
                assert reached.wait(120)
                yield trainer, go, proxy
            finally:
                go.set()
