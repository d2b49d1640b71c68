"""Usage: forker.py MODULE...

Imports the modules once, and then forks a process for each line of JSON on its input. An engine
spends most of its start on imports.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import sys


def become(job):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.environ.update(job["environment"])
    if os.environ.get("TESTBED_EAGER"):  # an eager vLLM still compiles its sampler, for seconds
        importlib.import_module("torch").compiler.set_stance("force_eager")
    sys.argv = job["command"]
    runpy.run_module(sys.argv[0], run_name="__main__")


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.path[0] = os.path.join(sys.path[0], "programs")
    if os.environ.get("TESTBED_FORK"):
        # Engines spawn their workers for CUDA's sake, and each would import everything again.
        fork = multiprocessing.get_context("fork")
        multiprocessing.set_start_method("fork")
        multiprocessing.get_context = lambda method=None: fork
        multiprocessing.set_start_method = lambda method, force=False: None
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()  # or each of an engine's many collections would walk all of it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    children = []
    for line in sys.stdin:
        job = json.loads(line)
        if "stop" in job:
            children.remove(job["stop"])
        elif pid := os.fork():
            children.append(pid)
            print(pid, file=replies)
        else:
            replies.close()
            return become(job)
    for pid in children:  # the tests died without stopping them
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    return os._exit(0)


if __name__ == "__main__":
    main()
