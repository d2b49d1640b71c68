"""`make gpu-check` keeps to its limit, and writes its report whatever becomes of the steps."""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import time
import zipfile
from unittest import mock

import psutil
import pytest

from benchmarks.gpu_check import steps, wheels
from benchmarks.gpu_check.__main__ import ROOT, _parser, check, main
from benchmarks.gpu_check.schedule import GRACE, Stage, Step


def shell(name, script, **more):
    return Step(name, ("sh", "-c", script), **more)


@pytest.fixture
def run(tmp_path):
    def run(*stages, seconds=500):
        code = check(stages, os.environ, tmp_path / "report.md", [], time.monotonic(), seconds)
        return code, (tmp_path / "report.md").read_text()

    return run


def test_the_steps_of_a_stage_run_side_by_side(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    table = shell("Table", f"echo 'Loading extension x...'; cat {pipe}", markdown=True)
    both = (table, shell("Writer", f"echo '| fp8 | 1.1 |' > {pipe}"))
    code, text = run(Stage((*both, Step("Peer", why_not="it is not installed")), most=60))
    assert (code, "**Passed**" in text) == (0, True)
    assert "`\n\n| fp8 | 1.1 |\n" in text
    assert "| Peer | not run (it is not installed) |" in text


def test_failures_and_hangs_are_reported_and_the_rest_goes_on(run, tmp_path):
    hang = f"echo so far; sleep 300 & echo $! > {tmp_path}/pid; wait"
    code, text = run(
        Stage((shell("Fails", "echo out of $((1 + 1)) GPUs >&2; exit 3"),), most=60),
        Stage((shell("Hangs", hang),), most=1),
        Stage((shell("Last", "true"),), most=60),
    )
    assert (code, "**Failed**" in text) == (1, True)
    for part in ("| Fails | failed (exit status 3)", "out of 2 GPUs", "| Last | passed"):
        assert part in text
    assert "| Hangs | timed out (after 1 s)" in text
    assert "text\nso far\n" in text
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == "zombie"


def test_a_stage_leaves_later_ones_their_time(run):
    code, text = run(
        Stage((shell("Deaf", "trap '' INT; sleep 300"),), most=300),
        Stage((shell("Needed", "true"),), most=300, least=20),
        Stage((shell("Extra", "true"),), most=300, least=100, optional=True),
        seconds=21 + 2 * GRACE,
    )
    assert code == 1
    for part in ("Deaf | timed out (after 1 s)", "Needed | passed", "Extra | not run (no time"):
        assert part in text


@pytest.mark.parametrize("optional", [True, False])
def test_only_an_optional_stage_may_lack_time(run, optional):
    stage = Stage((shell("Step", "true"),), most=9, least=9, optional=optional)
    assert run(stage, seconds=1)[0] == (not optional)


def test_an_interrupt_leaves_a_report(run):
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        code, text = run(
            Stage((shell("First", f"sleep 1; kill -USR1 {os.getpid()}; sleep 300"),), most=60),
            Stage((shell("Second", "true"),), most=60),
        )
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (code, "Second | not run (the run was interrupted)" in text) == (1, True)


def test_the_real_stages_fit_ten_minutes_and_name_missing_peers():
    stages = steps.stages(ROOT, "cuda", [], "site", lambda name: name != "torchao", None)
    limit = _parser().get_default("seconds")
    assert stages[0].most + sum(it.least + GRACE for it in stages if not it.optional) < limit < 600
    found = {step.name: step for stage in stages for step in stage.steps}
    assert found["Export, beside torchao"].why_not == "torchao is not installed"
    assert "tests/doctor/test_machine.py" in found["GPU tests"].command


def test_the_benchmarks_take_the_options_that_they_are_given():
    """Each is stopped once it has parsed them."""
    for device in ("cuda", "cpu"):
        for stage in steps.stages(ROOT, device, [], "site", bool, None)[3:]:
            _, _, module, *options = stage.steps[0].command
            assert parses(module, options), module


def parses(module, options):
    class Parsed(Exception):
        pass

    def parse(parser, arguments=None):
        raise Parsed(*parser.parse_known_args(options))

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse),
        pytest.raises(Parsed) as caught,
    ):
        importlib.import_module(module).main()
    return not caught.value.args[1]


def wheel(folder, name, release):
    with zipfile.ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as file:
        info = f"{name}-{release}.dist-info"
        file.writestr(f"{name}.py", f"print('{name} was carried')")
        file.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}"
        )
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        file.writestr(f"{info}/RECORD", "")


def test_carried_wheels_are_installed_for_the_run_alone(tmp_path, monkeypatch):
    wheel(tmp_path, "qexport_test_wheel", "1.0")
    wheel(tmp_path, "pytest", pytest.__version__)
    assert list(wheels.needed(tmp_path)) == ["qexport-test-wheel"]
    real, use = steps.stages, (sys.executable, "-c", "import qexport_test_wheel")

    def install_and_use(*arguments):
        return [Stage(real(*arguments)[0].steps[1:], most=99), Stage((Step("Use", use),), most=99)]

    monkeypatch.setattr(steps, "stages", install_and_use)
    assert main([f"--wheels={tmp_path}", f"--out={tmp_path}/report.md", "--device=cpu"]) == 0
    text = (tmp_path / "report.md").read_text()
    assert ("qexport_test_wheel was carried" in text, "ran on a CPU" in text) == (True, True)
    assert subprocess.run(use, capture_output=True, check=False).returncode == 1


def test_without_a_gpu_it_fails_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("QEXPORT_SIMULATED_GPUS", raising=False)
    assert main([f"--wheels={tmp_path}", f"--out={tmp_path}/report.md"]) == 1
    text = (tmp_path / "report.md").read_text()
    assert "torch finds no GPU" in text
    assert '| GPU tests | not run ("Machine" failed) |' in text
