"""Usage: nccl_interface FOLDER

Writes vLLM's declarations of NCCL's functions, and qexport's, to FOLDER/result.
"""

import ctypes

import torch
from results import hand_back
from vllm.distributed.device_communicators import pynccl_wrapper as theirs

from qexport.transport import nccl as ours


def shapes(arguments):
    return [[ctypes.sizeof(it), issubclass(it, ctypes.Structure)] for it in arguments]


declared = {it.name: it.argtypes for it in theirs.NCCLLibrary.exported_functions}
number = theirs.ncclDataTypeEnum.from_torch
result = {
    "ours": [
        {name: shapes(it) for name, it in ours.SIGNATURES.items()},
        ours._UINT8,
        ours._FLOAT32,
        ours._SUM,
    ],
    "theirs": [
        {name: shapes(declared[name]) for name in ours.SIGNATURES},
        number(torch.uint8),
        number(torch.float32),
        theirs.ncclRedOpTypeEnum.ncclSum,
    ],
}
hand_back(result)
