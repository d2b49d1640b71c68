"""Ranks over gloo or NCCL, forked where they can be so that they skip the slow imports."""

import datetime
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.cuda import simulator


def _main(rank, size, work, backend, timeout, may_die, folder, listener):
    gc.freeze()  # or a collection would copy every page that holds one of the parent's objects
    stack = (folder / f"rank{rank}.stack").open("w")
    faulthandler.register(signal.SIGUSR1, stack)
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        if "nccl" in backend:
            torch.cuda.set_device(rank)
        wait = datetime.timedelta(seconds=timeout)
        port, descriptor = listener.getsockname()[1], listener.detach()
        if rank:
            os.close(descriptor)
        store = dist.TCPStore(
            "127.0.0.1",
            port,
            size,
            rank == 0,
            wait,
            master_listen_fd=None if rank else descriptor,
        )
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=wait)
        torch.save(work(), folder / f"{rank}.result")
        store.set(f"finished/{rank}", "yes")
        store.wait([f"finished/{other}" for other in range(size) if other not in may_die])
        store.set(f"leaving/{rank}", "yes")
        if rank == 0:  # it hosts the store
            store.wait([f"leaving/{other}" for other in range(size) if other not in may_die])
    except BaseException:
        (folder / f"{time.time_ns()}-rank{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


def run_ranks(size, work, *, backend="gloo", timeout=300, may_die=()):
    """Call `work()` on each of `size` ranks, and return what each returned.

    Raises with the traceback of the first rank that raised. The ranks in `may_die` may exit early.
    `timeout` is there to end a hang, and the error then has each rank's stack.

    With NCCL each rank has a GPU. Real CUDA does not survive a fork, so `work` must then pickle.
    """
    method = "fork"
    if "nccl" in backend:
        if torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        pickle.dumps(work)  # on the simulator too
        method = "fork" if simulator.installed() else "spawn"
    context = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + timeout
        with socket.create_server(("127.0.0.1", 0)) as listener:
            shared = size, work, backend, timeout, may_die, folder, listener
            ranks = [context.Process(target=_main, args=(r, *shared)) for r in range(size)]
            for process in ranks:
                process.start()
        try:
            while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
                if any(process.exitcode and r not in may_die for r, process in enumerate(ranks)):
                    break
                time.sleep(0.02)
            codes = [process.exitcode for process in ranks]
            if time.monotonic() >= deadline:
                for process in filter(context.Process.is_alive, ranks):
                    os.kill(process.pid, signal.SIGUSR1)
                time.sleep(1)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if failures := sorted(folder.glob("*.error")):
            raise AssertionError(f"{failures[0].stem.partition('-')[2]}: {failures[0].read_text()}")
        if any(code != 0 for rank, code in enumerate(codes) if rank not in may_die):
            stacks = "".join(
                f"\n{it.stem}: {it.read_text()}" for it in sorted(folder.glob("*.stack"))
            )
            raise AssertionError(f"The ranks ended with {codes} (None: still running).{stacks}")
        results = [folder / f"{rank}.result" for rank in range(size)]
        return [torch.load(path, weights_only=False) if path.exists() else None for path in results]
