"""One check that raises, crashes or hangs does not stop the others."""

import contextlib
import signal

import psutil

from qexport.doctor.checks import Check, checks_for, run_checks
from qexport.doctor.findings import DoctorOptions, describe


def check(name, *arguments, function=None, needs=()):
    function = f"tests.support.doctor.{function or name}"
    return Check(name, function, f"Repair {name}.", arguments, needs)


def test_the_others_go_on():
    checks = [
        check("first", function="passes"),
        check("second", function="passes"),
        check("raises"),
        check("third", function="passes"),
        check("crashes"),
        check("dependent", function="passes", needs=["first", "crashes"]),
        check("last", function="passes", needs=["first"]),
    ]
    found = dict(run_checks(checks, DoctorOptions()))
    assert found["raises"] == (
        "failed",
        "RuntimeError: CUDA error: an illegal address.",
        "Repair raises.",
    )
    assert found["crashes"] == (
        "failed",
        "Its process was ended by signal 9 (Killed). It last printed: Last words",
        "Repair crashes.",
    )
    assert found["dependent"] == ("not run", 'The check "crashes" failed.', "")
    pids = [found[name].detail for name in ("first", "second", "third", "last")]
    assert [pids.index(pid) for pid in pids] == [0, 0, 2, 3]  # a new process after each failure
    text = describe(list(found.items()))
    assert "FAILED   raises: RuntimeError" in text
    assert text.endswith("4 passed, 0 with a warning, 2 failed, 1 not run.")


def test_a_hang_is_ended_with_all_that_it_started(tmp_path):
    checks = [check("hangs", str(tmp_path / "pids")), check("passes")]
    found = dict(run_checks(checks, DoctorOptions(timeout=4)))
    assert found["hangs"] == ("failed", "It did not finish within 4 s.", "Repair hangs.")
    assert found["passes"].status == "passed"
    for pid in (tmp_path / "pids").read_text().split():
        with contextlib.suppress(psutil.NoSuchProcess):
            assert psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE


def test_an_interrupt_keeps_what_was_found():
    checks = [check("passes"), check("interrupts"), check("last", function="passes")]
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        found = [it.status for _, it in run_checks(checks, DoctorOptions())]
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert found == ["passed", "failed", "not run"]


def test_a_name_holds_no_secret():
    urls = ["http://me:hunter2@127.0.0.1:8000/?key=hunter2", "me:hunter2@127.0.0.1"]
    names = [it.name for it in checks_for(DoctorOptions(), urls)]
    assert "vllm at http://127.0.0.1:8000/" in names
    assert "hunter2" not in str(names)
