"""This module makes an AdamW update of a matrix whose two moments are packed into 16 bits for each weight.

    bit 15       the sign of the first moment
    bits 10-14   the first moment's size over the root of the second: steps of 1/32 up to 1/8, then 4 to an octave to 14
    bits 0-9     the second moment: 8 levels to an octave, from 2^-108 to 2^20

A level is the leading bits of an fp32 number, so adding random low bits before they are cut off rounds it without
bias. No scale is shared between weights. So an outlier costs its neighbours nothing, and a tensor can be cut anywhere.
The first moment is bounded by the second, so no rounding of the second can blow an update up.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from burnish.kernels.adam import Update
from burnish.kernels.seam import Kernel

# The C and Triton forms repeat these numbers. A level is an fp32 number's bits, shifted right, less the lowest level's.
SQUARE_SHIFT, LOWEST_SQUARE, SQUARE_LEVELS = 20, (127 - 108) << 3, 1024
RATIO_SHIFT, LOWEST_RATIO, RATIO_LEVELS = 21, (127 - 3) << 2, 32
MOST_GRADIENT = 512.0  # An element is clipped to this, since a second moment that overflowed would be too small.
CACHED = 2**17  # how many weights plain torch takes at once on a CPU, so that its temporaries stay in the cache


class Key(NamedTuple):
    """A Key gives the element at (row, column) the random bits of the counter first + row * stride + column."""

    first: int
    stride: int


class Coefficients(NamedTuple):
    """Coefficients holds the numbers of one update, in the order in which the tuned forms take them."""

    grad_scale: float
    keep: float  # what the weight decay leaves of a weight
    rate: float  # with the first moment's bias correction
    fresh1: float  # 1 - beta1
    beta2: float
    fresh2: float  # 1 - beta2
    spread: float  # the bias correction of the second moment's root
    eps: float

    @classmethod
    def of(cls, update: Update, step: int) -> "Coefficients":
        """Return the coefficients of a parameter's `step`th update, counted from 1."""
        beta1, beta2 = update.betas
        keep, rate, spread = 1 - update.rate * update.decay, update.rate / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return cls(update.grad_scale, keep, rate, 1 - beta1, beta2, 1 - beta2, spread, update.eps)


@Kernel
def packed_adamw_(weight: Tensor, grad: Tensor, moments: Tensor, by: Coefficients, key: Key) -> None:
    """Update contiguous [rows, width] weights and their int16 moments in place. Only what is stored is rounded."""
    rows = max(CACHED // weight.shape[1], 1) if weight.is_cpu else len(weight)
    for row in range(0, len(weight), rows):
        own = slice(row, row + rows)
        _update_(weight[own], grad[own], moments[own], by, Key(key.first + row * key.stride, key.stride))


def _update_(weight: Tensor, grad: Tensor, moments: Tensor, by: Coefficients, key: Key) -> None:
    (mean, square), grad = unpack(moments), (grad * by.grad_scale).clamp_(-MOST_GRADIENT, MOST_GRADIENT)
    mean += (grad - mean) * by.fresh1
    square = square * by.beta2 + grad * grad * by.fresh2
    weight.mul_(by.keep).sub_(mean * by.rate / (square.sqrt() * by.spread + by.eps))
    moments.copy_(pack(mean, square, random_bits(key, weight)))


def unpack(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first and the second moment in fp32. Zeros stand for 0 and the lowest second moment."""
    codes = moments.int()
    square = _value(codes & SQUARE_LEVELS - 1, LOWEST_SQUARE, SQUARE_SHIFT)
    lifted = _value(codes >> 10 & RATIO_LEVELS - 1, LOWEST_RATIO, RATIO_SHIFT)
    size = torch.minimum(lifted - 0.125, lifted * 0.5) * square.sqrt()
    return torch.where(codes < 0, -size, size), square


def pack(mean: Tensor, square: Tensor, noise: Tensor) -> Tensor:
    """Round two moments at random, by 20 and by 12 of the 32 bits in `noise`, and return them as one int16."""
    low = _level(square, noise >> 12 & 0xFFFFF, LOWEST_SQUARE, SQUARE_SHIFT, SQUARE_LEVELS)
    ratio = mean.abs() / _value(low, LOWEST_SQUARE, SQUARE_SHIFT).sqrt()
    lifted = torch.maximum(ratio + 0.125, ratio * 2)  # This puts all ratios below 1/8 in one octave, with 0 as a level.
    high = _level(lifted, (noise & 0xFFF) << 9 | 256, LOWEST_RATIO, RATIO_SHIFT, RATIO_LEVELS)
    return (mean.view(torch.int32) >> 31 << 15 | high << 10 | low).short()


def random_bits(key: Key, like: Tensor) -> Tensor:
    """Return 32 random bits for each element of a matrix: its counter, mixed by MurmurHash3's finaliser."""
    rows, columns = (torch.arange(size, dtype=torch.int32, device=like.device) for size in like.shape)
    bits = (rows * as_int32(key.stride) + as_int32(key.first))[:, None] + columns
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift & (1 << 32 - shift) - 1) * as_int32(factor)
    return bits ^ bits >> 16 & 0xFFFF


def as_int32(number: int) -> int:
    """Return the signed integer that has a number's lowest 32 bits."""
    return (number + 2**31) % 2**32 - 2**31


def _level(value: Tensor, noise: Tensor, lowest: int, shift: int, levels: int) -> Tensor:
    return ((value.view(torch.int32) + noise >> shift) - lowest).clamp_(0, levels - 1)


def _value(level: Tensor, lowest: int, shift: int) -> Tensor:
    return (level + lowest << shift).view(torch.float32)
