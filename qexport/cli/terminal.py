"""What a command shows: progress on standard error, and one result on standard output."""

import contextlib
import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from qexport import progress
from qexport.cli.flags import in_flags
from qexport.errors import LONGEST_TRACEBACK, QExportError, printable, safe_to_show

_NOISY_LOGGERS = ("torch.utils._pytree", "torchao", "megatron")


class Outcome(NamedTuple):
    """A command's result, for people and for programs."""

    text: str
    data: Any
    ok: bool = True


class Terminal:
    @contextlib.contextmanager
    def stage(self, description: str) -> Iterator[None]:
        """A bar that follows any buckets filled inside. Off a terminal, it shows nothing."""
        if not sys.stderr.isatty():
            yield
            return
        from rich.console import Console
        from rich.progress import (
            BarColumn,
            Progress,
            TaskProgressColumn,
            TextColumn,
            TimeElapsedColumn,
        )

        # A path may look like markup, here or in whatever is printed while the bar shows.
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(_one_line(description), total=None)
            with progress.watching(lambda done, n: bar.update(task, completed=done, total=n)):
                yield


def run(work: Callable[[Terminal], Outcome], *, as_json: bool, verbose: bool) -> int:
    """Do the work, print its outcome or one line about its failure, and give the exit code."""
    try:
        with contextlib.redirect_stdout(sys.stderr), _logged_warnings(), _noise(verbose):
            outcome = work(Terminal())
    except (QExportError, OSError) as error:
        if verbose:
            print(safe_to_show(traceback.format_exc(), LONGEST_TRACEBACK), file=sys.stderr)
        message = in_flags(_one_line(" ".join([str(error), *getattr(error, "__notes__", ())])))
        print(f"qexport: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "kind": type(error).__name__}))
        return 1
    try:
        print(json.dumps(outcome.data) if as_json else printable(outcome.text, None), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if outcome.ok else 1


def _one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, safe_to_show(text).split("\n"))))


def _warn(message: str) -> None:
    print(f"qexport: warning: {in_flags(safe_to_show(message))}", file=sys.stderr)


class _WarningLines(logging.Handler):
    """Each is shown once, though a command may read a file twice."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            _warn(message)


@contextlib.contextmanager
def _logged_warnings() -> Iterator[None]:
    """Some libraries give the root logger a handler, which would repeat each in Python's terms."""
    logger, handler = logging.getLogger("qexport"), _WarningLines()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated


@contextlib.contextmanager
def _noise(verbose: bool) -> Iterator[None]:
    """Show qexport's own warnings as one line each, and hide what other libraries say."""
    if verbose:
        yield
        return

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        issuer = next((name for name in callers if name not in (__name__, "warnings")), "")
        if issuer.startswith("qexport."):
            _warn(str(message))

    def hide(record: logging.LogRecord) -> bool:
        return False

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "" if sys.stderr.isatty() else "1")
    loggers = [logging.getLogger(name) for name in _NOISY_LOGGERS]
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.showwarning = show
        for logger in loggers:
            logger.addFilter(hide)
            undo.callback(logger.removeFilter, hide)
        yield
