"""This module chooses the tasks and noise seeds of a diffusion run, and reports the rewards of their videos."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from burnish.core.errors import BurnishError
from burnish.core.plain import as_json
from burnish.core.protocols import State, Stateless
from burnish.core.records import Metrics
from burnish.core.seeds import derive_seed
from burnish.data.tasks import Order, Tasks
from burnish.diffusion.learner import Draw
from burnish.rollout.evaluation import interval

log = logging.getLogger("burnish")
MAX_UNSCORED = 16  # The run stops after this many NaN rewards in a row, or a whole batch if that is more.
NO_SCORES = "Check the reward, and that the tasks' references show what it looks for."


@dataclass
class Videos:
    """Videos holds the draws of a step or an evaluation, and their rewards once the learner has scored them."""

    draws: Sequence[Draw]
    rewards: Sequence[float] = ()  # NaN for a video that could not be scored

    @property
    def scored(self) -> list[float]:
        return [reward for reward in self.rewards if not math.isnan(reward)]

    def summary(self) -> Metrics:
        scored, count = self.scored, len(self.draws)
        spread = {"reward": fmean(scored), "reward_std": pstdev(scored)} if scored else {}
        return spread | {"videos": count, "failed": 1 - len(scored) / count}

    def rows(self) -> Iterator[dict[str, Any]]:
        for draw, reward in zip(self.draws, self.rewards, strict=True):
            yield {
                "task": as_json(draw.row.task),
                "task_id": draw.row.id,
                "seed": draw.seed,
                "reward": None if math.isnan(reward) else reward,
                "clip": draw.clip and "/".join(draw.clip.parts[-3:]),
            }


class VideoSource:
    """A VideoSource gives each step its draws. It generates nothing, because the learner does its own sampling."""

    def __init__(self, tasks: Tasks, batch: int, seed: int) -> None:
        self._order, self._batch, self._seed = Order([tasks], seed), batch, seed
        self._current: Videos | None = None
        self._unscored, self._warned = 0, False

    async def take(self, step: int) -> Videos:
        if self._unscored >= max(MAX_UNSCORED, self._batch):
            raise BurnishError(f"The reward was NaN for the last {self._unscored} videos. {NO_SCORES}")
        numbers = range(self._order.drawn, self._order.drawn + self._batch)
        self._current = Videos([Draw(n, self._order.next(), derive_seed(self._seed, "noise", n)) for n in numbers])
        return self._current

    async def publish(self, learner: Any, version: int) -> None:
        """Fetch the last step's rewards from the learner. There is no sampler to send weights to."""
        if (videos := self._current) is None:
            return
        self._current, videos.rewards = None, await learner.call("rewards")
        for draw, reward in zip(videos.draws, videos.rewards, strict=True):
            self._unscored = self._unscored + 1 if math.isnan(reward) else 0
            if self._unscored and not self._warned:
                self._warned = True
                log.warning("The reward is NaN for %s, so that video is left out. `failed` counts all.", draw.row.place)

    def state_dict(self) -> State:
        return self._order.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._order.load_state_dict(state)


class NoCredit(Stateless):
    """NoCredit passes the draws on unchanged, because the reward's gradient already assigns credit to each pixel."""

    async def __call__(self, groups: Videos) -> Sequence[Draw]:
        return groups.draws


async def evaluate(learner: Any, tasks: Tasks, seed: int, clips: int, folder: Path) -> tuple[Metrics, Videos]:
    """Score each task, with the same noise in every evaluation, and write the first `clips` videos to `folder`."""
    began = time.perf_counter()
    draws = [
        Draw(n, row, derive_seed(seed, "eval", row.id), folder / f"task-{row.id}.mp4" if n < clips else None)
        for n, row in enumerate(tasks)
    ]
    videos = Videos(draws, await learner.call("evaluate", draws))
    if not videos.scored:
        raise BurnishError(f"The reward was NaN for every task of the evaluation. {NO_SCORES}")
    low, high = interval(videos.scored)
    figures = {"low": low, "high": high, "tasks": len(videos.scored), "seconds": time.perf_counter() - began}
    return videos.summary() | figures, videos
