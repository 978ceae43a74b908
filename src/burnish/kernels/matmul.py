"""These are the matrix products of linear layers and of experts, and the buffer that sums a weight's gradient.

A stack of experts makes a grouped product. Its rows are sorted by expert, and `ends` gives each group's end.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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


@Kernel
def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of rows [n, inputs] by its own one of matrices [groups, inputs, outputs]."""
    return torch.cat([rows[group] @ matrix for group, matrix in zip(_groups(ends), matrices, strict=True)])


@Kernel
def grouped_gradient_(left: Tensor, right: Tensor, ends: Tensor, total: Tensor, add: bool) -> Tensor:
    """Write each group's left.T @ right into its own matrix of the fp32 `total`, or add it."""
    for group, own in zip(_groups(ends), total, strict=True):
        own.addmm_(left[group].T.float(), right[group].float(), beta=int(add))
    return total


def _groups(ends: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def grouped_linear(rows: Tensor, stack: Tensor, copy: Callable[[], Tensor], ends: Tensor, transposed: bool) -> Tensor:
    """Apply a stack of weights [groups, outputs, inputs], or [groups, inputs, outputs] if it is `transposed`.

    `copy` gives the stack in the type of the rows. The stack's gradient goes straight to its `.grad`.
    """
    return _GroupedLinear.apply(rows, stack, copy, ends, transposed)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, copy: Any, ends: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(rows if stack.requires_grad else None, ends)
        ctx.stack, ctx.copy, ctx.transposed = stack, copy, transposed
        return grouped_product(rows, copy() if transposed else copy().mT, ends)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends), output_grad = ctx.saved_tensors, output_grad.contiguous()
        if rows is not None:
            left, right = (rows, output_grad) if ctx.transposed else (output_grad, rows)
            grouped_gradient_(left, right, ends, *gradient_of(ctx.stack))
        rows_grad = grouped_product(output_grad, ctx.copy().mT if ctx.transposed else ctx.copy(), ends)
        return rows_grad, None, None, None, None
