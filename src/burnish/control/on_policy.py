"""Learning from the episodes just played: REINFORCE, A2C, PPO in both forms, and PPO with curiosity."""

from dataclasses import replace

import torch
from torch import Tensor

from burnish.control.batch import Batch
from burnish.control.learner import ControlLearner, Training
from burnish.control.losses import (
    Loss,
    Options,
    a2c_loss,
    adapted_beta,
    ppo_kl_loss,
    ppo_loss,
    reinforce_loss,
    rnd_loss,
)
from burnish.control.networks import Curiosity, Normaliser, mlp
from burnish.control.policies import Perceptron
from burnish.control.settings import ControlLossSettings, NetworkSettings, RndSettings
from burnish.core.protocols import Role

VALUE_WEIGHT = 0.5
BETA_RANGE = (1e-3, 1e3)  # while the policy rests the penalty would fall for ever, and then come back too slowly


class OnPolicyLearner(ControlLearner):
    """The critic predicts standardised returns, so that one rate serves rewards of any scale."""

    def __init__(
        self,
        policy: Perceptron,
        training: Training,
        method: str,
        settings: ControlLossSettings,
        network: NetworkSettings,
        rnd: RndSettings,
    ) -> None:
        sizes = policy.shape.spaces.observation_size, network.width, network.depth
        self._policy, self._critic, self._returns = policy, mlp(*sizes, 1), Normaliser()
        self._curiosity = Curiosity(*sizes) if method == "rnd" else None
        trained = {"critic": self._critic} | ({"rnd": self._curiosity} if self._curiosity else {})
        super().__init__(training, policy, returns=self._returns, **trained)
        self._optimiser("policy", *trained)
        self._method, self._settings, self._rnd = method, settings, rnd
        self._stored = {"beta": torch.ones(())}

    def _score(self, role: Role, observation: Tensor) -> Tensor:
        """The critic's value; or for the reference, which is the random network, how badly it is predicted."""
        observation = self._policy.normalise(observation)
        if role == "reference" and self._curiosity is not None:
            return torch.sub(*self._curiosity(observation)).square().mean(-1)
        return self._returns.undo(self._critic(observation)[..., 0])

    def _learn(self, episodes: Batch) -> None:
        policy, optim, real = self._policy, self._training.optim, episodes.real()
        self._returns.update(real["returns"])
        with torch.no_grad():
            observation = policy.normalise(real["observation"])
            start = policy.layers(observation)
            steps = Batch(
                observation=observation,
                next_observation=policy.normalise(real["next_observation"]) if self._curiosity else None,
                action=real["action"],
                sampler_logp=policy.shape.distribution(start).log_prob(real["action"]),
                advantage=real["advantage"],
                returns=self._returns(real["returns"]),
            )
        for _ in range(optim.epochs):
            for index in torch.randperm(len(start)).tensor_split(min(optim.minibatches, len(start))):
                self._descend(self._loss(steps.take(index), start[index]), *self._optimisers)
        if self._method == "ppo_kl":
            self._adapt(start, observation)
        policy.normalise.update(real["observation"])  # only now, so that what was trained is the policy that played

    def _loss(self, steps: Batch, start: Tensor) -> Loss:
        shape, settings = self._policy.shape, self._settings
        choices = shape.distribution(self._policy.layers(steps["observation"]))
        logp = choices.log_prob(steps["action"])
        with torch.set_grad_enabled(settings.entropy_weight > 0):
            entropy = choices.entropy()
        options = Options(
            value=self._critic(steps["observation"])[..., 0],
            entropy=entropy,
            value_weight=VALUE_WEIGHT,
            entropy_weight=settings.entropy_weight,
            normalise=True,
        )
        if self._method in ("reinforce", "a2c"):
            return (a2c_loss if self._method == "a2c" else reinforce_loss)(steps, logp, **options)
        if self._method == "ppo_kl":
            kl = shape.distribution(start).kl(choices)
            return ppo_kl_loss(steps, logp, kl, beta=self._stored["beta"].item(), **options)
        loss = ppo_loss(steps, logp, clip=settings.clip, **options)
        if self._curiosity is None:
            return loss
        other = rnd_loss(steps, *self._curiosity(steps["next_observation"]), fraction=self._rnd.fraction)
        return replace(loss, terms=loss.terms | other.terms, metrics=loss.metrics | other.metrics)

    @torch.no_grad()
    def _adapt(self, start: Tensor, observation: Tensor) -> None:
        shape, beta = self._policy.shape, self._stored["beta"]
        kl = shape.distribution(start).kl(shape.distribution(self._policy.layers(observation))).mean().item()
        self._figures["kl"], self._figures["beta"] = [kl], [beta.item()]
        beta.fill_(adapted_beta(beta.item(), kl, self._settings.kl_target)).clamp_(*BETA_RANGE)
