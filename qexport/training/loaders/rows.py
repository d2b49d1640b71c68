"""Rows of calibration data, and the JSON Lines files that hold them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qexport.arguments import did_you_mean
from qexport.errors import InputError
from qexport.training.loaders.textfiles import read_lines

MAX_LINE = 1 << 24
FIELDS = ("text", "prompt", "messages", "input_ids")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class Tokens:
    """Token ids as the user gave them, one sequence or a batch, with any attention mask."""

    ids: Any
    mask: Any = None


Sample = str | Chat | Tokens


def read_rows(path: Path) -> Iterator[tuple[str, Sample]]:
    """Each row's place and sample. Only one line is in memory at a time."""
    for number, line in read_lines(path, MAX_LINE):
        if line.strip(" \t\n\x1a"):  # some Windows tools end a file with Ctrl-Z
            place = f"{path}, line {number}"
            row = None if line.lstrip().startswith("[") else _decode(place, line)
            if not isinstance(row, str | dict):
                raise InputError(
                    f'{place}: expected an object such as {{"text": "..."}}, one to a line and '
                    "not in an array."
                )
            yield place, to_sample(place, row)


def to_sample(place: str, row: Any) -> Sample:
    """A text, a list of chat messages, token ids, or a mapping with one of `FIELDS`."""
    if isinstance(row, Mapping):
        return _from_fields(place, row)
    row = _listed(row)
    if isinstance(row, str):
        return _text(place, row)
    if isinstance(row, list | tuple) and row and isinstance(row[0], Mapping):
        return _chat(place, row)
    return Tokens(row)


def no_field(place: str, keys: Iterable[Any]) -> InputError:
    others = [str(key)[:100] for key in keys if key not in FIELDS][:20]
    hint = next(filter(None, (did_you_mean(key, FIELDS) for key in others)), "")
    listed = f" Its other keys are {others}." if others else ""
    return InputError(
        f"{place}: the row has no value for text, prompt, messages or input_ids.{listed}{hint}"
    )


def _decode(place: str, line: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs if key in (*FIELDS, "role", "content")]
        if len(set(keys)) < len(keys):
            twice = next(key for key in set(keys) if keys.count(key) > 1)
            raise InputError(f"{place}: the key {twice!r} appears twice; keep one.")
        return dict(pairs)

    try:
        return json.loads(line.rstrip("\n"), object_pairs_hook=unique, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: the row is cut or is not JSON ({error.msg.removesuffix(' at')} at column "
            f"{error.colno}). Each line must hold one whole JSON object."
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{place}: the row nests too deeply or has an endless number.") from error


def _from_fields(place: str, row: Mapping[Any, Any]) -> Sample:
    # Tables saved as JSON have every column in every row, with null where it is unused.
    given = [name for name in FIELDS if row.get(name) is not None]
    if "input_ids" in given:  # a tokenized data set keeps the text that the ids came from
        return Tokens(row["input_ids"], row.get("attention_mask"))
    if not given:
        raise no_field(place, row)
    if given == ["prompt", "messages"]:  # the whole conversation, beside how it begins
        given = ["messages" if _listed(row["messages"]) else "prompt"]
    if len(given) > 1:
        raise InputError(f"{place}: the row has both {given[0]!r} and {given[1]!r}; keep only one.")
    name, value = given[0], _listed(row[given[0]])
    if name != "messages" and isinstance(value, str):
        return _text(place, value)
    if name != "text" and isinstance(value, list | tuple):
        return _chat(place, value)
    wanted = {"text": "a string", "messages": "a list"}.get(name, "a string or a list of messages")
    raise InputError(f"{place}: {name!r} must be {wanted}, not {type(value).__name__}.")


def _listed(value: Any) -> Any:
    """pandas and NumPy hold lists of messages as arrays of objects."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value


def _text(place: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: the text has half of a surrogate pair at character {error.start + 1}; "
            "it was probably cut inside an emoji."
        ) from error
    return text


def _chat(place: str, messages: Any) -> Sample:
    return Chat([_message(place, each) for each in messages]) if messages else ""


def _message(place: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(
            f'{place}: each message must be like {{"role": "user", "content": "..."}}.'
        )
    # A table gives every message the keys of all, and chat templates ask whether a key is there.
    message = {key: _listed(value) for key, value in message.items() if value is not None}
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise InputError(
            f"{place}: a message's content must be text. For images or sound, give a "
            "forward_loop as the calibration."
        )
    return {**message, "content": _text(place, content)}
