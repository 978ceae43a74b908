"""This module defines the small networks, the MLP and Decision Transformer policies, and the Agent that runs one.

A network that takes a mask zeroes the padding first, to keep NaN out of its gradient.
"""

import itertools
import json
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from burnish.control.batch import Batch
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError, first_line
from burnish.core.targets import Array
from burnish.losses.reduce import scrub

LOG_ROOT_TAU = math.log(math.tau) / 2
LOG_STD_RANGE = (-5.0, 2.0)
NEARLY_ONE = 0.999  # a demonstration's action may lie on its bound, which tanh never reaches
MOST_DEVIATIONS = 5.0  # a normalised value is clipped to this many standard deviations
# An Act returns each environment's action, given its observation, its last reward and whether an episode begins.
Act = Callable[[Array, Array, Array], Array]
CONFIG, WEIGHTS = "config.json", "policy.safetensors"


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


@dataclass(frozen=True)
class Shape:
    """A Shape describes a policy's architecture: everything but the weights that is needed to rebuild the policy."""

    spaces: Spaces
    width: int
    depth: int
    squashed: bool = False
    context: int | None = None  # Only a Decision Transformer has a context and a target return.
    target_return: float = 0.0

    @classmethod
    def read(cls, plain: dict[str, Any]) -> Self:
        """Rebuild a Shape from the dict that `asdict` made of it."""
        return replace(cls(**plain), spaces=Spaces(**plain["spaces"]))

    def distribution(self, outputs: Tensor) -> Any:
        if self.spaces.discrete:
            return Categorical(outputs)
        return Squashed(outputs) if self.squashed else Gaussian(outputs)

    @property
    def outputs(self) -> int:
        return self.spaces.action_size * (1 if self.spaces.discrete else 2)


class MlpPolicy(nn.Module):
    """An MlpPolicy is a multilayer perceptron that maps an observation to a distribution over actions."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.normalise = shape, Normaliser(shape.spaces.observation_size)
        self.layers = mlp(shape.spaces.observation_size, shape.width, shape.depth, shape.outputs, last_gain=0.01)

    def forward(self, observation: Tensor, mask: Tensor | None = None) -> Any:
        return self.shape.distribution(self.layers(self.normalise(observation, mask)))

    def actor(self, count: int, greedy: bool) -> Act:
        """Return `forward` in NumPy, on views of the live weights. Torch's overhead would be most of a step's time."""
        linear = (layer for layer in self.layers if isinstance(layer, nn.Linear))
        layers = [(layer.weight.detach().numpy().T, layer.bias.detach().numpy()) for layer in linear]
        seen, mean, scale = self.normalise.count.numpy(), self.normalise.mean.numpy(), self.normalise.scale.numpy()

        def act(observation: Array, reward: Array, begins: Array) -> Array:
            hidden = ((observation - mean) * scale).clip(-MOST_DEVIATIONS, MOST_DEVIATIONS) if seen else observation
            for index, (weight, bias) in enumerate(layers):
                hidden = (np.tanh(hidden) if index else hidden) @ weight + bias
            distribution = self.shape.distribution(torch.from_numpy(hidden))
            return (distribution.mode() if greedy else distribution.sample()).numpy()

        return act


class DecisionTransformer(nn.Module):
    """A DecisionTransformer predicts each action from the returns-to-go, observations and actions that precede it."""

    unit: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        assert shape.context is not None
        self.shape, self.context, width, spaces = shape, shape.context, shape.width, shape.spaces
        self.normalise = Normaliser(spaces.observation_size)
        self.register_buffer("unit", torch.tensor(abs(shape.target_return) or 1.0))  # the scale of returns
        self.embed = nn.ModuleList(nn.Linear(size, width) for size in (1, spaces.observation_size, spaces.action_size))
        self.places = nn.Parameter(torch.randn(3 * self.context, width) * 0.02)
        heads = width // 32 if width % 32 == 0 else 1
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(shape.depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), mlp(width, width, 0, shape.outputs, last_gain=0.01))

    def forward(self, windows: Batch) -> Any:
        """Return the distribution of each action in windows [count, time], whose padding must come last."""
        return self.shape.distribution(self._outputs(windows))

    def _outputs(self, windows: Batch) -> Tensor:
        spaces, action = self.shape.spaces, scrub(windows["action"], windows.mask)
        inputs = (
            scrub(windows["returns"], windows.mask)[..., None] / self.unit,
            self.normalise(windows["observation"], windows.mask),
            functional.one_hot(action, spaces.action_size).float() if spaces.discrete else action,
        )
        tokens = torch.stack([embed(each) for embed, each in zip(self.embed, inputs, strict=True)], 2).flatten(1, 2)
        hidden = (tokens + self.places[: tokens.shape[1]])[:, :-1]  # nothing follows the last action
        causal = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, causal, is_causal=True)
        return self.head(hidden[:, 1::3])

    def actor(self, count: int, greedy: bool) -> Act:
        """Return a function that acts in `count` environments, and remembers the last `context` steps of each."""
        spaces, size, rows = self.shape.spaces, (count, self.context), torch.arange(count)
        memory = Batch(
            returns=torch.zeros(size),
            observation=torch.zeros(*size, spaces.observation_size),
            action=torch.zeros(size, dtype=torch.long) if spaces.discrete else torch.zeros(*size, spaces.action_size),
        )
        last = torch.zeros(count, dtype=torch.long)

        def act(*arrays: Array) -> Array:
            observation, reward, begins = map(torch.from_numpy, arrays)
            to_go = torch.where(begins, self.shape.target_return, memory["returns"][rows, last] - reward)
            full = (last == self.context - 1) & ~begins
            for column in memory.columns().values():
                column[full] = column[full].roll(-1, 1)
            last.add_(~full).masked_fill_(begins, 0)
            memory["returns"][rows, last], memory["observation"][rows, last] = to_go, observation
            distribution = self.shape.distribution(self._outputs(memory)[rows, last])
            memory["action"][rows, last] = action = distribution.mode() if greedy else distribution.sample()
            return action.numpy()

        return act


Policy = MlpPolicy | DecisionTransformer


def make_policy(shape: Shape) -> Policy:
    return MlpPolicy(shape) if shape.context is None else DecisionTransformer(shape)


class Agent:
    """An Agent acts in one environment, using that environment's own units. `policy` is the torch module."""

    def __init__(self, policy: Policy, greedy: bool = True) -> None:
        self.policy, self._act, self._begins = policy, policy.actor(1, greedy), True

    def reset(self) -> None:
        """Begin a new episode. Only a Decision Transformer remembers anything of the last one."""
        self._begins = True

    @torch.no_grad()
    def act(self, observation: Any, reward: float = 0.0) -> Any:
        """Return the action for an observation. Only a Decision Transformer reads `reward`, which came with it."""
        spaces = self.policy.shape.spaces
        seen = spaces.read_observations([observation])
        if seen.shape != (1, spaces.observation_size) or not (spaces.observation_start is None or seen.any()):
            what = "numbers" if spaces.observation_start is None else "states"
            raise BurnishError(
                f"This policy knows {spaces.observation_size} {what}, but was shown {observation!r:.60}. "
                "Give it one observation of the environment that it was trained on."
            )
        action = self._act(seen, np.array([reward], np.float32), np.array([self._begins]))
        self._begins = False
        chosen = spaces.write_actions(action)[0]
        return int(chosen) if spaces.discrete else np.asarray(chosen)


def load(folder: str | os.PathLike[str], *, greedy: bool = True) -> Agent:
    """Load the policy in a run's folder, its `model/` or an export. If `greedy`, it takes its likeliest action."""
    return Agent(read_policy(Path(folder).expanduser()), greedy)


def read_policy(folder: Path) -> Policy:
    folder = folder / "model" if (folder / "model" / WEIGHTS).is_file() else folder
    try:
        about = json.loads((folder / CONFIG).read_bytes())
        with torch.random.fork_rng(devices=[]):
            policy = make_policy(Shape.read(about))
        policy.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise BurnishError(
            f"{folder} holds no control policy that can be read ({first_line(error)}). Name the model/ folder of a "
            "control run that has ended, or one that `burnish export` wrote."
        ) from error
    return policy


def write_policy(policy: Policy, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(asdict(policy.shape), indent=2) + "\n")
    save_file({name: tensor.contiguous() for name, tensor in policy.state_dict().items()}, folder / WEIGHTS)
