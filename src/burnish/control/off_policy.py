"""Learning from stored steps: behaviour cloning, REDQ and the Online Decision Transformer."""

import copy
import math

import torch
from torch import nn

from burnish.control.batch import Batch
from burnish.control.demonstrations import Demonstrations
from burnish.control.learner import ControlLearner, Training
from burnish.control.losses import cloning_loss, odt_loss, redq_loss
from burnish.control.networks import Critics
from burnish.control.policies import DecisionTransformer, Perceptron
from burnish.control.replay import Replay
from burnish.control.settings import NetworkSettings, RedqSettings, ReplaySettings
from burnish.control.spaces import Spaces
from burnish.control.terms import Loss
from burnish.core.errors import BurnishError

FIRST_ALPHA = 0.1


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
