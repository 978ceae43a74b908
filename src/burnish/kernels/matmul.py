"""The three matrix products of a linear layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.kernels import native
from burnish.kernels.bf16 import multiply_packed, pack, pack_weights, project_packed

SPARE = 32  # panels are filled up to at most this many columns
DEEPEST = 1536  # a longer sum is made in parts, whose panels stay in the cache


def project(rows: Tensor, weights: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """fp32 rows [n, inputs] times each weight [outputs, inputs], in `dtype`, side by side: [n, all outputs] in fp32."""
    if not native.serves(rows):
        rows = rows.to(dtype)
        parts = [F.linear(rows, weight.to(dtype)) for weight in weights]
        return (torch.cat(parts, 1) if parts[1:] else parts[0]).float()
    if dtype == torch.bfloat16:
        return project_packed(rows, pack_weights(weights))
    (count, inputs), rows = rows.shape, native.packed_rows(rows)
    sizes = [weight.shape[0] for weight in weights]
    output, panels, offset = rows.new_empty(count, sum(sizes)), rows.new_empty((count + SPARE) * inputs), 0
    for weight, size in zip(weights, sizes, strict=True):
        if weight.shape[1] != inputs or not native.serves(weight):
            raise ValueError(f"A {weight.dtype} weight of shape {tuple(weight.shape)} cannot take {inputs} inputs")
        source, target = (None if offset else rows, rows.stride(0)), (output.data_ptr() + 4 * offset, output.stride(0))
        native.call("project", *source, count, inputs, weight.contiguous(), size, *target, panels)
        offset += size
    return output


def multiply(left: Tensor, right: Tensor, total: Tensor, add: bool, dtype: torch.dtype = torch.float32) -> Tensor:
    """Write left @ right, multiplied in `dtype`, into the fp32 `total`, or add it. `left` may be transposed."""
    if not (native.serves(left) and total.stride(1) == 1):
        if dtype == torch.float32:
            return total.addmm_(left, right, beta=int(add))
        product = left.to(dtype) @ right.to(dtype)
        return total.add_(product) if add else total.copy_(product)
    if dtype == torch.bfloat16:
        return multiply_packed(pack(left, right=False), pack(right.T, right=True), total, add)
    (rows, depth), columns, right = left.shape, right.shape[1], native.packed_rows(right)
    transposed = left.stride(1) != 1
    stored = native.packed_rows(left.T) if transposed else left
    part = -(-depth // -(-depth // DEEPEST))
    scratch = [left.new_empty((size + SPARE) * part) for size in (columns, rows)[: 1 + transposed]]
    for start in range(0, depth, part):
        a, b = stored[start:] if transposed else stored[:, start:], right[start : start + part]
        operands = (a, stored.stride(0), b, b.stride(0), rows, len(b), columns, total, total.stride(0))
        native.call("multiply_transposed" if transposed else "multiply", *operands, add or start > 0, *scratch)
    return total


def gradient_of(weight: Tensor) -> tuple[Tensor, bool]:
    """Where a parameter's gradient is summed, and whether that holds anything yet. Summing there saves a copy.

    A rank's part of a split weight is no leaf, so its gradient is new, and must be given back to autograd.
    """
    if not weight.is_leaf:
        return torch.empty_like(weight), False
    if weight.grad is not None:
        return weight.grad, True
    weight.grad = torch.empty_like(weight)
    return weight.grad, False
