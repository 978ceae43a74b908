"""The loss on rows that are not trained on."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence

import numpy as np

from burnish.core.errors import BurnishError
from burnish.core.records import Group, Metrics
from burnish.core.targets import Array
from burnish.data.tasks import Row, Tasks
from burnish.rollout.demonstrations import Reader, summarise_rows
from burnish.rollout.evaluation import half_width, interval
from burnish.rollout.summary import by_domain

ROWS_AT_ONCE = 64
_WITH_INTERVAL = {"loss": "", "accuracy": "accuracy_", "margin": "margin_"}
Measure = Callable[[Sequence[Group]], Awaitable[dict[str, Array]]]  # figures, of each episode that has calls


class Validation:
    """The mean is the one that training takes: over `tokens`, where they are among the figures, or else over rows."""

    def __init__(self, sets: Sequence[Tasks], read: Reader, measure: Measure) -> None:
        self._sets, self._read, self._measure = sets, read, measure

    async def __call__(self) -> tuple[Metrics, list[Group]]:
        began, groups = time.perf_counter(), list[Group]()
        for rows in batches(self._sets):
            groups += (some := await asyncio.wrap_future(self._read(rows, len(groups))))
            if measured := [episode for group in some for episode in group.episodes if episode.calls]:
                figures = await self._measure(some)
                for number, episode in enumerate(measured):
                    episode.logs = {name: values[number].item() for name, values in figures.items()}
        if "loss" not in (scores := _means(groups)):
            raise BurnishError(
                "No evaluation row has a reply within the limit on tokens. Raise rollout.max_episode_tokens, or "
                "evaluate on other rows."
            )
        seconds = {"seconds": time.perf_counter() - began}
        return summarise_rows(groups) | scores | by_domain(groups, _means) | seconds, groups


def batches(sets: Sequence[Tasks]) -> Iterator[list[Row]]:
    rows = itertools.chain(*sets)
    return iter(lambda: list(itertools.islice(rows, ROWS_AT_ONCE)), [])


def _means(groups: Sequence[Group]) -> Metrics:
    columns = defaultdict(list)
    for episode in (episode for group in groups for episode in group.episodes):
        for name, value in episode.logs.items():
            columns[name].append(value)
    weights = np.array(columns.pop("tokens", np.ones(len(columns.get("loss", ())))))
    scores: Metrics = {"tasks": len(weights)}
    for name, values in columns.items():
        scores[name] = mean = np.average(values, weights=weights).item()
        if name in _WITH_INTERVAL:
            # Rows are what is independent. These have the weighted mean's variance, to first order.
            spread = (np.array(values) - mean) * (weights / weights.mean() - 1) + values
            half, least = half_width(spread.tolist()), 0.0 if name == "loss" else -np.inf
            low, high = interval(values) if name == "accuracy" else (max(mean - half, least), mean + half)
            scores |= {f"{_WITH_INTERVAL[name]}low": low, f"{_WITH_INTERVAL[name]}high": high}
    return scores
