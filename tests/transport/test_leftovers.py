"""Trainers that are killed at every step of an update leave nothing that piles up."""

import itertools
import json
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

import psutil
import pytest

import qexport
from tests.support.engines.namespaces import Serving, constant, isolated, tmpfs
from tests.support.engines.workers import Workers

BUCKET = 1 << 16
FORK = multiprocessing.get_context("fork")


def serve(listener):
    engine = Serving(2)
    while True:
        with listener.accept() as connection:
            text = connection.recv()
            connection.send(engine.collective_rpc("", [text]) if text else engine.values())


class Remote(Workers):
    """Its process is killed once the engine has answered the `count`th message with that `op`."""

    is_remote = True

    def __init__(self, address, op=None, count=1, *, with_children=False):
        self.version, self._address = "default", address
        self._op, self._count, self._with_children = op, count, with_children

    def ask(self, text):
        with Client(self._address) as connection:
            connection.send(text)
            return connection.recv()

    def collective_rpc(self, method, args):
        replies = self.ask(args[0])
        self._count -= json.loads(args[0])["op"] == self._op
        if not self._count:
            for child in psutil.Process().children() if self._with_children else ():
                child.kill()  # as a scheduler ends a job
            os.kill(os.getpid(), signal.SIGKILL)
        return replies


def train(engine, options, updates=1, delta=False):
    with qexport.connect("vllm", engine, **options) as sender:
        for value in range(updates):
            constant(value, *[BUCKET] * 3).send(sender, bucket_size=BUCKET, delta=delta)


def held(pid, *folders):
    process, maps = psutil.Process(pid), Path(f"/proc/{pid}/maps").read_text()
    files = [path.stat() for folder in folders for path in folder.rglob("*")]
    return {
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "children": len(process.children()),
        "mappings": maps.count("/qexport-"),
        "files": len(files),
        "blocks": sum(each.st_blocks for each in files),
    }


@pytest.mark.parametrize("rounds", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("transport", ["shared-memory", "directory", "broadcast"])
@isolated(seconds=600)
def test_killed_trainers_leave_nothing_that_piles_up(transport, rounds, tmp_path):
    folders = tmpfs("/dev/shm", 1 << 26), tmpfs(tmp_path, 1 << 26)
    options = {"transport": transport, "directory": tmp_path if transport == "directory" else None}
    listener = Listener("\0engine")
    engine = FORK.Process(target=serve, args=(listener,))
    engine.start()

    def run(remote, code, **how):
        trainer = FORK.Process(target=train, args=(remote, options), kwargs=how)
        trainer.start()
        trainer.join()
        assert trainer.exitcode == code

    run(Remote(listener.address), 0, updates=2, delta=True)
    before = held(engine.pid, *folders)
    waiting = "load" if transport == "shared-memory" else "receive"
    first = "start" if rounds == 1 else "attach"  # a handshake's thread may linger for a while
    kills = [(first, 1, False), ("load", 2, False), (waiting, 2, True), ("finish", 1, True)]
    for number, (op, count, delta) in enumerate(itertools.chain(*[kills] * rounds)):
        remote = Remote(listener.address, op, count, with_children=number % 3 > 0)
        run(remote, -signal.SIGKILL, delta=delta)
    run(Remote(listener.address), 0, updates=15 * rounds if rounds > 1 else 2, delta=True)
    assert Remote(listener.address).ask("") == {15 * rounds - 1 if rounds > 1 else 1}

    deadline = time.monotonic() + 120  # threads and cleaners end in their own time
    while more := {
        k: (before[k], n) for k, n in held(engine.pid, *folders).items() if n > before[k]
    }:
        assert time.monotonic() < deadline, more
        time.sleep(0.05)
