"""What `verify` reads from vLLM's CUDA branches."""

import json
import os
import subprocess

from tests.support.engines.processes import HERE, interpreter


def cuda_readings(folder, requests):
    (folder / "cases.json").write_text(json.dumps(requests))
    # Not forked from the other programs' parent, whose vLLM has chosen the CPU already.
    program = [interpreter("vllm"), HERE / "programs/cuda_readings.py"]
    done = subprocess.run(
        [*program, folder, folder / "cases.json"],
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (folder / "result").exists(), done.stderr[-12000:]
    return json.loads((folder / "result").read_text())
