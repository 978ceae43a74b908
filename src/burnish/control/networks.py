"""Small networks. Each that takes a mask replaces padded inputs first, so that no NaN there reaches its gradient."""

import itertools
import math

import torch
from torch import Tensor, nn

from burnish.losses.reduce import scrub

MOST_DEVIATIONS = 5.0


def mlp(inputs: int, width: int, depth: int, outputs: int, last_gain: float = 1.0) -> nn.Sequential:
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise([inputs, *[width] * depth, outputs])]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*itertools.chain(*((layer, nn.Tanh()) for layer in layers[:-1])), layers[-1])


class Normaliser(nn.Module):
    """The mean and deviation of all that it has been shown. Until then it changes nothing."""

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
    """An ensemble of Q-functions, each layer of which is one batched product."""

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
        """[members, ...]. When `frozen`, the gradient reaches only the inputs."""
        hidden = scrub(torch.cat([observation, action], -1), mask).flatten(0, -2)
        for index, (weight, bias) in enumerate(self._layers):
            if frozen:
                weight, bias = weight.detach(), bias.detach()
            if members is not None:
                weight, bias = weight[members], bias[members]
            hidden = torch.baddbmm(bias[:, None], hidden.relu_() if index else hidden.expand(len(bias), -1, -1), weight)
        return hidden.view(-1, *action.shape[:-1])


class Curiosity(nn.Module):
    """A fixed random network, and a deeper one that learns to imitate it where the policy has been."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.predictor, self.target = mlp(inputs, width, depth + 1, width), mlp(inputs, width, depth, width)
        self.target.requires_grad_(False)

    def forward(self, observation: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        observation = scrub(observation, mask)
        return self.predictor(observation), self.target(observation)
