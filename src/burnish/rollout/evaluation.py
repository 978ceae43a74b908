"""Scoring a model on every task of a set, once."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist, fmean, stdev

from burnish.core.errors import BurnishError
from burnish.core.images import Picture
from burnish.core.messages import swapped
from burnish.core.records import Group, Metrics
from burnish.core.seeds import Shuffle, derive_seed
from burnish.core.settings import RolloutSettings
from burnish.data.tasks import Row, Tasks
from burnish.rollout.faults import BatchCheck
from burnish.rollout.players import Draw, Players, play_all
from burnish.rollout.settings import EvalSettings
from burnish.rollout.summary import by_domain, summarise

EPISODES_AT_ONCE = 1024
Z = NormalDist().inv_cdf(0.975)


class Evaluation:
    """Every evaluation of a run uses the same random numbers, so two differ only because the model does."""

    def __init__(
        self,
        players: Players,
        check_batch: BatchCheck,
        sets: Sequence[Tasks],
        settings: EvalSettings,
        rollout: RolloutSettings,
        seed: int,
    ) -> None:
        self._players, self._sets, self._settings, self._seed = players, sets, settings, seed
        self._check_batch = check_batch
        temperature = rollout.temperature if settings.temperature is None else settings.temperature
        # No spares, which would favour short episodes.
        own = {"group_size": settings.samples, "temperature": temperature, "spares": 0}
        self._rollout = rollout.model_copy(update=own)
        if settings.shuffle_images and sum(bool(_pictures_of(row)) for tasks in sets for row in tasks) < 2:
            raise BurnishError("eval.shuffle_images needs at least two evaluation tasks with images. Remove it.")

    async def __call__(self) -> tuple[Metrics, list[Group]]:
        began, groups = time.perf_counter(), []
        rows = enumerate(
            itertools.chain(*map(_with_others_images, self._sets) if self._settings.shuffle_images else self._sets)
        )
        draws = (Draw(number, row, derive_seed(self._seed, "eval", row.id)) for number, row in rows)
        while some := list(itertools.islice(draws, max(EPISODES_AT_ONCE // self._rollout.group_size, 1))):
            groups += await play_all(self._players, some, self._rollout, "The evaluation")
        self._check_batch(groups, "the evaluation")
        if self._settings.pass_reward is not None:
            self._check_batch.require_reward("eval.pass_reward", self._settings.pass_reward)
        figures = self._figures(groups) | by_domain(groups, self._figures)
        return figures | {"seconds": time.perf_counter() - began}, groups

    def _figures(self, groups: Sequence[Group]) -> Metrics:
        scored, settings = [group.scored for group in groups if group.scored], self._settings
        if not scored:
            return summarise(groups) | {"tasks": 0}
        by_task = [fmean(episode.reward or 0.0 for episode in episodes) for episodes in scored]
        low, high = interval(by_task)
        marks = ([each.rewards.get(settings.pass_reward or "", each.reward or 0.0) for each in own] for own in scored)
        passes = [[mark >= settings.pass_mark for mark in own] for own in marks]
        sizes = sorted({settings.samples, *(2**power for power in range(settings.samples.bit_length()))})
        chances = {k: [pass_at(k, len(own), sum(own)) for own in passes if len(own) >= k] for k in sizes}
        scores = {"reward": fmean(by_task), "low": low, "high": high, "tasks": len(by_task)}
        return summarise(groups) | scores | {f"pass@{k}": fmean(each) for k, each in chances.items() if each}


def _with_others_images(tasks: Tasks) -> Iterator[Row]:
    """The tasks that have images stand in a random ring, and each is shown those of the next."""
    having = [position for position, row in enumerate(tasks) if _pictures_of(row)]
    shuffle = Shuffle(len(having), derive_seed("images"))
    ring = [having[shuffle[place]] for place in range(len(having))]
    donors = dict(zip(ring, ring[1:] + ring[:1], strict=True))
    for position, row in enumerate(tasks):
        others = itertools.cycle(_pictures_of(tasks[donors.get(position, position)]))
        yield replace(row, task=swapped(row.task, dict(zip(_pictures_of(row), others, strict=False)).__getitem__))


def _pictures_of(row: Row) -> list[Picture]:
    found: dict[Picture, Picture] = {}
    swapped(row.task, lambda picture: found.setdefault(picture, picture))
    return list(found)


def pass_at(k: int, tried: int, passed: int) -> float:
    """The chance that k of these tries hold a pass, which estimates pass@k without bias (Chen et al., 2021)."""
    return 1 - math.comb(tried - passed, k) / math.comb(tried, k)


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean over tasks: Wilson's if every score is 0 or 1, and otherwise Student's."""
    count, mean = len(scores), fmean(scores)
    if set(scores) <= {0, 1}:
        centre = (mean + Z**2 / (2 * count)) / (1 + Z**2 / count)
        half = Z * math.sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
        return min(max(centre - half, 0.0), mean), max(min(centre + half, 1.0), mean)
    half = half_width(scores)
    least, most = (0.0, 1.0) if 0 <= min(scores) <= max(scores) <= 1 else (-math.inf, math.inf)  # as a share is
    return max(mean - half, least), min(mean + half, most)


def half_width(scores: Sequence[float]) -> float:
    """Of Student's 95% interval for their mean."""
    return _student(len(scores) - 1) * stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else 0.0


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t. From 5 degrees of freedom, its series in 1/n is right to 0.2%."""
    if freedom < 5:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2) + 2.555 / freedom**3
