"""What users and engines write stays text, and is checked before a model is loaded."""

import contextlib
import dataclasses
import io
import json
import sys

import pytest

import qexport
from qexport.cli import main, models
from qexport.cli.flags import in_flags
from qexport.cli.terminal import Terminal
from tests.support.models import tiny
from tests.support.raw_http import reply, serving

NAMES = ["run[lr=1e-6]", "./x[/y]", "a:smile:b", "two  spaces", "runs/keep_attrs=True", "{x}"]


class Screen(io.StringIO):
    def isatty(self):
        return True


def on_a_terminal(work, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    with contextlib.redirect_stderr(Screen()) as screen:
        work()
    return screen.getvalue()


@pytest.mark.parametrize("name", NAMES)
def test_a_path_is_no_markup(name, run, monkeypatch):
    path = f"./{name}"
    shown = on_a_terminal(lambda: main(["export", path, "out"]), monkeypatch)
    assert f"Loading {path}" in shown
    assert f"qexport: {path} does not exist." in shown


def test_nor_is_what_a_library_prints_beside_the_bar(monkeypatch):
    def work():
        with Terminal().stage("Loading"):
            print("./x[/y] run[lr=1]", end="", file=sys.stderr, flush=True)

    assert "./x[/y] run[lr=1]" in on_a_terminal(work, monkeypatch)


def test_advice_is_still_put_in_flags():
    assert in_flags("Pass keep_attrs=True (a/dtype=torch.x).") == (
        "Pass --keep-attrs (a/dtype=torch.x)."
    )


def test_escape_sequences_never_reach_the_terminal(run, capsys, monkeypatch):
    title = "\x1b]0;title\x07"
    assert "Saved to out\\x1b]0;title\\x07" in run(f"export model out{title}")
    shown = on_a_terminal(lambda: main(["export", f"./{title}", "out", "-v"]), monkeypatch)
    shown += run(f"export model out --{title}", 2)
    with serving(lambda request: [reply(json.dumps({"error": title}), 500)]) as url:
        shown += run(f"send out{title} --engine vllm --url {url} -v", 1)
    assert "status 500: \\x1b]0;title" in shown
    assert "\x1b]" not in shown


def test_a_name_that_is_not_utf8(run):
    assert "caf\\udce9" in run("versions caf\udce9", 1)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("send model URL --engine vllm --url http://127.0.0.1:1", 2),
        ("send model --engine URL --url vllm", 2),
        ("send model --engine vllm --url ftp://me:hunter2@127.0.0.1 -v", 1),
    ],
)
def test_a_misplaced_url_shows_no_secret(line, code, run):
    url = "http://me:hunter2@127.0.0.1:1/?token=hunter2"
    assert "hunter2" not in run(line.replace("URL", url), code)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("send model --engine vllm --url 127.0.0.1:1", "--url must look like"),
        ("send model --engine vllm --url http://127.0.0.1:1 --timeout 0", "positive"),
        ("send model --engine vllm --url http://127.0.0.1:1 --transport shm", "--transport must"),
        ("export model ~nouser/x", "no user's home directory"),
        ("export model out --recipe fp8 --calibration cut.jsonl", "line 2: the row is cut"),
        ("export model out --recipe fp8 --calibration ids.jsonl", "line 2: the token id 999999"),
    ],
)
def test_mistakes_are_found_before_the_weights_load(line, message, run, tmp_path, monkeypatch):
    monkeypatch.delattr(models, "load")
    (tmp_path / "cut.jsonl").write_text('{"text": "a"}\n{"text": "b')
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1]}\n{"input_ids": [999999]}')
    assert message in run(line, 1)


def test_every_path_may_start_with_a_tilde(run, tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    tiny().save_pretrained(home / "model")
    (home / "ids.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    options = "--recipe fp8 --calibration=~/ids.jsonl"
    assert run(f"export ~/model ~/out {options} --layout modelopt --json")["out"] == f"{home}/out"
    assert run("verify ~/out --json")["ok"]
    assert run("plan ~/out --json")["layout"] == "modelopt"
    assert run("plan ~/model --like=~/out --json")["layout"] == "modelopt"
    assert not (tmp_path / "~").exists()


def test_a_report_is_text(tmp_path):
    report = qexport.export_for_rollout(tiny()).send(qexport.VersionDirectory(tmp_path))
    assert str(dataclasses.replace(report, notes=("a\x1b[2Jb",))).endswith("\na\\x1b[2Jb")
