"""The errors that qexport raises on purpose, and the text that they may hold."""

import re

LONGEST_MESSAGE = 10_000
LONGEST_TRACEBACK = 50_000
# What a terminal obeys, what reorders a line, and the bytes of a file's name that are not UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET = re.compile(
    r"""(?<=://)(?:
        [^\s?]*+\?[^\s@]*+@\S*  # a password with a ?, or a query with an @
        | [^\s/:\[]*:\S*(?=@)  # a user and a password, even if it is not escaped
        | [^\s/?]+(?=@)  # a token in the user's place
        | [^\s/:]*:[^\s/]{48,}  # a password that was cut before the @
    )""",
    re.VERBOSE,
)
_QUERY = re.compile(r"""(://[^\s?]*\?)[^\s'"]*[^\s'".,:;)]""")


def printable(text: object, limit: int | None = LONGEST_MESSAGE) -> str:
    """With control characters spelled out, and without its middle if it is longer than `limit`."""
    shown = _shortened(str(text), limit).replace("\r\n", "\n")
    return _shortened(_NOT_TEXT.sub(lambda it: ascii(it[0])[1:-1], shown), limit)


def safe_to_show(text: object, limit: int = LONGEST_MESSAGE) -> str:
    """`printable`, and without the secrets of any URL in it, such as one given for an engine."""
    return printable(_QUERY.sub(r"\1***", _SECRET.sub("***", _shortened(str(text), limit))), limit)


def _shortened(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    gap = " [...] "
    kept = (limit - len(gap)) // 2
    return text[:kept] + gap + text[-kept:]


class QExportError(Exception):
    """The base of every error that qexport raises on purpose.

    Its message and notes quote files and replies, so they are made `safe_to_show`.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(safe_to_show(it) if isinstance(it, str) else it for it in args))

    def add_note(self, note: str, /) -> None:
        super().add_note(safe_to_show(note))


class UnsupportedError(QExportError):
    """The model, format, layout and engine do not work together. Nothing was sent."""


class BadValueError(QExportError):
    """A weight or an amax holds NaN or infinity. Nothing was committed."""


class InputError(QExportError):
    """An argument or a file cannot be used as given."""


class TransferError(QExportError):
    """An update failed on its way to the engine."""
