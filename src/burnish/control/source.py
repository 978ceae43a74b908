"""This module holds a control run's source and evaluation, and turns their episodes into metrics and stored rows."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from burnish.control.batch import Batch
from burnish.control.collector import Collector
from burnish.control.policies import Policy
from burnish.control.spaces import Spaces
from burnish.core.protocols import Learner, Stateless
from burnish.core.records import Metrics
from burnish.core.seeds import derive_seed
from burnish.losses.reduce import scrub
from burnish.rollout.evaluation import interval
from burnish.runtime.threads import Compute


class Evaluated(Batch):
    """Evaluated marks the episodes of an evaluation, which are stored with all their steps."""


class EpisodeSource(Stateless):
    """An EpisodeSource collects each step's episodes with the learner's own policy, so it has no weights to publish."""

    def __init__(self, collector: Collector, policy: Policy, min_steps: int, seed: int, compute: Compute) -> None:
        self._collector, self._policy, self._min_steps, self._seed = collector, policy, min_steps, seed
        self._compute = compute

    async def take(self, step: int) -> Batch:
        act, seed = self._policy.actor(self._collector.count, greedy=False), derive_seed(self._seed, "play", step)
        return await self._compute(self._collector.collect, act, seed, self._min_steps)

    async def publish(self, learner: Learner[Any], version: int) -> None:
        pass


def evaluate(collector: Collector, policy: Policy, greedy: bool, seed: int) -> tuple[Metrics, Batch]:
    began = time.perf_counter()
    episodes = collector.collect(policy.actor(collector.count, greedy), derive_seed(seed, "eval"))
    low, high = interval(_returns(episodes))
    scores = {"low": low, "high": high, "tasks": collector.count, "seconds": time.perf_counter() - began}
    return summarise(episodes) | scores, Evaluated(**vars(episodes))


def summarise(episodes: Batch) -> Metrics:
    returns, steps = torch.tensor(_returns(episodes), dtype=torch.float64), int(episodes["mask"].sum())
    return {
        "reward": returns.mean().item(),
        "reward_std": returns.std(correction=0).item(),
        "episodes": len(returns),
        "env_steps": steps,
        "length": steps / len(returns),
        "truncated": 1 - sum(_terminated(episodes)) / len(returns),
    }


def encode(episodes: Batch, spaces: Spaces) -> Iterator[dict[str, Any]]:
    """Yield a row to store for each episode. An evaluation's rows can be read back as demonstrations."""
    lengths, terminated = episodes["mask"].sum(1).tolist(), _terminated(episodes)
    for index, (reward, length) in enumerate(zip(_returns(episodes), lengths, strict=True)):
        row = {"reward": reward, "length": length, "outcome": "finished" if terminated[index] else "truncated"}
        if isinstance(episodes, Evaluated):
            steps = episodes.take(index).real()
            row["observations"] = spaces.write_observations(steps["observation"].numpy()).tolist()
            row["actions"] = spaces.write_actions(steps["action"].numpy()).tolist()
            row["rewards"] = steps["reward"].tolist()
        yield row


def _returns(episodes: Batch) -> list[float]:
    return scrub(episodes["reward"], episodes.mask).double().sum(1).tolist()


def _terminated(episodes: Batch) -> list[bool]:
    return scrub(episodes["terminated"], episodes.mask).any(1).tolist()
