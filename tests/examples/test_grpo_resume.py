"""A run that is killed, and a folder that holds an earlier run."""

import json
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import filelock
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.support import engines
from tests.support.examples import column, command, lines, run, train
from tests.support.ranks import run_ranks
from tests.support.sweeps import slow_but

STEPS = 4
# An epoch has three steps, so the run resumes in one and ends in the next.
FLAGS = ("--save-every=1", "--prompts=10", "--samples=2")


def kill_at(target, call):
    """SIGKILL this process at that call of a function."""
    from rl import checkpoints, journal

    owner, name = {
        "after a step's metrics": (checkpoints.Checkpoints, "save_if_due"),
        "in a checkpoint": (torch.distributed.checkpoint.FileSystemWriter, "finish"),
        "before the older checkpoint goes": (checkpoints, "_keep_only"),
        "before the summary": (journal.Journal, "_summarize"),
    }[target]
    function, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    setattr(owner, name, counted)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """A forked process can have no more, and the sums must be in the same order."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def in_a_process(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(400)
    process.kill()
    return process.exitcode


def results(out):
    rows = lines(out / "metrics.jsonl")
    summary = json.loads((out / "summary.json").read_text())
    return {
        **{key: column(rows, key) for key in ("step", "reward", "mismatch_kl")},
        **{key: summary[key] for key in ("held_out_before", "held_out_after")},
        **{path.name: path.read_bytes() for path in (out / "final").rglob("*.safetensors")},
    }


@pytest.fixture(scope="module")
def uninterrupted(model, tmp_path_factory):
    found = {}

    def result(*flags):
        if flags not in found:
            out = found[flags] = tmp_path_factory.mktemp("whole")
            run(*command("grpo.py", model, out, STEPS), *flags)
        return found[flags]

    return result


@pytest.mark.parametrize(
    ("target", "call", "mode", "resumes_at"),
    slow_but(
        [
            ("in a checkpoint", 3, "--recipe=fp8", 2),
            ("before the older checkpoint goes", 3, "--recipe=fp8", 2),
            ("after a step's metrics", 3, "--recipe=fp8 --rollouts-only", 2),
            ("after a step's metrics", 3, "--recipe=int4_awq --delta", 2),
            ("after a step's metrics", 1, "--recipe=fp8", 0),
            ("before the summary", 1, "--recipe=fp8", STEPS),
        ],
        ("in a checkpoint",),
    ),
)
def test_a_killed_run_ends_as_an_uninterrupted_one(
    model, uninterrupted, tmp_path, capfd, target, call, mode, resumes_at
):
    flags = (*FLAGS, *mode.split())
    expected = results(uninterrupted(*flags))
    line = (*command("grpo.py", model, tmp_path, STEPS), *flags, "--resume")
    assert in_a_process(lambda: (kill_at(target, call), run(*line))) == -signal.SIGKILL
    assert not (tmp_path / "summary.json").exists()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "rew')  # as if the kill had come in the middle of a row
    capfd.readouterr()

    run(*line)
    taken = [it.split()[1] for it in capfd.readouterr().out.splitlines() if it.startswith("step")]
    assert taken == [str(step) for step in range(resumes_at, STEPS)]
    assert results(tmp_path) == expected
    assert os.listdir(tmp_path / "checkpoints") == [f"step-{STEPS}"]


@pytest.mark.slow
def test_two_ranks_resume(model, tmp_path):
    def work():
        for out, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
            run(*command("grpo.py", model, tmp_path / out, steps), "--recipe=fp8", "--resume")
            dist.barrier()

    run_ranks(2, work, timeout=400)
    assert results(tmp_path / "parts") == results(tmp_path / "whole")


@pytest.fixture
def earlier(model, uninterrupted, tmp_path):
    """A copy of a finished run, and its command."""
    out = shutil.copytree(uninterrupted(*FLAGS, "--recipe=fp8"), tmp_path / "run")
    return out, (*command("grpo.py", model, out, STEPS), *FLAGS, "--recipe=fp8")


def stamps(out):
    files = (path for path in out.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --resume to go on with it, another --out, or --overwrite"),
        ("--resume --recipe=mxfp4", "--recipe fp8, not mxfp4"),
        ("--resume --steps=1", "has had 4 steps"),
        ("--resume --steps=5 --no-chat-template", "other prompts"),
        ("--overwrite --model={out}/final", "would replace --model"),
        ("--overwrite --recipe=nvfp5", "nvfp5"),
    ],
)
def test_an_earlier_run_is_left_as_it_is(earlier, flags, message):
    out, line = earlier
    before = stamps(out)
    with pytest.raises(SystemExit, match=message):
        run(*line, *flags.format(out=out).split())
    assert stamps(out) == before


def test_a_final_export_without_a_checkpoint_is_kept_too(earlier):
    out, line = earlier
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(SystemExit, match="holds an earlier run"):
        run(*line, "--resume")


def test_a_finished_run_has_nothing_to_do(earlier, capsys):
    out, line = earlier
    before = stamps(out)
    run(*line, "--resume")
    assert "has had its 4 steps" in capsys.readouterr().out
    assert stamps(out) == before


def test_two_runs_cannot_share_a_folder(earlier):
    out, line = earlier
    with filelock.FileLock(out / ".lock"), pytest.raises(SystemExit, match="Another run"):
        run(*line, "--resume")


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "run.json"])
def test_a_damaged_checkpoint_is_named(earlier, file):
    out, line = earlier
    os.truncate(out / f"checkpoints/step-{STEPS}" / file, 20)
    with pytest.raises(SystemExit, match=f"step-{STEPS} is damaged"):
        run(*line, "--resume", "--steps=5")


def test_overwrite_leaves_no_checkpoint_of_the_earlier_run(model, earlier):
    out, _ = earlier
    train("grpo.py", model, out, "--overwrite", "--recipe=none", "--save-every=0", steps=1)
    assert os.listdir(out / "checkpoints") == []
    assert not any("scale" in it for it in load_file(next((out / "final").glob("*.safetensors"))))


@pytest.mark.engine
@pytest.mark.slow
def test_a_killed_run_takes_its_server_along_and_resumes_on_a_new_one(model, tmp_path):
    if reason := engines.why_missing("vllm"):
        pytest.skip(reason)
    line = (*command("grpo.py", model, tmp_path, 3), "--engine=vllm", "--serve", "--resume")
    line += ("--save-every=1", "--lr=1e-2")

    def killed():
        engines.processes._forker.cache_clear()  # that of other tests is this process's parent's
        enter = engines.servers.Server.__enter__

        def noting(server):
            enter(server)
            (tmp_path / "pids").write_text(json.dumps(server.members()))

        engines.servers.Server.__enter__ = noting
        kill_at("after a step's metrics", 3)
        run(*line)

    assert in_a_process(killed) == -signal.SIGKILL
    pids, deadline = json.loads((tmp_path / "pids").read_text()), time.monotonic() + 30
    assert pids
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, pids))

    run(*line)
    rows = lines(tmp_path / "metrics.jsonl")
    assert column(rows, "step") == [0, 1, 2]
    assert max(column(rows, "mismatch_kl")) < 2e-3


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
