"""Rows of prompts from a JSON Lines or Parquet file, read as qexport reads calibration data."""

import json
from collections.abc import Iterator
from pathlib import Path

from qexport import InputError
from qexport.training.loaders import rows, tables, textfiles

MAX_ROWS = 1_000_000  # all are kept in memory
ROLES = ("system", "developer", "user", "assistant", "tool")
Prompt = str | list[dict]


def read(path: Path) -> list[tuple[str, dict]]:
    """Each row with its place in the file, for messages."""
    found = []
    for place, row in _parquet(path) if tables.is_parquet(path) else _json_lines(path):
        if len(found) == MAX_ROWS:
            raise InputError(f"{path} has more than {MAX_ROWS:,} rows; give a part of it.")
        found.append((place, row))
    if not found:
        raise InputError(f"{path} has no rows.")
    return found


def prompt(place: str, row: dict, column: str) -> Prompt:
    """A text, or chat messages."""
    if column not in row:
        raise InputError(
            f"{place}: the row has no {column!r}. Its columns are {list(row)[:20]}; name the one"
            " with the prompts in --prompt-column."
        )
    if not row[column]:
        raise InputError(f"{place}: {column!r} is empty; fill it in, or leave the row out.")
    sample = rows.to_sample(place, {"prompt": row[column]})
    if isinstance(sample, str):
        return sample
    # Many templates would write any role into the prompt, or drop its message.
    if others := [it["role"] for it in sample.messages if it["role"] not in ROLES]:
        raise InputError(f"{place}: the role {others[0]!r} must be one of {', '.join(ROLES)}.")
    if sample.messages[-1]["role"] == "assistant":
        raise InputError(f"{place}: the prompt ends with an answer; leave that message out.")
    return sample.messages


def _json_lines(path: Path) -> Iterator[tuple[str, dict]]:
    for number, line in textfiles.read_lines(path, rows.MAX_LINE):
        if line.strip(" \t\n\x1a"):  # some Windows tools end a file with Ctrl-Z
            place, row = f"{path}, line {number}", None
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError):
                place += " is not JSON"
            if not isinstance(row, dict):
                raise InputError(
                    f'{place}: each line must be one whole object such as {{"prompt": "..."}}, and'
                    " not in an array."
                )
            yield place, row


def _parquet(path: Path) -> Iterator[tuple[str, dict]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{path}: Parquet files need pyarrow; run pip install pyarrow.") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            found = (row for batch in file.iter_batches() for row in batch.to_pylist())
            yield from ((f"{path}[{index}]", row) for index, row in enumerate(found))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: cannot be read as Parquet: {error!s:.300}") from error
