"""What runs, in which order, and for how long."""

import os
import re
import sys

from benchmarks.gpu_check.schedule import Stage, Step

EXTENSIONS = {"integers": "get_cuda_ext", "FP8": "get_cuda_ext_fp8", "MX": "get_cuda_ext_mx"}
PEERS = ("torchao", "compressed-tensors")
_MOST_TEST_PROCESSES = 12  # each has a CUDA context


def stages(root, device, wheels, site, has, tests):
    """Args:
    device: "cuda", "simulated" or "cpu".
    wheels: To install into `site`.
    has: Whether a distribution is installed, or is among them.
    tests: pytest's arguments, in place of every file that has a GPU test.
    """
    real, torch_device = device == "cuda", "cpu" if device == "cpu" else "cuda"
    install = ("pip", "install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir")
    install += ("--quiet", "--disable-pip-version-check", f"--target={site}", *map(str, wheels))
    builds = (
        _step(
            f"ModelOpt's extension for {name}",
            *("benchmarks.gpu_check.tasks", "build", loader),
            why_not="" if real else "it needs a real GPU",
        )
        for name, loader in EXTENSIONS.items()
    )
    first = (
        _step("Machine", "benchmarks.gpu_check.tasks", "machine", torch_device, markdown=True),
        *([_step("Wheels", *install)] if wheels else []),
    )
    doctor = ("qexport", "doctor", f"--device={torch_device}", "--timeout=150")
    doctor += () if real else ("--recipe=fp8",)
    checks = (_step("qexport doctor", *doctor), _tests(root, device, has, tests))
    return [
        Stage(first, most=60, essential=True),
        Stage(tuple(builds), most=270, least=60),
        Stage(checks, most=270, least=120),
        *_benchmarks(device, torch_device, has),
    ]


def _tests(root, device, has, chosen):
    # Only these files, since others import libraries that no GPU test needs.
    files = chosen or [
        str(path.relative_to(root))
        for path in sorted(root.glob("tests/**/test_*.py"))
        if re.search(r"\bmark\.gpu\b", path.read_text())
    ]
    options = ["-q", "-rfEs", "--tb=short", "--color=no", "--disable-warnings", "--durations=5"]
    options += ["--continue-on-collection-errors", "-m", "gpu and not slow"]
    processes = min(_MOST_TEST_PROCESSES, (os.cpu_count() or 1) - 2)
    if device == "simulated":
        options.append("--simulate-gpu")
    elif processes > 1 and has("pytest-xdist"):
        options += [f"--numprocesses={processes}", "--dist=worksteal"]
    why_not = "they need a GPU, or the simulator" if device == "cpu" else ""
    return _step("GPU tests", "pytest", *options, *files, why_not=why_not)


def _benchmarks(device, torch_device, has):
    """One at a time, so that each has the GPU to itself."""

    def benchmark(name, module, full, small):
        options = full if device == "cuda" else small
        return _step(
            name,
            *(f"benchmarks.{module}", *options.split(), f"--device={torch_device}"),
            markdown=True,
            why_not="the simulator does not model time" if device == "simulated" else "",
        )

    export = benchmark(
        "Export, beside a copy and other exporters",
        "export_speed",
        "--shapes=dense --layers=4 --repeats=20 --peer-repeats=3",
        "--shapes=dense --threads=1 --repeats=2 --recipes=fp8",
    )
    experts = benchmark(
        "Export of a mixture of experts",
        "export_speed",
        "--shapes=experts --repeats=20 --peer-repeats=2 --recipes fp8_block nvfp4_w4a16",
        "--shapes=experts --threads=1 --repeats=1 --peer-repeats=0 --recipes=fp8",
    )
    absent = [
        Step(f"Export, beside {peer}", why_not=f"{peer} is not installed")
        for peer in PEERS
        if not has(peer)
    ]
    many = benchmark(
        "Overhead for each tensor",
        "many_tensors",
        "--layers=48 --recipes=nvfp4_w4a16",
        "--layers=1 --buckets=2 --recipes=fp8",
    )
    delta = benchmark(
        "Finding a delta",
        "delta_speed",
        "finding --layers=4 --sizes=2e-7 --repeats=10",
        "finding --layers=1 --sizes=2e-7 --repeats=3 --recipes=fp8",
    )
    training = benchmark("Fake quantization and recalibrate", "training", "", "")
    return [
        Stage((export, *absent), most=150, least=70),
        Stage((many,), most=120, least=70),
        Stage((experts,), most=90, least=50, optional=True),
        Stage((delta,), most=90, least=50, optional=True),
        Stage((training,), most=120, least=60, optional=True),
    ]


def _step(name, *module, **more):
    return Step(name, (sys.executable, "-m", *module), **more)
