"""What a machine with a usual torch image lacks, as wheels to carry to one without a network."""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REQUIREMENTS = (
    "nvidia-modelopt",
    "omegaconf>=2.4",  # earlier releases need ANTLR
    "pulp<4",
    "pydantic",
    "zstandard",
    "megatron-core",
    "compressed-tensors",
    "loguru",
    "torchao",
)
_WITH_DEPENDENCIES = ("pydantic",)  # it pins its core; the others would bring torch
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(28, 16, -1)]


def gather(folder, python, constraints, more):
    """Replaces the wheels in `folder`, for x86-64 Linux. Returns pip's exit status."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += [f"--platform={name}" for name in (*_PLATFORMS, "manylinux2014_x86_64")]
    download += [f"--python-version={python}", "--implementation=cp", f"--constraint={constraints}"]
    with tempfile.TemporaryDirectory() as new:
        for names in (("--no-deps", *REQUIREMENTS, *more), _WITH_DEPENDENCIES):
            if code := subprocess.call([*download, f"--dest={new}", *names]):
                return code
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):  # pip refuses two releases of one project
            old.unlink()
        for wheel in Path(new).iterdir():
            shutil.move(wheel, folder)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} has {len(sizes)} wheels for Python {python}, {sum(sizes) / 2**20:.1f} MiB.")
    return 0


def needed(folder):
    """The wheels whose release is not the installed one, by their project's name."""
    found = {}
    for wheel in sorted(folder.glob("*.whl")):
        name, release, *_ = wheel.name.split("-")
        if installed(name) != release:
            found[name.replace("_", "-").lower()] = wheel
    return found


def installed(name):
    """Its release, without a build's label, or `None`."""
    try:
        return importlib.metadata.version(name).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None
