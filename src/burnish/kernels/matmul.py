"""These are the matrix products of a linear layer, and the buffer in which a weight's gradient is summed."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels.seam import Kernel
from burnish.kernels.shards import local


@Kernel
def project(rows: Tensor, weights: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """Multiply rows [n, inputs] by each weight [outputs, inputs] in `dtype`. The result has the type of the rows."""
    narrow = rows.to(dtype)
    parts = [F.linear(narrow, weight.to(dtype)) for weight in weights]
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).to(rows.dtype)


@Kernel
def logits_of(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Project onto an output head, and never round the result to bf16, where a logit of 20 could be off by 0.06.

    A tuned form multiplies in `dtype`. Plain torch would then round the sums too, so this one multiplies in fp32.
    """
    return F.linear(hidden.float(), weight.float())


@Kernel
def multiply(left: Tensor, right: Tensor, total: Tensor, add: bool, dtype: torch.dtype = torch.float32) -> Tensor:
    """Write left @ right, multiplied in `dtype`, into the fp32 `total`, or add it. `left` may be transposed."""
    if dtype == torch.float32:
        return total.addmm_(left, right, beta=int(add))
    product = left.to(dtype) @ right.to(dtype)
    return total.add_(product) if add else total.copy_(product)


def gradient_of(weight: Tensor) -> tuple[Tensor, bool]:
    """Return where this rank sums a weight's gradient, in fp32, and whether that holds anything yet.

    For a parameter that is its `.grad`, which saves a copy. Any other weight's must be given back to autograd.
    """
    if not weight.is_leaf:
        return torch.empty_like(weight), False
    if weight.grad is not None:
        return local(weight.grad), True
    weight.grad_dtype = torch.float32  # Ranks may have gathered the weight itself in bf16.
    weight.grad = torch.empty_like(weight, dtype=torch.float32)
    return local(weight.grad), False
