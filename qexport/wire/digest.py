"""The hash that travels with each bucket. It detects damage; it is not a signature."""

from collections.abc import Callable, Collection

import torch
import xxhash
from torch import Tensor

from qexport.errors import TransferError

_ROW_WORDS = 2048
_ODD = 0x2545F4914F6CDD1D  # a multiplier that spreads bits well, and can be undone modulo 2**64


def digest(data: Tensor, known: Collection[str] = ()) -> str:
    """`"<method>:<hex>"` for flat `uint8` data. On a GPU, it waits once for the current stream.

    Args:
        known: The reader's `METHODS`, if it tells them. Every release knows `xxh3` and `sums`.
    """
    on_gpu = "mixed-sums" if "mixed-sums" in known else "sums"
    return _digest("xxh3" if data.is_cpu else on_gpu, data)


def queue_digest(data: Tensor) -> Callable[[], str]:
    """Start the `mixed-sums` digest on a GPU. Call the result after a wait for the stream."""
    word = _mixed_sums(data)
    host = torch.empty(1, dtype=word.dtype, device="cpu", pin_memory=True)
    host.copy_(word, non_blocking=True)
    return lambda: _text("mixed-sums", host)


def check_digest(data: Tensor, expected: str) -> None:
    method = expected.partition(":")[0]
    if method not in METHODS or _digest(method, data) != expected:
        raise TransferError("The bucket does not match its hash: it was damaged on the way.")


def _digest(method: str, data: Tensor) -> str:
    return _text(method, METHODS[method](data).cpu())


def _text(method: str, reduced: Tensor) -> str:
    return f"{method}:{xxhash.xxh3_64_hexdigest(reduced.numpy().data)}"


def _sums(data: Tensor) -> Tensor:
    """The row and column sums of the data as a matrix of words, then the bytes left over.

    Damage goes unseen only if it cancels out in every row and in every column.
    """
    if data.storage_offset() % 8:
        data = data.clone()
    whole = data.numel() - data.numel() % (8 * _ROW_WORDS)
    words = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
    return torch.cat([words.sum(1).view(torch.uint8), words.sum(0).view(torch.uint8), data[whole:]])


def _mixed_sums(data: Tensor) -> Tensor:
    """`_sums` as one word, so that none of the bucket leaves its GPU.

    Each word is mixed with its place, one to one, so a change to a single word always shows.
    """
    sums = _sums(data)
    words = torch.nn.functional.pad(sums, (0, -len(sums) % 8)).view(torch.int64)
    words = torch.arange(len(words), device=data.device).mul_(_ODD).bitwise_xor_(words)
    for _ in range(2):
        words.bitwise_xor_((words >> 32).bitwise_and_(0xFFFFFFFF)).mul_(_ODD)
    return words.sum(0, keepdim=True)


METHODS = {"xxh3": Tensor.detach, "sums": _sums, "mixed-sums": _mixed_sums}
