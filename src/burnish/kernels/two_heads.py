"""A student's output head beside a teacher's, a few targets at a time, so that no logits are held for all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.device import device_of
from burnish.kernels.head import Head
from burnish.kernels.matmul import gradient_of, multiply

Compare = Callable[[Tensor, Tensor], Tensor]  # the student's and the teacher's logits [rows, ids] -> [rows]


@dataclass(frozen=True)
class Lesson:
    """What a student's logits are held against."""

    hidden: Tensor  # the teacher's, [targets, width]
    head: Head  # the teacher's
    labels: Tensor
    compare: Compare


def compared(hidden: Tensor, student: Head, lesson: Lesson) -> tuple[Tensor, Tensor]:
    """The student's log-probability of each label, and the comparison; both differentiable in the student."""
    return _Compared.apply(hidden, student.weight, student.bias, student, lesson)


def _chunks(hidden: Tensor, *heads: Head) -> list[slice]:
    rows = max(device_of(hidden.device).compared_logits // max(len(head.weight) for head in heads), 1)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _vectors(projected: Tensor, student: Head, lesson: Lesson, rows: slice) -> tuple[Tensor, Tensor]:
    logits, teacher = student.squash(projected), lesson.head
    logp = logits.gather(1, lesson.labels[rows, None])[:, 0] - logits.logsumexp(1)
    with torch.no_grad():
        taught = teacher.squash.apply_(teacher.project(lesson.hidden[rows]))
    return logp, lesson.compare(logits, taught)


class _Compared(torch.autograd.Function):
    """The backward pass computes each chunk again. The weight's gradient goes straight to its `.grad`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor, __: Tensor | None, student: Head, lesson: Lesson) -> Any:
        ctx.inputs, chunks = (hidden.detach(), student, lesson), _chunks(hidden, student, lesson.head)
        parts = [_vectors(student.project(hidden[rows]), student, lesson, rows) for rows in chunks]
        return tuple(torch.cat(column) for column in zip(*parts, strict=True))

    @staticmethod
    def backward(ctx: Any, logp_grad: Tensor, comparison_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, student, lesson = ctx.inputs
        hidden_grad, bias_grad = torch.empty_like(hidden), None
        for rows in _chunks(hidden, student, lesson.head):
            projected = student.project(hidden[rows]).requires_grad_()
            with torch.enable_grad():
                vectors = _vectors(projected, student, lesson, rows)
            (grad,) = torch.autograd.grad(vectors, projected, (logp_grad[rows], comparison_grad[rows]))
            multiply(grad, student.matrix, hidden_grad[rows], False, student.dtype)
            if ctx.needs_input_grad[1]:
                multiply(grad.T, hidden[rows], *gradient_of(student.weight), student.dtype)
            if ctx.needs_input_grad[2]:
                bias_grad = grad.sum(0) + (0 if bias_grad is None else bias_grad)
        del ctx.inputs  # or they would last as long as the scores do
        return hidden_grad, None, bias_grad, None, None
