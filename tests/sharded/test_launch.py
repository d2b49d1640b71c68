"""Ranks that `torchrun` starts, whose store is the launcher's. This file is also their script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import qexport
from tests.support.models import tiny
from tests.support.ports import free_port
from tests.support.ranks_checks import Recorder, assert_same_tensors


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_an_update_fails_and_then_succeeds(backend):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    port = free_port()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [*launcher, *address, "-m", "tests.sharded.test_launch", backend],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("sent version 1") == 2


def main(backend):
    device = "cpu" if backend == "gloo" else f"cuda:{os.environ['LOCAL_RANK']}"
    if backend == "nccl":
        torch.cuda.set_device(device)
    model = qexport.quantize(tiny().to(device), "int4_w4a16")
    expected = dict(qexport.export_for_rollout(model, layout="compressed-tensors"))
    dist.init_process_group(backend)
    export = qexport.export_for_rollout(fully_shard(model), layout="compressed-tensors")
    sender = Recorder(send2=lambda: 1 / 0) if dist.get_rank() == 0 else None
    with pytest.raises(qexport.TransferError, match="bucket 2: ZeroDivisionError"):
        export.send(sender, bucket_size=100_000)
    print(f"sent version {export.send(sender).version}")
    if sender is not None:
        assert_same_tensors(sender.tensors, expected)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
