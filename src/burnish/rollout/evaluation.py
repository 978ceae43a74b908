"""Scoring a model on every task of a set, once."""

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist, fmean, pstdev, stdev

from burnish.core.errors import BurnishError
from burnish.core.images import Picture
from burnish.core.messages import swapped
from burnish.core.records import Call, Group, Metrics
from burnish.core.seeds import Shuffle, derive_seed
from burnish.core.settings import RolloutSettings
from burnish.data.tasks import Row, Tasks
from burnish.rollout.episode import BatchCheck
from burnish.rollout.runner import Draw, Runner, play_all
from burnish.rollout.settings import EvalSettings

EPISODES_AT_ONCE = 1024
Z = NormalDist().inv_cdf(0.975)


def summarise(groups: Sequence[Group]) -> Metrics:
    """What training and evaluation both report. A mean is over the episodes that have the number."""
    episodes = [episode for group in groups for episode in group.episodes]
    numbers = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            numbers["reward"].append(episode.reward)
            for name, value in episode.rewards.items() if list(episode.rewards) != ["reward"] else ():
                numbers[f"reward/{name}"].append(value)
        for name, value in episode.logs.items():
            numbers[f"log/{name}"].append(value)
    sampled = episodes + [episode for group in groups for episode in group.left_out]
    failures = Counter(f"failed/{episode.failure}" for episode in sampled if episode.failure)
    forks = Counter(f"forks/{call.fork}" for episode in episodes for call in episode.calls if call.fork)
    counts: Counter[str] = Counter()
    for episode in sampled:
        counts.update({"stragglers": 1} if episode.dropped == "straggler" else episode.counts)
    return {
        **{name: fmean(values) for name, values in numbers.items()},
        "episodes": len(episodes),
        "truncated": fmean(episode.outcome == "truncated" for episode in episodes),
        "failed": failures.total(),
        **failures,
        "sampled_tokens": sum(episode.sampled_tokens for episode in sampled),
        "turns": fmean(len(episode.calls) for episode in episodes),
        "forks": forks.total(),
        **forks,
        **counts,
    }


def by_domain(groups: Sequence[Group], figures: Callable[[Sequence[Group]], Metrics]) -> Metrics:
    return {
        f"domain/{domain}/{name}": value
        for domain in sorted({group.domain for group in groups} - {""})
        for name, value in figures([group for group in groups if group.domain == domain]).items()
    }


def summarise_step(groups: Sequence[Group], version: int) -> Metrics:
    """With the books: every sampled token is trained, or dropped for a cause. `version` is that of the weights."""
    dropped: Counter[str] = Counter()
    oldest = version
    for episode in (episode for group in groups for episode in group.episodes + group.left_out):
        for call in episode.calls:
            if cause := "failed" if episode.failure else "untrained" if not call.trained else episode.dropped:
                dropped[f"dropped_tokens/{cause}"] += len(call.sampled_ids)
            else:
                oldest = min(oldest, min(call.versions, default=oldest))
    return {
        **summarise(groups),
        **by_domain(groups, summarise),
        "reward_std": pstdev(episode.reward or 0.0 for group in groups for episode in group.scored),
        "constant_groups": fmean(group.constant for group in groups),
        "dropped_tokens": dropped.total(),
        **dropped,
        "lag": version - oldest,
        **_decode_batch([call for group in groups for each in group.episodes + group.left_out for call in each.calls]),
    }


def _decode_batch(calls: Sequence[Call]) -> Metrics:
    """Return the mean and the most replies in a pass, or nothing if the embedded sampler drew none of these."""
    if not (decoded := [call for call in calls if call.company.most]):
        return {}
    mean = sum(len(call.sampled_ids) for call in decoded) / sum(call.company.passes for call in decoded)
    return {"decode_batch": round(mean, 6), "decode_batch_max": max(call.company.most for call in decoded)}


class Evaluation:
    """Every evaluation of a run uses the same random numbers, so two differ only because the model does."""

    def __init__(
        self,
        runner: Runner,
        check_batch: BatchCheck,
        sets: Sequence[Tasks],
        settings: EvalSettings,
        rollout: RolloutSettings,
        seed: int,
    ) -> None:
        self._runner, self._sets, self._settings, self._seed = runner, sets, settings, seed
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
            groups += await play_all(self._runner, some, self._rollout, "The evaluation")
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
