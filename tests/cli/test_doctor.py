"""`qexport doctor` as a whole. `tests/doctor/` has a fault for each check."""

import json
import subprocess
import sys

import pytest

from qexport.cli import main
from tests.support.ports import free_port


def test_a_sound_machine_and_an_engine_that_is_down(capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    url = f"127.0.0.1:{free_port()}"
    line = f"doctor --recipe fp8 --device cpu --engine vllm --url http://me:hunter2@{url} --json"
    assert main(line.split()) == 1
    out, err = capsys.readouterr()
    result, engine = json.loads(out), f"vllm at http://{url}"
    found = {it["name"]: it["status"] for it in result["checks"]}
    assert {found.pop(it) for it in ("versions", "shared memory")} <= {"passed", "warning"}
    assert found == {
        **dict.fromkeys(["device", "recipe", "kernels for fp8", "update", "gloo"], "passed"),
        **dict.fromkeys(["nvcc", "CUDA IPC", "NCCL"], "not run"),
        **dict.fromkeys([f"{engine}, NCCL", f"{engine}, transport"], "not run"),
        engine: "failed",
    }
    assert (result["ok"], "hunter2" in out + err) == (False, False)


def test_it_reports_a_torch_that_cannot_be_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: no such file')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import qexport.cli as it"
    command = [sys.executable, "-c", f"{code}; sys.exit(it.main(['doctor']))"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stdout.startswith("FAILED   versions: ImportError: libcudnn.so.9")
    assert "\n0 passed" in done.stdout


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--engine vllm", "--url"),
        ("--url http://127.0.0.1:1", "--engine"),
        ("--timeout 0", "positive"),
        ("--timeout nan", "positive"),
        ("--engine vllm --url http://127.0.0.1:1 --transport directory", "go together"),
    ],
)
def test_options_that_make_no_sense(options, said, capsys):
    assert main(["doctor", *options.split()]) == 1
    assert said in capsys.readouterr().err
