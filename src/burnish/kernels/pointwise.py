"""These are the elementwise kernels: RMS norm, rotary embedding, SwiGLU and the pieces of a softmax."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.seam import Kernel

EXCLUDED = -1e30  # as good as -inf under exp, but 0 times it is not NaN


class HeadNorms(NamedTuple):
    """HeadNorms holds the weights of the RMS norms that some families apply to each query and key."""

    query: Tensor
    key: Tensor
    eps: float


@Kernel
def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Normalise the last axis in fp32, and give the result in `dtype`."""
    return F.rms_norm(x.float(), weight.shape, weight, eps).to(dtype)


@Kernel
def split_heads(
    heads: Tensor, kv_heads: int, cos: Tensor, sin: Tensor, norms: HeadNorms | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split [rows, all heads, dim] into queries, keys and values, and normalise and rotate the first two.

    The angles are [rows, dim], and their second half repeats the first.
    """
    query, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if norms is not None:
        query = rms_norm.twin(query, norms.query, norms.eps, torch.float32)
        key = rms_norm.twin(key, norms.key, norms.eps, torch.float32)
    # The values are copied, or saving them for the backward pass would keep the unrotated queries and keys too.
    return rotated(query, cos, sin).to(heads.dtype), rotated(key, cos, sin).to(heads.dtype), value.contiguous()


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


@Kernel
def swiglu(x: Tensor) -> Tensor:
    """Multiply the second half of the last axis by the SiLU of the first, in fp32."""
    gate, values = x.float().chunk(2, -1)
    return (F.silu(gate) * values).to(x.dtype)


@Kernel
def softmax_sums(logits: Tensor) -> Tensor:
    """Return [3, rows]: each row's peak and, with z the logits less that peak, the sums of exp(z) and z exp(z)."""
    peak = logits.amax(1).clamp(min=EXCLUDED)
    below = (logits - peak[:, None]).clamp_(min=EXCLUDED)
    weights = below.exp()
    return torch.stack([peak, weights.sum(1), below.mul_(weights).sum(1)])


@Kernel
def softmax_gradient(
    logits: Tensor, peak: Tensor, constant: Tensor, slope: Tensor, column: Tensor, extra: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return exp(z) (constant + slope z), where z is the logits less their peak, with `extra` added in `column`.

    All but the logits are [rows]. The logits may be overwritten.
    """
    logits.sub_(peak[:, None]).clamp_(min=-200)
    factor = torch.addcmul(constant[:, None], slope[:, None], logits)
    return logits.exp_().mul_(factor).scatter_add_(1, column[:, None], extra[:, None]).to(dtype)
