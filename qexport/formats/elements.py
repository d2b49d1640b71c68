"""The small floats and the nibble order that several formats share."""

import torch
from torch import Tensor

E4M3_MAX = 448.0
E2M1_MAX = 6.0


def round_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()


def e4m3_to_codes(levels: Tensor) -> Tensor:
    return levels.to(torch.float8_e4m3fn).view(torch.uint8)


def e4m3_from_codes(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def round_e2m1(values: Tensor) -> Tensor:
    """The nearest of ±(0, 0.5, 1, 1.5, 2, 3, 4, 6), with ties going to the even code."""
    values = values.clamp(-E2M1_MAX, E2M1_MAX)
    size = values.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return (values / step).round() * step


def e2m1_to_codes(levels: Tensor) -> Tensor:
    size = levels.abs()
    index = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    return pack_nibbles(index.to(torch.uint8) | (levels.signbit().to(torch.uint8) << 3))


def e2m1_from_codes(codes: Tensor) -> Tensor:
    nibbles = unpack_nibbles(codes)
    index = (nibbles & 7).float()
    size = torch.where(index < 4, index / 2, torch.where(index < 6, index - 2, index * 2 - 8))
    return torch.where(nibbles >= 8, -size, size)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """uint8 [rows, cols] to [rows, cols / 2], with the even column in the low nibble."""
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_nibbles(codes: Tensor) -> Tensor:
    return torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)


def divide(dividend: Tensor | float, divisor: Tensor | float) -> Tensor:
    """A true division. With a Python number on one side, torch may multiply by a reciprocal."""
    if not isinstance(dividend, Tensor):
        assert isinstance(divisor, Tensor)
        return torch.full_like(divisor, dividend) / divisor
    if not isinstance(divisor, Tensor):
        return dividend / torch.full_like(dividend, divisor)
    return dividend / divisor
