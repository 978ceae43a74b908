"""These are the grouped products of a stack of experts. Rows are sorted by expert; `ends` gives each group's end."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.matmul import gradient_of
from burnish.kernels.seam import Kernel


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
