"""The errors that qexport raises on purpose."""


class QExportError(Exception):
    """The base of every error that qexport raises on purpose."""


class UnsupportedError(QExportError):
    """The model, format, layout and engine do not work together. Nothing was sent."""


class BadValueError(QExportError):
    """A weight or an amax holds NaN or infinity. Nothing was committed."""


class InputError(QExportError):
    """An argument or a file cannot be used as given."""


class TransferError(QExportError):
    """An update failed on its way to the engine."""
