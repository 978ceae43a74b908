"""What is to be trained: a row for each token, and the vectors that a model gives for those rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from burnish.core.records import Call, Episode

Array = NDArray[Any]
Column = TypeVar("Column")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Targets(Generic[Column]):
    """Columns of shape [targets], as numpy arrays or, inside a loss, tensors. An episode's rows are adjacent."""

    calls: Sequence[Call]
    group: Column
    episode: Column
    call: Column  # index into `calls`
    position: Column  # index into that call's sampled ids
    weight: Column  # 0 makes a token ineligible: it reaches no loss, divisor or statistic
    advantage: Column
    sampler_logp: Column
    start_logp: Column | None = None  # the policy's, before this step's first update
    reference_logp: Column | None = None
    teacher_logp: Column | None = None
    value: Column | None = None  # the critic's, before this step's first update
    returns: Column | None = None

    @property
    def eligible(self) -> Column:
        weight: Any = self.weight
        return weight > 0

    def map(self, change: Callable[[Column], Other]) -> Targets[Other]:
        """Apply a function to every column that is present."""
        columns = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "calls"}
        changed: dict[str, Any] = {name: change(column) for name, column in columns.items() if column is not None}
        return replace(self, **changed)  # type: ignore[return-value]

    def select(self: Targets[Array], rows: Array) -> Targets[Array]:
        return self.map(lambda column: column[rows])

    def whole_episodes(self: Targets[Array], marked: Array) -> Array:
        """The row numbers of every episode that has a marked row."""
        return np.flatnonzero(np.isin(self.episode, distinct(self.episode[marked])))

    def episode_rows(self: Targets[Array]) -> list[Array]:
        """The row numbers of each episode: the units that are never split."""
        if not len(self.episode):
            return []
        return np.split(np.arange(len(self.episode)), np.flatnonzero(np.diff(self.episode)) + 1)


@dataclass(frozen=True)
class Scores(Generic[Column]):
    """The output head's vectors, each of shape [targets]. One that nobody asked for is None."""

    logp: Column
    entropy: Column | None = None
    value: Column | None = None
    divergence: Column | None = None  # from a teacher


def distinct(column: Array) -> Array:
    """Return what `np.unique` does, but quickly for a column in which equal values mostly stand together."""
    return np.unique(np.append(column[:1], column[1:][column[1:] != column[:-1]]))


def sampled_targets(episodes: Sequence[Episode], groups: Array | None = None) -> Targets[Array]:
    """A row for every token that the policy sampled in a trained call, with no advantage yet."""
    owned = [(number, call) for number, episode in enumerate(episodes) for call in episode.calls if call.trained]
    calls = [call for _, call in owned]
    lengths = np.array([len(call.sampled_ids) for call in calls], dtype=np.int64)
    owner = np.repeat(np.array([number for number, _ in owned], dtype=np.int64), lengths)
    return Targets(
        calls=calls,
        group=owner if groups is None else groups[owner],
        episode=owner,
        call=np.repeat(np.arange(len(calls)), lengths),
        position=np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths),
        weight=np.array([not episode.dropped for episode in episodes], dtype=np.float64)[owner],
        advantage=np.zeros(lengths.sum()),
        sampler_logp=np.fromiter(chain.from_iterable(call.sampler_logp for call in calls), np.float64),
    )
