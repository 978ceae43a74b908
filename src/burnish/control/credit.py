"""This module adds to padded episodes the advantages and returns that the control losses read."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from burnish.control.batch import Batch
from burnish.core.protocols import Stateless
from burnish.credit.estimators import gae
from burnish.losses.reduce import scrub

Quantity = Literal["value", "novelty"]
ScoreObservations = Callable[[Quantity, Tensor], Awaitable[Tensor]]  # maps observations [..., size] to scores [...]


class GaeCredit(Stateless):
    """GaeCredit computes advantages and returns by generalised advantage estimation.

    With `curiosity`, each reward first gains that multiple of its step's whitened novelty. The whitened bonus has a
    mean of 0, so it gives the policy no reason to put off the end of an episode.
    """

    def __init__(self, gamma: float, lam: float, curiosity: float, score: ScoreObservations) -> None:
        self._gamma, self._lam, self._curiosity, self._score = gamma, lam, curiosity, score

    async def __call__(self, groups: Batch) -> Batch:
        mask, steps = groups["mask"], groups.real()
        reward = steps["reward"]
        if self._curiosity:
            novelty = await self._score("novelty", steps["next_observation"])
            reward = reward + self._curiosity * (novelty - novelty.mean()) / (novelty.std(correction=0) + 1e-8)
        value, future = await self._score("value", torch.stack([steps["observation"], steps["next_observation"]]))
        future = future.masked_fill(steps["terminated"], 0)
        reward, value, future = (torch.zeros(mask.shape).masked_scatter(mask, each) for each in (reward, value, future))
        by_time = gae(reward.numpy().T, value.numpy().T, future.numpy().T, mask.numpy().T[1:], self._gamma, self._lam)
        advantage = torch.from_numpy(by_time.T).float()
        return replace(groups, advantage=advantage, returns=advantage + value)


class HindsightCredit(Stateless):
    """HindsightCredit gives each step its return-to-go, on which a Decision Transformer is conditioned."""

    async def __call__(self, groups: Batch) -> Batch:
        return replace(groups, returns=returns_to_go(scrub(groups["reward"], groups.mask)))


def returns_to_go(rewards: Tensor) -> Tensor:
    return rewards.flip(-1).cumsum(-1).flip(-1)
