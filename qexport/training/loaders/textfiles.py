"""Reads text files in any Unicode encoding, gzipped or not."""

import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from qexport.errors import InputError

_GZIP = b"\x1f\x8b"


def read_lines(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """Numbered lines of a file in UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ends."""
    number = 0
    try:
        with _open(path) as file:
            while line := file.readline(longest + 1):
                number += 1
                if len(line) > longest and not line.endswith("\n"):
                    raise InputError(
                        f"{path}, line {number}: longer than the limit of {longest:,} characters."
                    )
                # Files joined with `cat` have a byte-order mark in the middle too.
                yield number, line.lstrip("\ufeff")
    except UnicodeDecodeError as error:
        number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise InputError(
            f"{path}, line {number + 1}: not valid {error.encoding.upper()} text; "
            "save the file as UTF-8."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path}, line {number + 1}: the gzip data is cut or damaged ({error}); "
            "write or copy the file again."
        ) from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from error


def files_beside(path: Path, pattern: str) -> list[str]:
    """The files that a missing `path` may have been meant as."""
    return list(map(str, path.parent.glob(pattern))) if os.path.isdir(path.parent) else []


@contextlib.contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4])) as text:
            yield text
