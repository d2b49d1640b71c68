"""Steps that have no command elsewhere: `python -m benchmarks.gpu_check.tasks NAME ARGUMENT`."""

import os
import platform
import shutil
import subprocess
import sys


def machine(device):
    import torch

    print(f"- Python {platform.python_version()}, torch {torch.__version__}")
    print(f"- {os.cpu_count()} CPU cores, {platform.platform()}")
    if device == "cpu":
        return
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To try the command without one, pass --device simulated.")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(f"- {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        driver = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        print(f"- Driver {driver.strip()}, CUDA {torch.version.cuda}")


def build(loader):
    import qexport  # noqa: F401, I001  (before ModelOpt, which torch 2.16 cannot import by itself)
    from modelopt.torch.quantization import extensions

    getattr(extensions, loader)(raise_if_failed=True)


if __name__ == "__main__":
    {"machine": machine, "build": build}[sys.argv[1]](sys.argv[2])
