"""Number formats in plain torch: the definition that the fused kernels are held to."""

from qexport.formats.base import WHOLE, ExtensionScheme, Format, Scheme
from qexport.formats.codec import FORMATS, Encoded, decode, encode, fold
from qexport.formats.stored import StoredScheme

__all__ = [
    "FORMATS",
    "WHOLE",
    "Encoded",
    "ExtensionScheme",
    "Format",
    "Scheme",
    "StoredScheme",
    "decode",
    "encode",
    "fold",
]
