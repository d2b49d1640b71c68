"""Names of torch dtypes, as plans and buckets write them."""

import torch

from qexport.errors import InputError

_BY_NAME = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}

COMPUTE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if name not in _BY_NAME:
        raise InputError(f"{name!r} is not a torch dtype.")
    return _BY_NAME[name]
