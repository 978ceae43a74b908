"""This module holds the losses that learn from demonstrations: those of SFT and distillation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.core.records import Metrics
from burnish.core.targets import Array, Scores, Targets
from burnish.losses.reduce import Divisors, Terms, masked_reduce
from burnish.losses.settings import DistillSettings


class ImitationLoss:
    """ImitationLoss is the mean cross-entropy over an update's tokens, optionally mixed with a teacher's divergence."""

    needs_preview = needs_start = sampled = False

    def __init__(self, divergence_weight: float = 0.0) -> None:
        self._share = divergence_weight

    def active(self, targets: Targets[Array]) -> Array:
        return targets.eligible

    def divisors(self, targets: Targets[Tensor], preview: Tensor | None) -> Divisors:
        return Divisors.of(targets)

    def __call__(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> Terms:
        figures = self.by_token(scores)
        loss = masked_reduce(figures.pop("loss"), targets.eligible, weights=targets.weight, divisor=divisors.tokens)
        return Terms(loss, figures)

    def by_token(self, scores: Scores[Any]) -> dict[str, Any]:
        """Return the loss and its statistics, each [targets]. The scores may be tensors or arrays."""
        if not self._share:
            return {"loss": -scores.logp} | ({} if scores.entropy is None else {"entropy": scores.entropy})
        assert scores.divergence is not None
        loss = (1 - self._share) * -scores.logp + self._share * scores.divergence
        return {"loss": loss, "cross_entropy": -scores.logp, "divergence": scores.divergence}

    def report(self, sums: Mapping[str, float], passed: int, skipped: Targets[Array]) -> Metrics:
        return {name: total / passed for name, total in sums.items()}


@dataclass(frozen=True)
class Divergence:
    """A Divergence compares the student's next-token distribution with the teacher's, for distillation."""

    settings: DistillSettings
    ids: int  # the size of the tokenizer's vocabulary; beyond it, each model has its own padding

    def __call__(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the divergence of each row, [rows], from two sets of logits, each [rows, at least ids]."""
        settings = self.settings
        q = (student[:, : self.ids] / settings.temperature).log_softmax(1)
        p = (teacher[:, : self.ids] / (settings.temperature * settings.teacher_temperature)).log_softmax(1)
        if settings.top_k is not None and settings.top_k < self.ids:
            top = p.topk(settings.top_k).indices
            p, q = _and_the_rest(p, top), _and_the_rest(q, top)
        match settings.divergence:
            case "forward_kl":
                return _kl(p, q)
            case "reverse_kl":
                return _kl(q, p)
            case "js":
                middle = _mixed(p, q, 0.5)
                return (_kl(p, middle) + _kl(q, middle)) / 2
            case "skewed_forward_kl":
                return _kl(p, _mixed(p, q, settings.skew))
            case "skewed_reverse_kl":
                return _kl(q, _mixed(q, p, settings.skew))
            case "adaptive_kl":
                return torch.lerp(_kl(p, q), _kl(q, p), _gap_in_the_tail(p, q.detach(), settings.tail_mass))


def _kl(a: Tensor, b: Tensor) -> Tensor:
    return (a.exp() * (a - b)).sum(1)


def _mixed(a: Tensor, b: Tensor, share: float) -> Tensor:
    return torch.logaddexp(a + math.log(share), b + math.log1p(-share))


def _and_the_rest(logp: Tensor, top: Tensor) -> Tensor:
    """Keep the top tokens and pool the rest. Renormalising the top alone would leave the mass on the rest unchecked."""
    return torch.cat([logp.gather(1, top), logp.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)], 1)


def _gap_in_the_tail(p: Tensor, q: Tensor, mass: float) -> Tensor:
    """Return the share of sum |p - q| on the teacher's least likely tokens (Wu et al. 2024, arXiv:2404.02657)."""
    rising, order = p.exp().sort(1)
    gaps = (rising - q.exp().gather(1, order)).abs()
    return (gaps * (rising.cumsum(1) < mass)).sum(1) / gaps.sum(1).clamp(min=torch.finfo(gaps.dtype).tiny)
