"""The hash that travels with each bucket. It detects damage; it is not a signature."""

import torch
import xxhash
from torch import Tensor

from qexport.errors import TransferError

_ROW_WORDS = 2048


def digest(data: Tensor) -> str:
    """`"<method>:<hex>"` for flat `uint8` data, by the method that suits its device."""
    return _digest("xxh3" if data.is_cpu else "sums", data)


def check_digest(data: Tensor, expected: str) -> None:
    method = expected.partition(":")[0]
    if method not in _METHODS or _digest(method, data) != expected:
        raise TransferError("The bucket does not match its hash: it was damaged on the way.")


def _digest(method: str, data: Tensor) -> str:
    return f"{method}:{xxhash.xxh3_64_hexdigest(_METHODS[method](data).cpu().numpy().data)}"


def _sums(data: Tensor) -> Tensor:
    """The row and column sums of the data as a matrix of words, then the bytes left over.

    This leaves the bucket on its GPU: about 1/2000 of it goes to the host to be hashed. Damage
    goes unseen only if it cancels out in every row and in every column.
    """
    if data.storage_offset() % 8:
        data = data.clone()
    whole = data.numel() - data.numel() % (8 * _ROW_WORDS)
    words = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
    return torch.cat([torch.cat([words.sum(1), words.sum(0)]).view(torch.uint8), data[whole:]])


_METHODS = {"xxh3": Tensor.detach, "sums": _sums}
