"""Runs `qexport doctor`, the GPU tests and the benchmarks within a limit, and writes one report.

python -m benchmarks.gpu_check [--out report.md]
python -m benchmarks.gpu_check --gather   # beforehand, for a machine without a network

It downloads nothing, and needs no installed qexport. The exit status is 1 unless it passes.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import report, steps, wheels
from benchmarks.gpu_check.schedule import run_stages

ROOT = Path(__file__).resolve().parents[2]
_NOTES = {
    "cuda": [],
    "cpu": ["**This ran on a CPU, at small sizes. It says nothing about a GPU.**"],
    "simulated": ["**This ran on the simulator, in part. No real GPU was used.**"],
}


def main(arguments=None):
    started, args = time.monotonic(), _parser().parse_args(arguments)
    if args.gather is not None:
        return wheels.gather(args.wheels, args.python, ROOT / "constraints.txt", args.gather)
    carried = wheels.needed(args.wheels.resolve())

    def has(name):
        return name in carried or wheels.installed(name) is not None

    with tempfile.TemporaryDirectory(prefix="qexport-gpu-check-") as site:
        stages = steps.stages(ROOT, args.device, list(carried.values()), site, has, args.tests)
        environment = _environment(site, simulated=args.device == "simulated")
        return check(stages, environment, args.out, _NOTES[args.device], started, args.seconds)


def check(stages, environment, out, notes, started, seconds):
    """The report is written after every step, so that even a kill leaves one."""
    results = []

    def write(finished):
        taken = time.monotonic() - started
        out.write_text(report.render(results, notes=notes, seconds=taken, finished=finished))

    out.parent.mkdir(parents=True, exist_ok=True)
    write(finished=False)
    for result in run_stages(stages, started + seconds, environment, ROOT):
        results.append(result)
        write(finished=False)
        print(f"{result.status:10} {result.step.name}", result.note and f"({result.note})")
        sys.stdout.flush()
    write(finished=True)
    print(f"The report is {out}")
    return int(report.has_failed(results))


def _environment(site, *, simulated):
    paths, more = [site, ROOT, os.environ.get("PYTHONPATH")], {}
    if simulated:
        # As the simulator passes itself to a child, on what `make simulator` has installed.
        paths += [ROOT / "tests/support/cuda/startup", Path(sys.prefix, "simulator")]
        more = {"QEXPORT_SIMULATED_GPUS": f"2 {sys.prefix}"}
    return {
        "OMP_NUM_THREADS": "1",  # the cores are for the processes
        **os.environ,
        **more,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),  # ninja
        "PYTHONPATH": os.pathsep.join(str(each) for each in paths if each),
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": "0",  # pytest-xdist's processes must list the tests in one order
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _seconds(text):
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("it must be a positive number")
    return float(text)


def _parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "runs/gpu-check.md", help="the report")
    add("--seconds", type=_seconds, default=570.0, help="the limit for the whole run")
    add("--device", choices=_NOTES, default="cuda", help="the other two try the command out")
    add("--tests", nargs="+", metavar="FILE", help="by default, all that have GPU tests")
    add("--wheels", type=Path, default=ROOT / ".wheels", help="installed for this run only")
    add("--gather", nargs="*", metavar="MORE", help="download the wheels, and run nothing")
    add("--python", default="3.12", help="the release that --gather downloads for")
    return parser


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or steps inherit an ignored one
    sys.exit(main())
