"""Copies between a GPU and the host, through pinned memory, on the current stream.

The driver copies pageable memory at a fraction of PCIe's speed, and makes the host wait for it.
"""

import functools
import logging

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# torch keeps pinned memory for the life of the process, so large copies go in pieces.
_UPLOAD, _DOWNLOAD = 64 << 20, 256 << 20


def empty(nbytes: int) -> Tensor:
    """Pageable memory, if no more can be pinned: a slow copy is better than half an update."""
    with torch.inference_mode(False):  # or it could not be written outside that mode
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
        _warn_once()
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


@functools.cache
def _warn_once() -> None:
    log.warning(
        "Host memory cannot be pinned, so copies to and from the GPU will be several times"
        " slower. Raise `ulimit -l`, or lower `bucket_size`."
    )


def upload(source: Tensor, out: Tensor) -> None:
    """Flat bytes to a GPU, without a wait. `source` may be written again at once."""
    for start in range(0, len(source), _UPLOAD):
        piece = source[start : start + _UPLOAD]
        # torch does not hand this memory out again until the copy has run.
        out[start : start + _UPLOAD].copy_(empty(len(piece)).copy_(piece), non_blocking=True)


def download(source: Tensor, out: Tensor) -> None:
    """Flat bytes to the host. It waits once for each 256 MiB."""
    for start in range(0, len(source), _DOWNLOAD):
        out[start : start + _DOWNLOAD].copy_(downloaded(source[start : start + _DOWNLOAD]))


def downloaded(source: Tensor) -> Tensor:
    """A GPU's flat bytes in pinned memory, after one wait."""
    out = empty(len(source)).copy_(source, non_blocking=True)
    wait(source.device)
    return out


def moved(source: Tensor, device: torch.device) -> Tensor:
    """Flat bytes on `device`, which they may be already. Only the way to the host waits."""
    if source.is_cuda and device.type == "cpu":
        return downloaded(source)
    if source.is_cpu and device.type == "cuda":
        out = torch.empty_like(source, device=device)
        upload(source, out)
        return out
    return source.to(device)


def wait(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()
