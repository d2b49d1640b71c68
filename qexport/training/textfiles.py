"""Text files as people really save them."""

import codecs
import contextlib
import difflib
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from qexport.errors import InputError

_GZIP = b"\x1f\x8b"
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODABLE = "\udcff"
"""Stands for bytes that are not text. No valid file decodes to a lone surrogate."""

codecs.register_error("qexport.mark", lambda error: (_UNDECODABLE, error.end))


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
                if _UNDECODABLE in line:
                    raise InputError(
                        f"{path}, line {number}: not valid {file.encoding.upper()} text; "
                        "save the file as UTF-8."
                    )
                # Files joined with `cat` have a byte-order mark in the middle too.
                yield number, line.lstrip("\ufeff")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path}, line {number + 1}: the gzip data is cut or damaged ({error}); "
            "write or copy the file again."
        ) from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}.") from error


def suggestion(word: object, choices: Iterable[str]) -> str:
    """` Did you mean 'x'?`, or nothing if no choice is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word)[:200].lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


@contextlib.contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        with io.TextIOWrapper(data, _encoding(data.peek(4)[:4]), errors="qexport.mark") as text:
            yield text


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # JSON and YAML start with an ASCII character, so a zero byte beside it shows UTF-16.
    if start[:2].count(0) == 1:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8"
