"""This module holds the learners that use stored steps: behaviour cloning, REDQ and Online Decision Transformer."""

import copy
import math
from functools import partial

import torch
from torch import Tensor, nn

from burnish.control.batch import Batch
from burnish.control.config import NetworkSettings, RedqSettings, ReplaySettings
from burnish.control.demonstrations import Demonstrations
from burnish.control.learner import ControlLearner, TrainingSetup
from burnish.control.losses import Loss, cloning_loss, odt_loss, redq_loss
from burnish.control.networks import Critics
from burnish.control.policies import DecisionTransformer, MlpPolicy
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError

INITIAL_ALPHA = 0.1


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

    def __init__(
        self, policy: MlpPolicy, training: TrainingSetup, settings: ReplaySettings, demos: Demonstrations
    ) -> None:
        super().__init__(training, policy=policy)
        self._add_optimiser("policy")
        self._policy, self._settings, self._demos = policy, settings, demos.steps

    def _learn(self, episodes: Batch) -> None:
        if not self._steps_taken:
            self._policy.normalise.update(self._demos["observation"])
        for _ in range(self._settings.updates):
            steps = self._demos.take(torch.randint(len(self._demos["action"]), (self._settings.batch_size,)))
            logp = self._policy(steps["observation"]).log_prob(steps["action"])
            self._update(cloning_loss(steps, logp), *self._optimisers)


class RedqLearner(ControlLearner):
    """A RedqLearner trains a policy and an ensemble of critics from a replay buffer."""

    def __init__(
        self,
        policy: MlpPolicy,
        training: TrainingSetup,
        settings: ReplaySettings,
        redq: RedqSettings,
        network: NetworkSettings,
        gamma: float,
        target_entropy: float | None,
    ) -> None:
        spaces = policy.shape.spaces
        inputs = spaces.observation_size + spaces.action_size
        self._critics = Critics(redq.critics, inputs, network.width, network.depth)
        self._targets = copy.deepcopy(self._critics).requires_grad_(False)
        self._alpha, self._replay = Temperature(spaces, target_entropy), Replay(settings.capacity, spaces)
        super().__init__(training, policy=policy, critics=self._critics, targets=self._targets, alpha=self._alpha)
        self._critic_optimiser = self._add_optimiser("critics")
        self._add_optimiser("policy", "alpha")
        self._policy, self._settings, self._redq, self._gamma = policy, settings, redq, gamma
        self._stored = self._replay.tensors()

    def _learn(self, episodes: Batch) -> None:
        self._replay.add(episodes)
        self._policy.normalise.update(episodes["observation"], episodes.mask)
        targets, critics = list(self._targets.parameters()), [each.detach() for each in self._critics.parameters()]
        for update in range(1, self._settings.updates + 1):
            with_actor = update % self._redq.actor_every == 0
            loss = self._loss(self._replay.sample(self._settings.batch_size), with_actor)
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
        loss = partial(redq_loss, target_entropy=alpha.target, gamma=self._gamma)
        return loss(steps, q, next_q, next_logp, alpha.log_alpha, policy_q=policy_q, logp=logp)


class OdtLearner(ControlLearner):
    """An OdtLearner trains a Decision Transformer on any demonstrations, and after `offline_steps` on its episodes."""

    def __init__(
        self,
        policy: DecisionTransformer,
        training: TrainingSetup,
        settings: ReplaySettings,
        demos: Demonstrations | None,
        offline_steps: int,
        target_entropy: float | None,
    ) -> None:
        spaces = policy.shape.spaces
        self._alpha, self._replay = Temperature(spaces, target_entropy), Replay(settings.capacity, spaces)
        super().__init__(training, policy=policy, alpha=self._alpha)
        self._add_optimiser("policy", "alpha")
        self._policy, self._settings, self._demos, self._offline_steps = policy, settings, demos, offline_steps
        self._stored = self._replay.tensors()
        if demos is not None and len(demos.left) > settings.capacity:
            count = len(demos.left)
            raise BurnishError(f"The demonstrations have {count:,} steps. Raise replay.capacity to hold them.")

    def _learn(self, episodes: Batch) -> None:
        policy, alpha = self._policy, self._alpha
        if self._demos is not None and not self._steps_taken:
            self._replay.add_steps(self._demos.steps, self._demos.left)
            policy.normalise.update(self._demos.steps["observation"])
        if self._steps_taken >= self._offline_steps:
            self._replay.add(episodes)
            policy.normalise.update(episodes["observation"], episodes.mask)
        for _ in range(self._settings.updates):
            windows = self._replay.windows(self._settings.batch_size, policy.context)
            distribution = policy(windows)
            logp = distribution.log_prob(windows["action"])
            loss = odt_loss(windows, logp, distribution.entropy(), alpha.log_alpha, target_entropy=alpha.target)
            self._update(loss, *self._optimisers)
        self._metrics["alpha"] = [alpha.log_alpha.exp().item()]
