"""Gloo ranks, forked so that they skip the slow imports."""

import datetime
import faulthandler
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist


def run_ranks(size, work, *, timeout=300, may_die=()):
    """Call `work()` on each of `size` ranks, and return what each returned.

    Raises with the traceback of the first rank that raised. The ranks in `may_die` may exit early.
    `timeout` is there to end a hang, and the error then has each rank's stack.
    """

    def main(rank, folder, listener):
        stack = (folder / f"rank{rank}.stack").open("w")
        faulthandler.register(signal.SIGUSR1, stack)
        try:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.set_num_threads(1)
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
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=wait)
            torch.save(work(), folder / f"{rank}.result")
            store.set(f"finished/{rank}", "yes")
            store.wait([f"finished/{other}" for other in range(size) if other not in may_die])
            store.set(f"leaving/{rank}", "yes")
            if rank == 0:  # it hosts the store
                store.wait([f"leaving/{other}" for other in range(size) if other not in may_die])
        except BaseException:
            (folder / f"{time.time_ns()}-rank{rank}.error").write_text(traceback.format_exc())
            os._exit(1)

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + timeout
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ranks = [fork.Process(target=main, args=(r, folder, listener)) for r in range(size)]
            for process in ranks:
                process.start()
        try:
            while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
                if any(process.exitcode and r not in may_die for r, process in enumerate(ranks)):
                    break
                time.sleep(0.02)
            codes = [process.exitcode for process in ranks]
            if time.monotonic() >= deadline:
                for process in filter(fork.Process.is_alive, ranks):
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
