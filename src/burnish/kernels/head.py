"""The output head, a slice of the vocabulary at a time, so that its memory does not grow with targets times ids."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.device import device_of
from burnish.kernels.matmul import gradient_of, logits_of, multiply
from burnish.kernels.pointwise import EXCLUDED, softmax_gradient, softmax_sums
from burnish.kernels.seam import Kernel

KEPT_LOGITS = 2  # for each of the head's own weights: what may be kept for the backward pass, however many targets
Compare = Callable[[Tensor, Tensor], Tensor]  # the student's and the teacher's logits [rows, ids] -> [rows]


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the projection: scale them, then cap them softly."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)


@dataclass(frozen=True)
class Head:
    """A model's output head."""

    weight: Tensor  # [vocabulary, width], which gets the gradient
    matrix: Tensor  # what is multiplied: the weight itself, or its copy in `dtype`
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()
    dtype: torch.dtype = torch.float32  # of the matrix products

    def project(self, hidden: Tensor, ids: slice = slice(None)) -> Tensor:
        """Return the logits of some ids, before they are squashed."""
        logits = logits_of(hidden, self.matrix[ids], self.dtype)
        return logits if self.bias is None else logits.add_(self.bias[ids])


@dataclass(frozen=True)
class HeadInputs:
    """Which log-probabilities are wanted, under which distribution."""

    labels: Tensor  # [targets]
    temperature: Tensor | None = None  # [targets]; None is 1
    kept_ids: Tensor | None = None  # [targets, k]: renormalise over these ids; -1 keeps everything


def chunked_head(hidden: Tensor, head: Head, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
    """hidden [targets, width] -> each label's log-probability, and the entropy; both differentiable."""
    keep = KEPT_LOGITS * head.weight.numel() * torch.is_grad_enabled()
    return _ChunkedHead.apply(hidden, head.weight, head.bias, head, inputs, keep)


@Kernel
def sampler_logits(hidden: Tensor, head: Head, layer: nn.Module) -> Tensor:
    """Return all of the logits, before they are squashed. The head's own `layer` may have packed weights."""
    return layer(hidden) if head.dtype == torch.float32 else head.project(hidden)


def _tiles(hidden: Tensor, head: Head) -> list[slice]:
    device, ids = device_of(hidden.device), len(head.weight)
    width = max(device.head_logits // len(hidden) // 192 * 192, device.narrowest_head_tile)
    return [slice(start, min(start + width, ids)) for start in range(0, ids, width)]


def _tile_logits(hidden: Tensor, head: Head, inputs: HeadInputs, ids: slice) -> Tensor:
    logits = head.transform.apply_(head.project(hidden, ids))
    if inputs.temperature is not None:
        logits /= inputs.temperature[:, None]
    if inputs.kept_ids is not None:
        column, inside = _locate(inputs.kept_ids, ids)
        kept = torch.zeros_like(logits).scatter_add_(1, column, inside.float())
        logits.masked_fill_((kept == 0) & (inputs.kept_ids[:, :1] >= 0), EXCLUDED)
    return logits


def _locate(wanted: Tensor, ids: slice) -> tuple[Tensor, Tensor]:
    """The column of each wanted id in a tile, and whether it really lies there."""
    return wanted.clamp(ids.start, ids.stop - 1) - ids.start, (wanted >= ids.start) & (wanted < ids.stop)


class _ChunkedHead(torch.autograd.Function):
    """With z the logits and p their softmax: d logp / dz = onehot - p, and d entropy / dz = -p (z - E[z]).

    The backward pass computes each tile again, except the first few, which are kept within a fixed allowance. The
    weight's gradient goes straight to its `.grad`.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, _: Tensor, __: Tensor | None, head: Head, inputs: HeadInputs, keep: int
    ) -> Any:
        chosen, by_tile, ctx.kept = hidden.new_zeros(len(hidden), 1), [], []
        hidden = hidden.to(device_of(hidden.device).activation_dtype(head.dtype))
        for ids in _tiles(hidden, head):
            logits = _tile_logits(hidden, head, inputs, ids)
            column, inside = _locate(inputs.labels[:, None], ids)
            chosen = torch.where(inside, logits.gather(1, column), chosen)
            by_tile.append(softmax_sums(logits))
            ctx.kept += [logits] if len(hidden) * ids.stop <= keep else []
        peaks, masses, moments = torch.stack(by_tile, 2)
        peak = peaks.amax(1)
        below = peaks - peak[:, None]
        total = (masses * below.exp()).sum(1)
        mean = ((moments + masses * below) * below.exp()).sum(1) / total  # E[z - peak]
        ctx.save_for_backward(hidden, peak, total, mean)
        ctx.head, ctx.inputs = head, inputs
        return chosen[:, 0] - peak - total.log(), total.log() - mean

    @staticmethod
    def backward(ctx: Any, logp_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, peak, total, mean), head, inputs = ctx.saved_tensors, ctx.head, ctx.inputs
        transform, dtype = head.transform, head.dtype
        temperature = torch.ones_like(peak) if inputs.temperature is None else inputs.temperature
        by_logp, by_entropy = (grad * transform.scale / temperature for grad in (logp_grad, entropy_grad))
        constant, slope = (by_entropy * mean - by_logp) / total, -by_entropy / total
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        bias_grad = None if head.bias is None else torch.empty_like(head.bias)
        weight_grad, add = gradient_of(head.weight) if head.weight.requires_grad else (None, False)
        for ids in _tiles(hidden, head):
            logits = ctx.kept.pop(0) if ctx.kept else _tile_logits(hidden, head, inputs, ids)
            if transform.softcap is not None:
                through_cap = 1 - (logits * (temperature[:, None] / transform.softcap)).clamp_(-1, 1).square_()
            column, inside = _locate(inputs.labels, ids)
            grad = softmax_gradient(logits, peak, constant, slope, column, by_logp * inside, hidden.dtype)
            if transform.softcap is not None:
                grad *= through_cap
            if bias_grad is not None:
                bias_grad[ids] = grad.sum(0, dtype=torch.float32)
            multiply(grad, head.matrix[ids], hidden_grad, True, dtype)
            if weight_grad is not None:
                multiply(grad.T, hidden, weight_grad[ids], add, dtype)
        return hidden_grad, None, bias_grad, None, None, None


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
    logits, teacher = student.transform(projected), lesson.head
    logp = logits.gather(1, lesson.labels[rows, None])[:, 0] - logits.logsumexp(1)
    with torch.no_grad():
        taught = teacher.transform.apply_(teacher.project(lesson.hidden[rows]))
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
