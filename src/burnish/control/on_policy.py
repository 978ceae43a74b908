"""This module holds the learner for on-policy methods: REINFORCE, A2C, both forms of PPO, and PPO with RND."""

import torch
from torch import Tensor

from burnish.control import losses
from burnish.control.batch import Batch
from burnish.control.config import ControlLossSettings, NetworkSettings, RndSettings
from burnish.control.credit import Quantity
from burnish.control.learner import ControlLearner, TrainingSetup
from burnish.control.losses import Loss, Options
from burnish.control.networks import Curiosity, Normaliser, mlp
from burnish.control.policies import MlpPolicy

VALUE_WEIGHT = 0.5
BETA_RANGE = (1e-3, 1e3)  # Unbounded, the KL penalty would keep falling while the policy is still, and recover slowly.


class OnPolicyLearner(ControlLearner):
    """An OnPolicyLearner trains a policy and a critic on the episodes that the step has just collected."""

    def __init__(
        self,
        policy: MlpPolicy,
        training: TrainingSetup,
        method: str,
        settings: ControlLossSettings,
        network: NetworkSettings,
        rnd: RndSettings,
    ) -> None:
        sizes = policy.shape.spaces.observation_size, network.width, network.depth
        # The critic predicts standardised returns, so that one learning rate serves rewards of any scale.
        self._policy, self._critic, self._returns = policy, mlp(*sizes, 1), Normaliser()
        self._curiosity = Curiosity(*sizes) if method == "rnd" else None
        trained = {"critic": self._critic} | ({"rnd": self._curiosity} if self._curiosity else {})
        super().__init__(training, policy, returns=self._returns, **trained)
        self._add_optimiser("policy", *trained)
        self._method, self._settings, self._rnd = method, settings, rnd
        self._stored = {"beta": torch.ones(())}

    async def score_observations(self, quantity: Quantity, observation: Tensor) -> Tensor:
        """Return the critic's value of each observation, or its novelty, which is the error of RND's predictor."""
        return await self._training.compute(torch.no_grad()(self._score), quantity, observation)

    def _score(self, quantity: Quantity, observation: Tensor) -> Tensor:
        observation = self._policy.normalise(observation)
        if quantity == "novelty":
            assert self._curiosity is not None
            return torch.sub(*self._curiosity(observation)).square().mean(-1)
        return self._returns.undo(self._critic(observation)[..., 0])

    def _learn(self, episodes: Batch) -> None:
        policy, optim, real = self._policy, self._training.optim, episodes.real()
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
        if self._method == "ppo_kl":
            self._adapt_beta(sampler_outputs, observation)
        policy.normalise.update(real["observation"])  # Do this last, to train the same policy that acted.

    def _loss(self, steps: Batch, sampler_outputs: Tensor) -> Loss:
        shape, settings = self._policy.shape, self._settings
        distribution = shape.distribution(self._policy.layers(steps["observation"]))
        logp = distribution.log_prob(steps["action"])
        with torch.set_grad_enabled(settings.entropy_weight > 0):
            entropy = distribution.entropy()
        options = Options(
            value=self._critic(steps["observation"])[..., 0],
            entropy=entropy,
            value_weight=VALUE_WEIGHT,
            entropy_weight=settings.entropy_weight,
            normalise=True,
        )
        if self._method == "reinforce":
            return losses.reinforce_loss(steps, logp, **options)
        if self._method == "a2c":
            return losses.a2c_loss(steps, logp, **options)
        if self._method == "ppo_kl":
            kl = shape.distribution(sampler_outputs).kl(distribution)
            return losses.ppo_kl_loss(steps, logp, kl, beta=self._stored["beta"].item(), **options)
        loss = losses.ppo_loss(steps, logp, clip=settings.clip, **options)
        if self._curiosity is None:
            return loss
        rnd = losses.rnd_loss(steps, *self._curiosity(steps["next_observation"]), fraction=self._rnd.fraction)
        return Loss(loss.terms | rnd.terms, loss.metrics | rnd.metrics)

    @torch.no_grad()
    def _adapt_beta(self, sampler_outputs: Tensor, observation: Tensor) -> None:
        shape, beta = self._policy.shape, self._stored["beta"]
        kl = shape.distribution(sampler_outputs).kl(shape.distribution(self._policy.layers(observation))).mean().item()
        self._metrics["kl"], self._metrics["beta"] = [kl], [beta.item()]
        beta.fill_(losses.adapted_beta(beta.item(), kl, self._settings.kl_target)).clamp_(*BETA_RANGE)
