"""How far a student's distribution q is from a teacher's p, at each token."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.losses.settings import DistillSettings


@dataclass(frozen=True)
class Divergence:
    settings: DistillSettings
    ids: int  # that the tokenizer has; beyond them, each model has padding of its own

    def __call__(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Logits [rows, at least ids] -> [rows]."""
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
    """Renormalising over the top alone would let the student put any mass on the others, at no cost."""
    return torch.cat([logp.gather(1, top), logp.scatter(1, top, -math.inf).logsumexp(1, keepdim=True)], 1)


def _gap_in_the_tail(p: Tensor, q: Tensor, mass: float) -> Tensor:
    """The share of sum |p - q| that lies on the teacher's least likely tokens (Wu et al. 2024, arXiv:2404.02657)."""
    rising, order = p.exp().sort(1)
    gaps = (rising - q.exp().gather(1, order)).abs()
    return (gaps * (rising.cumsum(1) < mass)).sum(1) / gaps.sum(1).clamp(min=torch.finfo(gaps.dtype).tiny)
