"""This module holds the control learners: the on-policy methods first, and then those that learn from stored steps."""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn

from burnish.control import losses
from burnish.control.batch import Batch
from burnish.control.config import ControlConfig
from burnish.control.credit import Quantity
from burnish.control.demonstrations import Demonstrations
from burnish.control.losses import Loss, Options
from burnish.control.policies import Critics, Curiosity, DecisionTransformer, MlpPolicy, Normaliser, Policy, mlp
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError
from burnish.core.protocols import State, Weights
from burnish.core.records import Metrics
from burnish.core.seeds import derive_seed
from burnish.kernels.device import seeded
from burnish.learner.optimiser import Optimiser, Part
from burnish.runtime.threads import Compute

VALUE_WEIGHT = 0.5
BETA_RANGE = (1e-3, 1e3)  # Unbounded, the KL penalty would keep falling while the policy is still, and recover slowly.
INITIAL_ALPHA = 0.1


class ControlLearner(ABC):
    """A ControlLearner owns everything that a control run changes, so its state is a complete checkpoint."""

    def __init__(self, policy: Policy, config: ControlConfig, compute: Compute, **networks: nn.Module) -> None:
        self._config, self._compute, self._schedule = config, compute, config.optim.over(config.steps)
        self._networks = nn.ModuleDict({"policy": policy, **networks})
        self._shape = asdict(policy.shape)  # stored so that a checkpoint can be exported with no environment
        self._optimisers: list[Optimiser] = []
        self._stored: Mapping[str, Tensor] = {}  # further tensors for the checkpoint, such as a replay buffer
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self.updates = self._steps_taken = 0

    async def step(self, samples: Batch) -> Metrics:
        return await self._compute(self._step, samples)

    def weights(self) -> Weights:
        return self._networks["policy"].state_dict()

    def state_dict(self) -> State:
        state: State = {f"weights/{name}": tensor for name, tensor in self._networks.state_dict().items()}
        for optimiser in self._optimisers:
            state |= optimiser.tensors()
        state |= {f"stored/{name}": tensor for name, tensor in self._stored.items()}
        return state | {"steps": self._steps_taken, "shape": self._shape}

    def load_state_dict(self, state: State) -> None:
        self._steps_taken = state["steps"]

    @abstractmethod
    def _learn(self, episodes: Batch) -> None:
        """Make a step's updates."""

    def _step(self, episodes: Batch) -> Metrics:
        self.updates += 1  # The count must rise before any weight changes.
        self._metrics.clear()
        self._metrics["lr"].append(self._lr)
        with seeded(derive_seed(self._config.seed, "learn", self._steps_taken)):
            self._learn(episodes)
        self._steps_taken += 1
        return {name: fmean(values) for name, values in self._metrics.items()}

    @property
    def _lr(self) -> float:
        return self._schedule.rate(self._steps_taken)

    def _add_optimiser(self, *names: str) -> Optimiser:
        parts = {f"{name}.": Part(self._networks[name]) for name in names}
        self._optimisers.append(Optimiser(parts, self._config.optim, seed=self._config.seed))
        return self._optimisers[-1]

    def _update(self, loss: Loss, *optimisers: Optimiser) -> None:
        """Backpropagate the loss, step the given optimisers, and record the loss's metrics."""
        total = loss.total
        total.backward()
        squares = 0.0
        for optimiser in optimisers:
            squares += optimiser.clip() ** 2
            optimiser.update(self._lr)
            optimiser.drop_gradient()
        self._metrics["grad_norm"].append(squares**0.5)
        metrics = {"loss": total} | {f"loss/{name}": term for name, term in loss.terms.items()} | loss.metrics
        for name, value in metrics.items():
            self._metrics[name].append(value.item())


class OnPolicyLearner(ControlLearner):
    """An OnPolicyLearner trains a policy and a critic on the episodes that the step has just collected."""

    def __init__(self, policy: MlpPolicy, config: ControlConfig, compute: Compute) -> None:
        sizes = policy.shape.spaces.observation_size, config.network.width, config.network.depth
        # The critic predicts standardised returns, so that one learning rate serves rewards of any scale.
        self._policy, self._critic, self._returns = policy, mlp(*sizes, 1), Normaliser()
        self._curiosity = Curiosity(*sizes) if config.method == "rnd" else None
        trained = {"critic": self._critic} | ({"rnd": self._curiosity} if self._curiosity else {})
        super().__init__(policy, config, compute, returns=self._returns, **trained)
        self._add_optimiser("policy", *trained)
        self._stored = {"beta": torch.ones(())}

    async def score_observations(self, quantity: Quantity, observation: Tensor) -> Tensor:
        """Return the critic's value of each observation, or its novelty, which is the error of RND's predictor."""
        return await self._compute(torch.no_grad()(self._score), quantity, observation)

    def _score(self, quantity: Quantity, observation: Tensor) -> Tensor:
        observation = self._policy.normalise(observation)
        if quantity == "novelty":
            assert self._curiosity is not None
            return torch.sub(*self._curiosity(observation)).square().mean(-1)
        return self._returns.undo(self._critic(observation)[..., 0])

    def _learn(self, episodes: Batch) -> None:
        policy, optim, real = self._policy, self._config.optim, episodes.real()
        self._returns.update(real["returns"])
        with torch.no_grad():
            observation = policy.normalise(real["observation"])
            sampler_outputs = policy.layers(observation)
            steps = Batch(
                observation=observation,
                next_observation=policy.normalise(real["next_observation"]) if self._curiosity else None,
                action=real["action"],
                sampler_logp=policy.shape.distribution(sampler_outputs).log_prob(real["action"]),
                advantage=real["advantage"],
                returns=self._returns(real["returns"]),
            )
        for _ in range(optim.epochs):
            for index in torch.randperm(len(observation)).tensor_split(min(optim.minibatches, len(observation))):
                self._update(self._loss(steps.take(index), sampler_outputs[index]), *self._optimisers)
        if self._config.method == "ppo_kl":
            self._adapt_beta(sampler_outputs, observation)
        policy.normalise.update(real["observation"])  # Do this last, to train the same policy that acted.

    def _loss(self, steps: Batch, sampler_outputs: Tensor) -> Loss:
        shape, settings = self._policy.shape, self._config.loss
        distribution = shape.distribution(self._policy.layers(steps["observation"]))
        logp = distribution.log_prob(steps["action"])
        with torch.set_grad_enabled(settings.entropy_weight > 0):
            entropy = distribution.entropy()
        value = self._critic(steps["observation"])[..., 0]
        options = Options(value=value, value_weight=VALUE_WEIGHT, normalise=True)
        options |= Options(entropy=entropy, entropy_weight=settings.entropy_weight)
        if self._config.method == "reinforce":
            return losses.reinforce_loss(steps, logp, **options)
        if self._config.method == "a2c":
            return losses.a2c_loss(steps, logp, **options)
        if self._config.method == "ppo_kl":
            kl = shape.distribution(sampler_outputs).kl(distribution)
            return losses.ppo_kl_loss(steps, logp, kl, beta=self._stored["beta"].item(), **options)
        loss = losses.ppo_loss(steps, logp, clip=settings.clip, **options)
        if self._curiosity is None:
            return loss
        rnd = losses.rnd_loss(steps, *self._curiosity(steps["next_observation"]), fraction=self._config.rnd.fraction)
        return Loss(loss.terms | rnd.terms, loss.metrics | rnd.metrics)

    @torch.no_grad()
    def _adapt_beta(self, sampler_outputs: Tensor, observation: Tensor) -> None:
        shape, beta = self._policy.shape, self._stored["beta"]
        kl = shape.distribution(sampler_outputs).kl(shape.distribution(self._policy.layers(observation))).mean().item()
        self._metrics["kl"], self._metrics["beta"] = [kl], [beta.item()]
        beta.fill_(losses.adapted_beta(beta.item(), kl, self._config.loss.kl_target)).clamp_(*BETA_RANGE)


class Replay:
    """A Replay buffer keeps the newest real steps, in tensors of a fixed size that a checkpoint can be read into."""

    def __init__(self, capacity: int, spaces: Spaces) -> None:
        observations, actions = (capacity, spaces.observation_size), (capacity, spaces.action_size)
        self._steps = Batch(
            observation=torch.zeros(observations),
            action=torch.zeros(capacity, dtype=torch.long) if spaces.discrete else torch.zeros(actions),
            reward=torch.zeros(capacity),
            next_observation=torch.zeros(observations),
            terminated=torch.zeros(capacity, dtype=torch.bool),
            returns=torch.zeros(capacity),
        )
        self._left = torch.zeros(capacity, dtype=torch.long)  # steps to the end of the episode, this one included
        self._added, self._capacity = torch.zeros((), dtype=torch.long), capacity

    def __len__(self) -> int:
        return min(int(self._added), self._capacity)

    def add(self, episodes: Batch) -> None:
        """Add the real steps of padded episodes [episodes, time]."""
        mask = episodes["mask"]
        self.add_steps(episodes.real(), mask.flip(1).cumsum(1).flip(1)[mask])

    def add_steps(self, steps: Batch, left: Tensor) -> None:
        newest = slice(-self._capacity, None)
        indices = ((self._added + torch.arange(len(left))) % self._capacity)[newest]
        for name, column in steps.columns().items():
            self._steps[name][indices] = column[newest]
        self._left[indices] = left[newest]
        self._added += len(left)

    def sample(self, count: int) -> Batch:
        return self._steps.take(torch.randint(len(self), (count,)))

    def windows(self, count: int, length: int) -> Batch:
        """Sample windows [count, length] of consecutive steps, padded where an episode ends sooner."""
        first, offsets = torch.randint(len(self), (count, 1)), torch.arange(length)
        steps = self._steps.take((first + offsets) % self._capacity)
        return Batch(mask=offsets < self._left[first], **steps.columns())

    def tensors(self) -> dict[str, Tensor]:
        return self._steps.columns() | {"left": self._left, "added": self._added}


class Temperature(nn.Module):
    """A Temperature holds alpha, the learned weight of the entropy, and the target entropy that alpha is tuned for."""

    def __init__(self, spaces: Spaces, target: float | None) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(INITIAL_ALPHA)))
        most = math.log(spaces.action_size) if spaces.discrete else spaces.action_size * math.log(2)
        if target is not None and target > most:
            raise BurnishError(f"loss.target_entropy is {target}, but these actions have at most {most:.3g}. Lower it.")
        default = most / 3 if spaces.discrete else -spaces.action_size
        self.target = default if target is None else target


class CloningLearner(ControlLearner):
    """A CloningLearner imitates demonstrations. The policy's own episodes only measure its reward."""

    def __init__(self, policy: MlpPolicy, config: ControlConfig, compute: Compute, demos: Demonstrations) -> None:
        super().__init__(policy, config, compute)
        self._add_optimiser("policy")
        self._policy, self._demos = policy, demos.steps

    def _learn(self, episodes: Batch) -> None:
        if not self._steps_taken:
            self._policy.normalise.update(self._demos["observation"])
        for _ in range(self._config.replay.updates):
            steps = self._demos.take(torch.randint(len(self._demos["action"]), (self._config.replay.batch_size,)))
            logp = self._policy(steps["observation"]).log_prob(steps["action"])
            self._update(losses.cloning_loss(steps, logp), *self._optimisers)


class RedqLearner(ControlLearner):
    """A RedqLearner trains a policy and an ensemble of critics from a replay buffer."""

    def __init__(self, policy: MlpPolicy, config: ControlConfig, compute: Compute) -> None:
        spaces = policy.shape.spaces
        inputs = spaces.observation_size + spaces.action_size
        self._critics = Critics(config.redq.critics, inputs, config.network.width, config.network.depth)
        self._targets = copy.deepcopy(self._critics).requires_grad_(False)
        self._alpha = Temperature(spaces, config.loss.target_entropy)
        super().__init__(policy, config, compute, critics=self._critics, targets=self._targets, alpha=self._alpha)
        self._critic_optimiser = self._add_optimiser("critics")
        self._add_optimiser("policy", "alpha")
        self._policy, self._redq, self._replay = policy, config.redq, Replay(config.replay.capacity, spaces)
        self._stored = self._replay.tensors()

    def _learn(self, episodes: Batch) -> None:
        self._replay.add(episodes)
        self._policy.normalise.update(episodes["observation"], episodes.mask)
        targets, critics = list(self._targets.parameters()), [each.detach() for each in self._critics.parameters()]
        for update in range(1, self._config.replay.updates + 1):
            with_actor = update % self._redq.actor_every == 0
            loss = self._loss(self._replay.sample(self._config.replay.batch_size), with_actor)
            optimisers = self._optimisers if with_actor else [self._critic_optimiser]
            self._update(loss, *optimisers)
            for target, critic in zip(targets, critics, strict=True):
                target.lerp_(critic, self._redq.tau)
        self._metrics["alpha"] = [self._alpha.log_alpha.exp().item()]

    def _loss(self, steps: Batch, with_actor: bool) -> Loss:
        policy, alpha = self._policy, self._alpha
        now, after = policy.normalise(steps["observation"]), policy.normalise(steps["next_observation"])
        with torch.no_grad():
            next_action, next_logp = policy.shape.distribution(policy.layers(after)).draw()
            next_q = self._targets(after, next_action, members=torch.randperm(self._redq.critics)[: self._redq.subset])
        policy_q = logp = None
        if with_actor:
            action, logp = policy.shape.distribution(policy.layers(now)).draw()
            policy_q = self._critics(now, action, frozen=True)
        q = self._critics(now, steps["action"])
        loss = partial(losses.redq_loss, target_entropy=alpha.target, gamma=self._config.advantage.gamma)
        return loss(steps, q, next_q, next_logp, alpha.log_alpha, policy_q=policy_q, logp=logp)


class OdtLearner(ControlLearner):
    """An OdtLearner trains a Decision Transformer on any demonstrations, and after `offline_steps` on its episodes."""

    def __init__(
        self, policy: DecisionTransformer, config: ControlConfig, compute: Compute, demos: Demonstrations | None
    ) -> None:
        self._alpha = Temperature(policy.shape.spaces, config.loss.target_entropy)
        super().__init__(policy, config, compute, alpha=self._alpha)
        self._add_optimiser("policy", "alpha")
        self._policy, self._demos, self._replay = policy, demos, Replay(config.replay.capacity, policy.shape.spaces)
        self._stored = self._replay.tensors()
        if demos is not None and len(demos.left) > config.replay.capacity:
            count = len(demos.left)
            raise BurnishError(f"The demonstrations have {count:,} steps. Raise replay.capacity to hold them.")

    def _learn(self, episodes: Batch) -> None:
        policy, alpha = self._policy, self._alpha
        if self._demos is not None and not self._steps_taken:
            self._replay.add_steps(self._demos.steps, self._demos.left)
            policy.normalise.update(self._demos.steps["observation"])
        if self._steps_taken >= self._config.odt.offline_steps:
            self._replay.add(episodes)
            policy.normalise.update(episodes["observation"], episodes.mask)
        for _ in range(self._config.replay.updates):
            windows = self._replay.windows(self._config.replay.batch_size, policy.context)
            distribution = policy(windows)
            logp, entropy = distribution.log_prob(windows["action"]), distribution.entropy()
            loss = losses.odt_loss(windows, logp, entropy, alpha.log_alpha, target_entropy=alpha.target)
            self._update(loss, *self._optimisers)
        self._metrics["alpha"] = [alpha.log_alpha.exp().item()]
