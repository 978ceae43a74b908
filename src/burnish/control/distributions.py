"""Distributions over actions, from a network's outputs. They take half the operations of torch's own, or fewer."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

LOG_ROOT_TAU = math.log(math.tau) / 2
LOG_STD_RANGE = (-5.0, 2.0)
NEARLY_ONE = 0.999  # a demonstration's action may lie on its bound, which tanh never reaches


class Categorical:
    def __init__(self, logits: Tensor) -> None:
        self._logp = logits.log_softmax(-1)

    def mode(self) -> Tensor:
        return self._logp.argmax(-1)

    def sample(self) -> Tensor:
        return (self._logp - torch.empty_like(self._logp).exponential_().log_()).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._logp.gather(-1, action[..., None])[..., 0]

    def entropy(self) -> Tensor:
        return -(self._logp.exp() * self._logp).sum(-1)

    def kl(self, other: Self) -> Tensor:
        return (self._logp.exp() * (self._logp - other._logp)).sum(-1)


class Gaussian:
    """The outputs are the means, then the logarithms of the deviations."""

    def __init__(self, outputs: Tensor) -> None:
        self._mean, log_std = outputs.chunk(2, -1)
        self._log_std = log_std.clamp(*LOG_STD_RANGE)

    def mode(self) -> Tensor:
        return self._mean

    def sample(self) -> Tensor:
        return self._mean + self._log_std.exp() * torch.randn_like(self._mean)

    def log_prob(self, action: Tensor) -> Tensor:
        return -(((action - self._mean) / self._log_std.exp()).square() / 2 + self._log_std + LOG_ROOT_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_std + (LOG_ROOT_TAU + 0.5)).sum(-1)

    def kl(self, other: Self) -> Tensor:
        wider = other._log_std - self._log_std
        shift = (self._mean - other._mean) / other._log_std.exp()
        return (wider + ((-2 * wider).exp() + shift.square() - 1) / 2).sum(-1)


class Squashed:
    """The tanh of a Gaussian."""

    def __init__(self, outputs: Tensor) -> None:
        self._inner = Gaussian(outputs)

    def mode(self) -> Tensor:
        return self._inner.mode().tanh()

    def sample(self) -> Tensor:
        return self._inner.sample().tanh()

    def draw(self) -> tuple[Tensor, Tensor]:
        """An action and its log-probability, both with a gradient."""
        inner = self._inner.sample()
        return inner.tanh(), self._log_prob(inner)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._log_prob(action.clamp(-NEARLY_ONE, NEARLY_ONE).atanh())

    def entropy(self) -> Tensor:
        """From one draw."""
        return -self.draw()[1]

    def _log_prob(self, inner: Tensor) -> Tensor:
        return self._inner.log_prob(inner) - 2 * (math.log(2) - inner - functional.softplus(-2 * inner)).sum(-1)
