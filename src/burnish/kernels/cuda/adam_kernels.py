"""This Triton kernel runs AdamW on moments that are packed into 16 bits. kernels/packed_adam.py has their format."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width", "first", "skip"])
def packed_adamw(
    weights: tl.tensor, grads: tl.tensor, moments: tl.tensor, count: tl.tensor, width: tl.tensor, first: tl.tensor,
    skip: tl.tensor, grad_scale: tl.tensor, keep: tl.tensor, rate: tl.tensor, fresh1: tl.tensor, beta2: tl.tensor,
    fresh2: tl.tensor, spread: tl.tensor, eps: tl.tensor,
    LOWEST_SQUARE: tl.constexpr, LOWEST_RATIO: tl.constexpr, MOST_GRADIENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Update one block of weights. The counter of the random bits jumps by `skip` after each row."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    codes = tl.load(moments + at, inside, 0).to(tl.int32)
    square = (((codes & 1023) + LOWEST_SQUARE) << 20).to(tl.float32, bitcast=True)
    lifted = (((codes >> 10 & 31) + LOWEST_RATIO) << 21).to(tl.float32, bitcast=True)
    size = tl.minimum(lifted - 0.125, lifted * 0.5) * tl.sqrt_rn(square)
    mean, grad = tl.where(codes < 0, -size, size), tl.load(grads + at, inside, 0.0) * grad_scale

    grad = tl.minimum(tl.maximum(grad, -MOST_GRADIENT), MOST_GRADIENT)
    mean += (grad - mean) * fresh1
    square = square * beta2 + grad * grad * fresh2
    change = tl.div_rn(mean * rate, tl.sqrt_rn(square) * spread + eps)
    tl.store(weights + at, tl.load(weights + at, inside, 0.0) * keep - change, inside)

    noise = (first + at + at // width * skip).to(tl.uint32, bitcast=True)
    noise = (noise ^ noise >> 16) * 0x85EBCA6B
    noise = (noise ^ noise >> 13) * 0xC2B2AE35
    noise = (noise ^ noise >> 16).to(tl.int32, bitcast=True)
    low = ((square.to(tl.int32, bitcast=True) + (noise >> 12 & 0xFFFFF)) >> 20) - LOWEST_SQUARE
    low = tl.minimum(tl.maximum(low, 0), 1023)
    ratio = tl.div_rn(tl.abs(mean), tl.sqrt_rn(((low + LOWEST_SQUARE) << 20).to(tl.float32, bitcast=True)))
    lifted = tl.maximum(ratio + 0.125, ratio * 2)
    high = tl.minimum(((lifted.to(tl.int32, bitcast=True) + ((noise & 0xFFF) << 9 | 256)) >> 21) - LOWEST_RATIO, 31)
    tl.store(moments + at, (mean.to(tl.int32, bitcast=True) >> 31 << 15 | high << 10 | low).to(tl.int16), inside)
