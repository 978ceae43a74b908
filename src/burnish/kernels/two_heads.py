"""A student's output head beside a teacher's, a few targets at a time, so that no logits are held for all of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.head import Squash, logits_of
from burnish.kernels.matmul import gradient_of, multiply

CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**26}
Compare = Callable[[Tensor, Tensor], Tensor]  # the student's and the teacher's logits [rows, ids] -> [rows]


@dataclass(frozen=True)
class Head:
    """All that gives a model's logits for some targets."""

    hidden: Tensor  # [targets, width]
    weight: Tensor
    bias: Tensor | None
    squash: Squash
    dtype: torch.dtype

    def projected(self, rows: slice) -> Tensor:
        logits = logits_of(self.hidden[rows], self.weight, self.dtype)
        return logits if self.bias is None else logits.add_(self.bias)


def compared(student: Head, teacher: Head, labels: Tensor, compare: Compare) -> tuple[Tensor, Tensor]:
    """The student's log-probability of each label, and the comparison; both differentiable in the student."""
    return _Compared.apply(student.hidden, student.weight, student.bias, student, teacher, labels, compare)


def _chunks(*heads: Head) -> Iterator[slice]:
    hidden = heads[0].hidden
    rows = max(CHUNK_ELEMENTS[hidden.device.type] // max(len(head.weight) for head in heads), 1)
    return (slice(start, start + rows) for start in range(0, len(hidden), rows))


class _Compared(torch.autograd.Function):
    """The backward pass computes each chunk again. The weight's gradient goes straight to its `.grad`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor, __: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
        student, teacher, labels, compare = others

        def vectors(projected: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            logits = student.squash(projected)
            logp = logits.gather(1, labels[rows, None])[:, 0] - logits.logsumexp(1)
            return logp, compare(logits, teacher.squash.apply_(teacher.projected(rows)))

        student = replace(student, hidden=hidden.detach())
        ctx.student, ctx.chunks, ctx.vectors = student, list(_chunks(student, teacher)), vectors
        logp, comparison = zip(*(vectors(student.projected(rows), rows) for rows in ctx.chunks), strict=True)
        return torch.cat(logp), torch.cat(comparison)

    @staticmethod
    def backward(ctx: Any, logp_grad: Tensor, comparison_grad: Tensor) -> tuple[Tensor | None, ...]:
        student: Head = ctx.student
        hidden_grad, bias_grad = torch.empty_like(student.hidden), None
        for rows in ctx.chunks:
            projected = student.projected(rows).requires_grad_()
            with torch.enable_grad():
                vectors = ctx.vectors(projected, rows)
            (grad,) = torch.autograd.grad(vectors, projected, (logp_grad[rows], comparison_grad[rows]))
            multiply(grad, student.weight, hidden_grad[rows], False, student.dtype)
            if ctx.needs_input_grad[1]:
                multiply(grad.T, student.hidden[rows], *gradient_of(student.weight), student.dtype)
            if ctx.needs_input_grad[2]:
                bias_grad = grad.sum(0) + (0 if bias_grad is None else bias_grad)
        del ctx.student, ctx.vectors  # or they would last as long as the scores do
        return hidden_grad, None, bias_grad, None, None, None, None
