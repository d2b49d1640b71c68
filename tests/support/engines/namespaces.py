"""Mounts and networks of a test's own, and an engine that stalls as vLLM does."""

import contextlib
import ctypes
import functools
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import qexport
from qexport.engines.vllm.control import LlmControl
from qexport.export.saved import export_of
from qexport.wire.plan import Plan, TensorSpec
from tests.support.engines.workers import Workers

_USER, _MOUNTS, _NETWORK = 0x10000000, 0x20000, 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def _set_up(command):
    """A machine that does not allow it skips the test."""
    program, *arguments = command.split()
    if not (found := shutil.which(program, path=_PATH)):
        pytest.skip(f"needs {program}")
    done = subprocess.run([found, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        pytest.skip(f"`{command}` fails here: {done.stderr.strip()}")


def _unshare(kinds):
    if _LIBC.unshare(kinds):
        pytest.skip(f"needs namespaces: {os.strerror(ctypes.get_errno())}")


@functools.cache
def _warm_up():
    """Or every fork would import what a send needs."""
    with qexport.connect("vllm", Workers()) as sender:
        constant(0, 64).send(sender, delta=True)


def isolated(test=None, *, seconds=120):
    """Run the test in a fork, with mounts and a network of its own. It need undo nothing."""
    if test is None:
        return functools.partial(isolated, seconds=seconds)

    def inside(pipe, arguments):
        os.setsid()
        try:
            torch.set_num_threads(1)
            maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1"}
            maps["gid_map"] = f"0 {os.getgid()} 1"
            _unshare(_USER | _MOUNTS | _NETWORK)
            try:
                for name, text in maps.items():
                    Path("/proc/self", name).write_text(text)
            except OSError as error:
                pytest.skip(f"needs user namespaces: {error}")
            _set_up("ip link set lo up")
            test(**arguments)
            pipe.send(None)
        except pytest.skip.Exception as reason:
            pipe.send((pytest.skip, str(reason)))
        except BaseException:
            pipe.send((pytest.fail, traceback.format_exc()))

    @functools.wraps(test)
    def outside(**arguments):
        _warm_up()
        ours, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            try:
                inside(theirs, arguments)
            finally:
                try:
                    os.killpg(os.getpid(), signal.SIGKILL)  # even if pytest is gone by now
                finally:
                    os._exit(0)
        theirs.close()
        try:
            outcome = ours.recv() if ours.poll(seconds) else (pytest.fail, "It hangs.")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if outcome:
            outcome[0](outcome[1])

    return outside


def tmpfs(path, nbytes):
    _set_up(f"mount -t tmpfs -o size={nbytes} tmpfs {path}")
    return Path(path)


def ramfs(path):
    _set_up(f"mount -t ramfs ramfs {path}")
    return Path(path)


class Link:
    """Moves this thread to a second host. Threads and processes that it has started stay behind."""

    ENGINE, TRAINER, UNREACHABLE = "10.77.0.1", "10.77.0.2", "10.77.0.3"

    def __init__(self):
        self._left_behind = ThreadPoolExecutor(1)
        self._left_behind.submit(int).result()
        _unshare(_NETWORK)
        self._here = ThreadPoolExecutor(1)
        self._here.submit(int).result()
        self._on_engine(f"ip link add name engine type veth peer name trainer netns {os.getpid()}")
        self._on_engine(f"ip address add {self.ENGINE}/24 dev engine", "ip link set engine up")
        self._on_trainer(
            *(f"ip address add {it}/24 dev trainer" for it in (self.TRAINER, self.UNREACHABLE)),
            "ip link set trainer up",
            "ip link set lo up",
        )
        self._drop_packets(self.UNREACHABLE)

    def slow(self, bytes_per_second):
        rate = f"{8 * bytes_per_second}bit"
        self._on_trainer(f"tc qdisc replace dev trainer root tbf rate {rate} burst 16k latency 2s")

    def cut(self):
        """In silence, as a failed switch does."""
        self._drop_packets(self.TRAINER)

    def mend(self):
        self._on_engine(f"ip neighbour delete {self.TRAINER} dev engine")

    def on_engines_host(self, call, *arguments):
        return self._left_behind.submit(call, *arguments).result()

    def _drop_packets(self, address):
        self._on_engine(f"ip neighbour replace {address} lladdr 02:00:00:00:00:01 dev engine")

    def _on_engine(self, *commands):
        list(self._left_behind.map(_set_up, commands))

    def _on_trainer(self, *commands):
        list(self._here.map(_set_up, commands))


class Serving(Workers):
    """Each worker has one thread for messages and for clients. Use it in an `isolated` test only.

    Args:
        older: It answers as the first release's plugin did.

    Attributes:
        steps: Each message's `op`, and "pause" and "resume".
    """

    is_remote = True

    def __init__(self, workers=1, *, older=False):
        super().__init__(*[0] * workers)
        self.steps = []
        self._untold = ("leases", "receives", "seconds") if older else ("leases",)
        self._threads = [ThreadPoolExecutor(1) for _ in self.handlers]
        self.answer_a_client()
        LlmControl.pausable = True
        LlmControl.pause = lambda control: control._engine.steps.append("pause")
        LlmControl.resume = lambda control: control._engine.steps.append("resume")

    def answer_a_client(self):
        for thread in self._threads:
            thread.submit(int).result(30)

    def collective_rpc(self, method, args):
        message = json.loads(args[0])
        self.steps.append(message["op"])
        self.tamper(message)
        pairs = zip(self._threads, self.handlers, strict=True)
        asked = [thread.submit(handler.handle, json.dumps(message)) for thread, handler in pairs]
        return [{k: v for k, v in it.result().items() if k not in self._untold} for it in asked]

    def values(self):
        return {value for model in self.models for each in model.values() for value in each}


@contextlib.contextmanager
def client(ask):
    """Gives a list of the seconds that each answer took."""
    waits, done = [], threading.Event()

    def run():
        while not done.wait(0.01):
            started = time.perf_counter()
            ask()
            waits.append(time.perf_counter() - started)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield waits
    finally:
        done.set()
        thread.join()


def constant(value, *sizes, device="cpu"):
    """An export with a tensor of each number of bytes, all filled with `value`."""
    specs = [TensorSpec(f"w{i}", (n // 4,), "float32", "", f"w{i}", i) for i, n in enumerate(sizes)]
    plan = Plan("folded", True, "float32", {}, tuple(specs))
    return export_of(plan, lambda spec: torch.full(spec.shape, float(value), device=device))
