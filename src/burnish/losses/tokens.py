"""Tokens are the input of an objective."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

LARGEST_EXPONENT = 20.0


def bounded_exp(exponent: Tensor) -> Tensor:
    """Return exp with its exponent capped. The gradient passes the cap, so the worst tokens keep their penalty."""
    excess = exponent.detach() - exponent.detach().clamp(max=LARGEST_EXPONENT)
    return (exponent - excess).exp()


@dataclass(frozen=True)
class Tokens:
    """Tokens holds one episode's sampled tokens as tensors of shape [tokens]. `logp` and `entropy` carry gradients."""

    logp: Tensor
    entropy: Tensor
    advantage: Tensor
    anchor_logp: Tensor  # what the ratio is taken against, as the setting loss.anchor chooses
    sampler_logp: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logp - self.anchor_logp

    @property
    def ratio(self) -> Tensor:
        return bounded_exp(self.log_ratio)

    def __getitem__(self, rows: Tensor) -> Tokens:
        return Tokens(*(getattr(self, field.name)[rows] for field in fields(self)))
