"""This module holds small networks. Any that takes a mask zeroes the padding first, to keep NaN out of its gradient."""

import itertools
import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from burnish.losses.reduce import scrub

LOG_ROOT_TAU = math.log(math.tau) / 2
LOG_STD_RANGE = (-5.0, 2.0)
NEARLY_ONE = 0.999  # a demonstration's action may lie on its bound, which tanh never reaches
MOST_DEVIATIONS = 5.0  # a normalised value is clipped to this many standard deviations


class Categorical:
    """A Categorical is a distribution over discrete actions, given by logits [..., actions]."""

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
    """A Gaussian has a diagonal covariance. `outputs` [..., 2 * actions] holds the means, then the log deviations."""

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
        log_std_ratio = other._log_std - self._log_std
        shift = (self._mean - other._mean) / other._log_std.exp()
        return (log_std_ratio + ((-2 * log_std_ratio).exp() + shift.square() - 1) / 2).sum(-1)


class Squashed:
    """Squashed is the distribution of the tanh of a Gaussian, so its actions lie between -1 and 1."""

    def __init__(self, outputs: Tensor) -> None:
        self._inner = Gaussian(outputs)

    def mode(self) -> Tensor:
        return self._inner.mode().tanh()

    def sample(self) -> Tensor:
        return self._inner.sample().tanh()

    def draw(self) -> tuple[Tensor, Tensor]:
        """Return a reparameterised sample and its log-probability, both with a gradient."""
        inner = self._inner.sample()
        return inner.tanh(), self._log_prob(inner)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._log_prob(action.clamp(-NEARLY_ONE, NEARLY_ONE).atanh())

    def entropy(self) -> Tensor:
        """Estimate the entropy from one sample."""
        return -self.draw()[1]

    def _log_prob(self, inner: Tensor) -> Tensor:
        return self._inner.log_prob(inner) - 2 * (math.log(2) - inner - functional.softplus(-2 * inner)).sum(-1)


def mlp(inputs: int, width: int, depth: int, outputs: int, last_gain: float = 1.0) -> nn.Sequential:
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise([inputs, *[width] * depth, outputs])]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*itertools.chain(*((layer, nn.Tanh()) for layer in layers[:-1])), layers[-1])


class Normaliser(nn.Module):
    """A Normaliser standardises values by a running mean and variance. Before its first update it changes nothing."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("scale", torch.ones(shape))

    @torch.no_grad()
    def update(self, values: Tensor, mask: Tensor | None = None) -> None:
        values = (values if mask is None else values[mask]).reshape(-1, *self.mean.shape).double()
        if len(values):
            share = len(values) / self.count.add_(len(values))
            variance, mean = torch.var_mean(values, 0, correction=0)
            shift = mean - self.mean
            self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
            self.mean.add_(share * shift)
            self.scale.copy_(torch.where(self.variance > 1e-12, self.variance.rsqrt(), 1))

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        standard = (scrub(values, mask) - self.mean) * self.scale
        return standard.clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS) if self.count else standard

    def undo(self, standard: Tensor) -> Tensor:
        return standard / self.scale + self.mean


class Critics(nn.Module):
    """Critics is an ensemble of Q-functions, computed with one batched matrix product for each layer."""

    def __init__(self, count: int, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        sizes = list(itertools.pairwise([inputs, *[width] * depth, 1]))
        self.weights = nn.ParameterList(torch.empty(count, i, o).uniform_(-(i**-0.5), i**-0.5) for i, o in sizes)
        self.biases = nn.ParameterList(torch.empty(count, o).uniform_(-(i**-0.5), i**-0.5) for i, o in sizes)
        self._layers = list(zip(self.weights, self.biases, strict=True))  # a ParameterList is slow to walk

    def forward(
        self,
        observation: Tensor,
        action: Tensor,
        mask: Tensor | None = None,
        members: Tensor | None = None,
        frozen: bool = False,
    ) -> Tensor:
        """Return the Q-values [members, ...]. If `frozen` is true, the gradient reaches only the inputs."""
        hidden = scrub(torch.cat([observation, action], -1), mask).flatten(0, -2)
        for index, (weight, bias) in enumerate(self._layers):
            if frozen:
                weight, bias = weight.detach(), bias.detach()
            if members is not None:
                weight, bias = weight[members], bias[members]
            hidden = torch.baddbmm(bias[:, None], hidden.relu_() if index else hidden.expand(len(bias), -1, -1), weight)
        return hidden.view(-1, *action.shape[:-1])


class Curiosity(nn.Module):
    """Curiosity holds RND's fixed random target network, and a deeper predictor that learns to imitate the target."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.predictor, self.target = mlp(inputs, width, depth + 1, width), mlp(inputs, width, depth, width)
        self.target.requires_grad_(False)

    def forward(self, observation: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        observation = scrub(observation, mask)
        return self.predictor(observation), self.target(observation)
