"""Learning from stored steps: behaviour cloning, REDQ and the Online Decision Transformer."""

import copy
import math

import torch
from torch import Tensor, nn

from burnish.control.batch import Batch
from burnish.control.demonstrations import Demonstrations
from burnish.control.learner import ControlLearner, Training
from burnish.control.losses import Loss, cloning_loss, odt_loss, redq_loss
from burnish.control.networks import Critics
from burnish.control.policies import DecisionTransformer, Perceptron
from burnish.control.settings import NetworkSettings, RedqSettings, ReplaySettings
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError

FIRST_ALPHA = 0.1


class Replay:
    """The newest real steps, in order. All its state is tensors of a fixed size, so a checkpoint reads into them."""

    def __init__(self, capacity: int, spaces: Spaces) -> None:
        seen, actions = (capacity, spaces.observation_size), (capacity, spaces.action_size)
        self._steps = Batch(
            observation=torch.zeros(seen),
            action=torch.zeros(capacity, dtype=torch.long) if spaces.discrete else torch.zeros(actions),
            reward=torch.zeros(capacity),
            next_observation=torch.zeros(seen),
            terminated=torch.zeros(capacity, dtype=torch.bool),
            returns=torch.zeros(capacity),
        )
        self._left = torch.zeros(capacity, dtype=torch.long)  # steps to the end of the episode, this one included
        self._added, self._capacity = torch.zeros((), dtype=torch.long), capacity

    def __len__(self) -> int:
        return min(int(self._added), self._capacity)

    def add(self, episodes: Batch) -> None:
        """Padded episodes, as [episodes, time]."""
        mask = episodes["mask"]
        self.add_steps(episodes.real(), mask.flip(1).cumsum(1).flip(1)[mask])

    def add_steps(self, steps: Batch, left: Tensor) -> None:
        newest = slice(-self._capacity, None)
        places = ((self._added + torch.arange(len(left))) % self._capacity)[newest]
        for name, column in steps.columns().items():
            self._steps[name][places] = column[newest]
        self._left[places] = left[newest]
        self._added += len(left)

    def sample(self, count: int) -> Batch:
        return self._steps.take(torch.randint(len(self), (count,)))

    def windows(self, count: int, length: int) -> Batch:
        """[count, length] steps in a row, padded where the episode ends sooner."""
        first, offsets = torch.randint(len(self), (count, 1)), torch.arange(length)
        steps = self._steps.take((first + offsets) % self._capacity)
        return Batch(mask=offsets < self._left[first], **steps.columns())

    def tensors(self) -> dict[str, Tensor]:
        return self._steps.columns() | {"left": self._left, "added": self._added}


class Temperature(nn.Module):
    """The weight of the entropy, and the entropy that it is tuned for."""

    def __init__(self, spaces: Spaces, target: float | None) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(FIRST_ALPHA)))
        most = math.log(spaces.action_size) if spaces.discrete else spaces.action_size * math.log(2)
        if target is not None and target > most:
            raise BurnishError(f"loss.target_entropy is {target}, but these actions have at most {most:.3g}. Lower it.")
        self.target = target if target is not None else most / 3 if spaces.discrete else -spaces.action_size


class CloningLearner(ControlLearner):
    """The episodes that the policy plays only measure it."""

    def __init__(self, policy: Perceptron, training: Training, settings: ReplaySettings, shown: Demonstrations) -> None:
        super().__init__(training, policy=policy)
        self._optimiser("policy")
        self._policy, self._settings, self._shown = policy, settings, shown.steps

    def _learn(self, episodes: Batch) -> None:
        if not self._steps_taken:
            self._policy.normalise.update(self._shown["observation"])
        for _ in range(self._settings.updates):
            steps = self._shown.take(torch.randint(len(self._shown["action"]), (self._settings.batch_size,)))
            logp = self._policy(steps["observation"]).log_prob(steps["action"])
            self._descend(cloning_loss(steps, logp), *self._optimisers)


class RedqLearner(ControlLearner):
    def __init__(
        self,
        policy: Perceptron,
        training: Training,
        settings: ReplaySettings,
        redq: RedqSettings,
        network: NetworkSettings,
        gamma: float,
        target_entropy: float | None,
    ) -> None:
        spaces = policy.shape.spaces
        self._critics = Critics(
            redq.critics, spaces.observation_size + spaces.action_size, network.width, network.depth
        )
        self._targets = copy.deepcopy(self._critics).requires_grad_(False)
        self._alpha, self._replay = Temperature(spaces, target_entropy), Replay(settings.capacity, spaces)
        super().__init__(training, policy=policy, critics=self._critics, targets=self._targets, alpha=self._alpha)
        self._optimiser("critics")
        self._optimiser("policy", "alpha")
        self._policy, self._settings, self._redq, self._gamma = policy, settings, redq, gamma
        self._stored = self._replay.tensors()

    def _learn(self, episodes: Batch) -> None:
        self._replay.add(episodes)
        self._policy.normalise.update(episodes["observation"], episodes.mask)
        targets, critics = list(self._targets.parameters()), [each.detach() for each in self._critics.parameters()]
        for update in range(1, self._settings.updates + 1):
            with_actor = update % self._redq.actor_every == 0
            loss = self._loss(self._replay.sample(self._settings.batch_size), with_actor)
            self._descend(loss, *self._optimisers[: 1 + with_actor])
            for target, critic in zip(targets, critics, strict=True):
                target.lerp_(critic, self._redq.tau)
        self._figures["alpha"] = [self._alpha.log_alpha.exp().item()]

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
        return redq_loss(
            *(steps, self._critics(now, steps["action"]), next_q, next_logp, alpha.log_alpha),
            policy_q=policy_q,
            logp=logp,
            target_entropy=alpha.target,
            gamma=self._gamma,
        )


class OdtLearner(ControlLearner):
    def __init__(
        self,
        policy: DecisionTransformer,
        training: Training,
        settings: ReplaySettings,
        shown: Demonstrations | None,
        offline_steps: int,
        target_entropy: float | None,
    ) -> None:
        spaces = policy.shape.spaces
        self._alpha, self._replay = Temperature(spaces, target_entropy), Replay(settings.capacity, spaces)
        super().__init__(training, policy=policy, alpha=self._alpha)
        self._optimiser("policy", "alpha")
        self._policy, self._settings, self._shown, self._offline_steps = policy, settings, shown, offline_steps
        self._stored = self._replay.tensors()
        if shown is not None and len(shown.left) > settings.capacity:
            raise BurnishError(
                f"The demonstrations have {len(shown.left):,} steps. Raise replay.capacity to hold them."
            )

    def _learn(self, episodes: Batch) -> None:
        policy, alpha = self._policy, self._alpha
        if self._shown is not None and not self._steps_taken:
            self._replay.add_steps(self._shown.steps, self._shown.left)
            policy.normalise.update(self._shown.steps["observation"])
        if self._steps_taken >= self._offline_steps:
            self._replay.add(episodes)
            policy.normalise.update(episodes["observation"], episodes.mask)
        for _ in range(self._settings.updates):
            windows = self._replay.windows(self._settings.batch_size, policy.context)
            choices = policy(windows)
            logp = choices.log_prob(windows["action"])
            loss = odt_loss(windows, logp, choices.entropy(), alpha.log_alpha, target_entropy=alpha.target)
            self._descend(loss, *self._optimisers)
        self._figures["alpha"] = [alpha.log_alpha.exp().item()]
