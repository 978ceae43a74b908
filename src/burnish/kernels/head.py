"""The output head, a slice of the vocabulary at a time, so that its memory does not grow with targets times ids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.kernels import native
from burnish.kernels.matmul import gradient_of, multiply, project
from burnish.kernels.pointwise import EXCLUDED, softmax_gradient_, softmax_sums

TILE_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}  # on a CPU, logits that stay in its cache
NARROWEST_TILE = 384
KEPT_LOGITS = 2  # for each of the head's own weights: what may be kept for the backward pass, however many targets


@dataclass(frozen=True)
class Squash:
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
class Question:
    """Which log-probabilities are wanted, under which distribution."""

    labels: Tensor  # [targets]
    temperature: Tensor | None = None  # [targets]; None is 1
    kept_ids: Tensor | None = None  # [targets, k]: renormalise over these ids; -1 keeps everything
    squash: Squash = Squash()
    dtype: torch.dtype = torch.float32  # of the matrix products


def chunked_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, question: Question) -> tuple[Tensor, Tensor]:
    """hidden [targets, width] -> each label's log-probability, and the entropy; both differentiable."""
    return _ChunkedHead.apply(hidden, weight, bias, question, KEPT_LOGITS * weight.numel() * torch.is_grad_enabled())


def logits_of(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Never rounded to bf16, where a logit of 20 would be off by up to 0.06. On a CPU, torch would round the sums."""
    if hidden.is_cuda and dtype != torch.float32:
        return torch.mm(hidden.to(dtype), weight.to(dtype).T, out_dtype=torch.float32)
    return project(hidden, [weight], dtype if native.serves(hidden) else torch.float32)


def _tiles(hidden: Tensor, weight: Tensor) -> list[slice]:
    width = max(TILE_ELEMENTS[hidden.device.type] // len(hidden) // 192 * 192, NARROWEST_TILE)
    return [slice(start, min(start + width, len(weight))) for start in range(0, len(weight), width)]


def _tile_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, question: Question, ids: slice) -> Tensor:
    logits = logits_of(hidden, weight[ids], question.dtype)
    if bias is not None:
        logits += bias[ids]
    question.squash.apply_(logits)
    if question.temperature is not None:
        logits /= question.temperature[:, None]
    if question.kept_ids is not None:
        column, inside = _locate(question.kept_ids, ids)
        kept = torch.zeros_like(logits).scatter_add_(1, column, inside.float())
        logits.masked_fill_((kept == 0) & (question.kept_ids[:, :1] >= 0), EXCLUDED)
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
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, question: Question, keep: int) -> Any:
        chosen, by_tile, ctx.kept = hidden.new_zeros(len(hidden), 1), [], []
        for ids in _tiles(hidden, weight):
            logits = _tile_logits(hidden, weight, bias, question, ids)
            column, inside = _locate(question.labels[:, None], ids)
            chosen = torch.where(inside, logits.gather(1, column), chosen)
            by_tile.append(softmax_sums(logits))
            ctx.kept += [logits] if len(hidden) * ids.stop <= keep else []
        peaks, masses, moments = torch.stack(by_tile, 2)
        peak = peaks.amax(1)
        below = peaks - peak[:, None]
        total = (masses * below.exp()).sum(1)
        mean = ((moments + masses * below) * below.exp()).sum(1) / total  # E[z - peak]
        ctx.save_for_backward(hidden, bias, peak, total, mean)
        ctx.weight, ctx.question = weight, question
        return chosen[:, 0] - peak - total.log(), total.log() - mean

    @staticmethod
    def backward(ctx: Any, logp_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, bias, peak, total, mean), weight, question = ctx.saved_tensors, ctx.weight, ctx.question
        squash, dtype = question.squash, question.dtype
        temperature = torch.ones_like(peak) if question.temperature is None else question.temperature
        by_logp, by_entropy = (grad * squash.scale / temperature for grad in (logp_grad, entropy_grad))
        constant, slope = (by_entropy * mean - by_logp) / total, -by_entropy / total
        hidden_grad, bias_grad = torch.zeros_like(hidden), None if bias is None else torch.empty_like(bias)
        weight_grad, add = gradient_of(weight) if weight.requires_grad else (None, False)
        for ids in _tiles(hidden, weight):
            logits = ctx.kept.pop(0) if ctx.kept else _tile_logits(hidden, weight, bias, question, ids)
            if squash.softcap is not None:
                through_cap = 1 - (logits * (temperature[:, None] / squash.softcap)).clamp_(-1, 1).square_()
            column, inside = _locate(question.labels[:, None], ids)
            grad = softmax_gradient_(logits, peak, constant, slope).scatter_add_(1, column, by_logp[:, None] * inside)
            if squash.softcap is not None:
                grad *= through_cap
            if bias_grad is not None:
                bias_grad[ids] = grad.sum(0)
            grad = grad if native.serves(grad) else grad.to(dtype)
            multiply(grad, weight[ids], hidden_grad, True, dtype)
            if weight_grad is not None:
                multiply(grad.T, hidden, weight_grad[ids], add, dtype)
        return hidden_grad, None, bias_grad, None, None
