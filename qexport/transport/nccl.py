"""A bare NCCL communicator, to join the kind that vLLM makes outside `torch.distributed`."""

import ctypes
import functools
import os
import threading
import time
from typing import Any

import torch
from torch import Tensor

from qexport.errors import TransferError, UnsupportedError
from qexport.transport.deadline import Deadline, in_background

UNIQUE_ID_BYTES = 128
_UINT8, _FLOAT32, _SUM = 1, 7, 0
_SUCCESS, _IN_PROGRESS = 0, 7


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


_POINTER, _INT, _SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_COLLECTIVE = (_POINTER, _POINTER, _SIZE, _INT, _INT, _POINTER, _POINTER)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetUniqueId": (ctypes.POINTER(_UniqueId),),
    "ncclCommInitRank": (ctypes.POINTER(_POINTER), _INT, _UniqueId, _INT),
    "ncclAllReduce": _COLLECTIVE,
    "ncclBroadcast": _COLLECTIVE,
    "ncclCommAbort": (_POINTER,),
}


class Communicator:
    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise UnsupportedError(
                "The engine takes weights over NCCL only, and this process has no GPU."
            )
        self.device = device
        self._handle, self._closed = _POINTER(), False
        self._stream = torch.cuda.Stream(device)
        self._lock = threading.Lock()  # an abort frees what the handle points to

    def unique_id(self) -> bytes:
        found = _UniqueId()
        _call("ncclGetUniqueId", ctypes.byref(found))
        return bytes(found)

    def join(self, unique_id: bytes, rank: int, size: int, seconds: float) -> None:
        """NCCL's handshake has no timeout, so call this on a thread that can be left behind."""
        self._rank, handle = rank, _POINTER()
        with torch.cuda.device(self.device):
            identity = _UniqueId.from_buffer_copy(unique_id)
            _call("ncclCommInitRank", ctypes.byref(handle), size, identity, rank)
        self._handle = handle
        if self._closed:
            self.close()
        # vLLM's ranks warm a new communicator up with this sum, and wait for ours.
        zero = torch.zeros(1, dtype=torch.float32, device=self.device)
        self._run("ncclAllReduce", [zero], _FLOAT32, _SUM, seconds)

    def broadcast(self, pieces: list[Tensor], seconds: float) -> None:
        """Send each flat `uint8` piece in turn. On the wire, NCCL's broadcast has no dtype."""
        self._run("ncclBroadcast", pieces, _UINT8, self._rank, seconds)

    def close(self) -> None:
        with self._lock:
            handle, self._handle, self._closed = self._handle, _POINTER(), True
        if handle:
            in_background(_call, "ncclCommAbort", handle)

    def _run(self, name: str, pieces: list[Tensor], dtype: int, how: int, seconds: float) -> None:
        deadline, stream = Deadline(seconds), self._stream
        stream.wait_stream(torch.cuda.current_stream(self.device))
        try:
            self._check()
            with torch.cuda.device(self.device):
                for piece in pieces:
                    at = piece.data_ptr()
                    _call(name, at, at, len(piece), dtype, how, self._handle, stream.cuda_stream)
            while not stream.query():
                self._check()
                deadline.left("the broadcast")
                time.sleep(1e-4)
            self._check()  # an abort ends the kernels too
        except BaseException:
            for piece in pieces:  # or torch would hand out memory that a kernel still uses
                piece.record_stream(stream)
            raise

    def _check(self) -> None:
        """A lost peer shows here, while its kernel would wait for ever."""
        code = _INT()
        with self._lock:
            if self._closed:
                raise TransferError("The NCCL communicator was closed.")
            _call("ncclCommGetAsyncError", self._handle, ctypes.byref(code))
        if code.value not in (_SUCCESS, _IN_PROGRESS):
            raise _error("NCCL", code.value)


@functools.cache
def _library() -> ctypes.CDLL:
    # A CUDA build of torch has loaded the library already, so its name is enough.
    path = os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2"
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise UnsupportedError(f"Cannot load NCCL: {error}. Set VLLM_NCCL_SO_PATH.") from error
    for name, arguments in SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_library(), name)(*arguments):
        raise _error(name, code)


def _error(what: str, code: int) -> TransferError:
    return TransferError(f"{what} failed: {_library().ncclGetErrorString(code).decode()}")
