"""Reward functions: how `--reward FILE:FUNCTION` is called, and one for word problems."""

import importlib.util
import inspect
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from qexport import InputError

_NUMBER = re.compile(r"(?<![\d.])-?\d+(?:,\d{3})*(?:\.\d+)?")


def last_number(completion: str, answer: object) -> float:
    """1 if the completion's last number is the answer's last number, as for GSM8K."""
    ours, theirs = (
        [float(number.replace(",", "")) for number in _NUMBER.findall(str(text))[-1:]]
        for text in (completion, answer)
    )
    return float(bool(ours) and ours == theirs)


class Reward:
    """A function of a completion's text, and of the row's columns and `finished` by name."""

    def __init__(self, function: Callable[..., float]) -> None:
        self._function, self._name = function, getattr(function, "__name__", "the function")
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters:
            raise InputError(f"--reward: {self._name} must take the completion's text first.")
        named = [it for it in parameters[1:] if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
        self._takes_all = parameters[-1].kind == inspect.Parameter.VAR_KEYWORD
        self._takes = {it.name for it in named}
        self._needs = {it.name for it in named if it.default is it.empty} - {"finished"}
        self._text = parameters[0].name

    @classmethod
    def load(cls, named: str) -> "Reward":
        file, _, name = named.rpartition(":")
        path = Path(os.path.expanduser(file))
        if path.suffix != ".py" or not path.is_file():
            raise InputError(f"--reward must be FILE.py:FUNCTION, and {named} names no such file.")
        spec = importlib.util.spec_from_file_location("reward_file", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.resolve().parent))  # for the modules beside it
        spec.loader.exec_module(module)
        if not callable(function := getattr(module, name, None)):
            raise InputError(f"--reward: {path} has no function {name!r}.")
        return cls(function)

    def check(self, place: str, row: dict) -> None:
        if missing := sorted(name for name in self._needs if row.get(name) is None):
            raise InputError(
                f"{place}: {self._name} takes {missing[0]!r}, for which the row has no value. Its"
                f" columns are {list(row)[:20]}; give a --reward that takes some of those."
            )

    def __call__(self, place: str, row: dict, completion: str, finished: bool) -> float:
        given = {**row, "finished": finished}
        wanted = given.keys() - {self._text} if self._takes_all else given.keys() & self._takes
        result = self._function(completion, **{name: given[name] for name in wanted})
        if not hasattr(result, "__float__") or not math.isfinite(result):
            raise InputError(
                f"{place}: {self._name} gave {result!r:.100} for {completion!r:.200}, and must"
                " return a finite number."
            )
        return float(result)
