"""Checks of the arguments of public calls."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, ParamSpec, TypeVar

import pydantic
from pydantic import Field

from qexport.errors import InputError

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
R = TypeVar("R")


class MustBe(NamedTuple):
    """Marks an `Annotated` type for `validated`, with the words that its error ends in."""

    words: str


Flag = Annotated[bool, MustBe("True or False")]
Count = Annotated[int, Field(ge=1), MustBe("a whole number from 1 up")]
OptionalCount = Annotated[pydantic.PositiveInt | None, MustBe("a whole number from 1 up")]
ByteCount = Annotated[int, Field(gt=0), MustBe("a positive number of bytes")]
Timeout = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    pydantic.AfterValidator(lambda seconds: min(seconds, LONGEST_TIMEOUT)),
    MustBe("a positive, finite number of seconds"),
]

DEFAULT_TIMEOUT = 600.0
LONGEST_TIMEOUT = 1e6
"""A longer one counts as this. `poll` takes 2**31 ms at most, and a wait may be two timeouts."""
_LONGEST_PATH = 4095
_TIMEOUT: pydantic.TypeAdapter[float] = pydantic.TypeAdapter(Timeout)


def validated(function: Callable[P, R]) -> Callable[P, R]:
    """Have pydantic check each argument whose type has a `MustBe`.

    Unlike `pydantic.validate_call`, it leaves the others alone, such as models and tensors.
    """
    signature = inspect.signature(function)
    rules = {
        name: (pydantic.TypeAdapter(parameter.annotation), mark.words)
        for name, parameter in signature.parameters.items()
        for mark in getattr(parameter.annotation, "__metadata__", ())
        if isinstance(mark, MustBe)
    }

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__qualname__}(): {error}") from None
        for name, value in bound.arguments.items():
            if name in rules:
                adapter, words = rules[name]
                try:
                    bound.arguments[name] = adapter.validate_python(value, strict=True)
                except pydantic.ValidationError:
                    raise InputError(f"{name} must be {words}, not {value!r:.100}.") from None
        return function(*bound.args, **bound.kwargs)

    return call


@validated
def check_timeout(timeout: Timeout) -> float:
    """For a call that checks it once the ranks are in step, so that a mistake is raised on all."""
    return timeout


def timeout_or(value: object, default: float) -> float:
    """How long a rank waits for the others, even if its `value` is about to be refused."""
    try:
        return _TIMEOUT.validate_python(value, strict=True)
    except pydantic.ValidationError:
        return default


def user_path(path: object) -> Path:
    """A path that a user gave, with `~` expanded."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or "\0" in name:
        raise InputError(f"{path!r:.100} is not a path.")
    if len(name) > _LONGEST_PATH:
        raise InputError(f"{name!r:.100}... is longer than a path's limit of {_LONGEST_PATH:,}.")
    name = os.path.expanduser(name)
    if name.startswith("~") and not os.path.lexists(first := name.partition("/")[0]):
        raise InputError(
            f"{name}: {first} is no user's home directory. Write ~/ for your own, or an absolute"
            " path for a name that starts with ~."
        )
    found = Path(name)  # which drops a leading ./, so a second call would expand what follows it
    return found.absolute() if str(found).startswith("~") else found


def user_name(name: str | os.PathLike[str]) -> str:
    """As `user_path`, for what may also be a name on the hub. Only `~` changes its spelling."""
    path = user_path(name)
    return str(path) if os.fspath(name).startswith("~") else os.fspath(name)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r:.100}."
            + did_you_mean(value, choices)
        )


def did_you_mean(word: object, choices: Collection[str], spell: Callable[[str], str] = repr) -> str:
    """A sentence to append that names the nearest choice, or nothing if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word)[:200].lower(), by_lower, n=1)
    return f" Did you mean {spell(by_lower[close[0]])}?" if close else ""


def usable_device(device: "torch.device | str") -> "torch.device":
    """The device with its index filled in."""
    import torch  # the command line reads recipes without it

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"The device {device!r} cannot be used: {error}") from None
