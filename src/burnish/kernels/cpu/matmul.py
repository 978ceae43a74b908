"""Matrix products by the C kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.kernels import matmul
from burnish.kernels.cpu import native
from burnish.kernels.cpu.bf16 import multiply_packed, pack, pack_weights, project_packed

SPARE = 32  # panels are filled up to at most this many columns
DEEPEST = 1536  # a longer sum is made in parts, whose panels stay in the cache


def project(rows: Tensor, weights: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    if dtype == torch.bfloat16:
        return project_packed(rows, pack_weights(weights))
    (count, inputs), rows = rows.shape, native.packed_rows(rows)
    sizes = [weight.shape[0] for weight in weights]
    output, panels, offset = rows.new_empty(count, sum(sizes)), rows.new_empty((count + SPARE) * inputs), 0
    for weight, size in zip(weights, sizes, strict=True):
        if weight.shape[1] != inputs or not weight.is_cpu:
            raise ValueError(f"A weight of shape {tuple(weight.shape)} on {weight.device} cannot take {inputs} inputs")
        source, target = (None if offset else rows, rows.stride(0)), (output.data_ptr() + 4 * offset, output.stride(0))
        native.call("project", *source, count, inputs, weight.float().contiguous(), size, *target, panels)
        offset += size
    return output


def logits_of(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return project(hidden, [weight], dtype)


def multiply(left: Tensor, right: Tensor, total: Tensor, add: bool, dtype: torch.dtype = torch.float32) -> Tensor:
    if total.stride(1) != 1:
        return matmul.multiply.twin(left, right, total, add, dtype)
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
