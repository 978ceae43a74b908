"""This module measures how a run's metrics have moved, and words advice in terms of the run's own settings."""

import contextlib
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, variance
from typing import Any

from burnish.core.plain import lookup
from burnish.core.records import Metrics
from burnish.core.settings import NONE
from burnish.store.folder import changes_scores

FEWEST_STEPS, MOST_STEPS = 5, 20  # the bounds on a window
Figure = str | Callable[[Metrics], float]  # the name of a metric, or a function of a step's metrics
Changes = Sequence[Mapping[str, Any]]  # as in run.json, each with a `setting` and the first `step` that it applied to


class Trend:
    """A Trend compares the first and the last window of a run's steps, each about a quarter of the run so far.

    Scores from before a change such as a new reward are not comparable, so the run counts as beginning at that change.
    """

    def __init__(
        self,
        metrics: Sequence[Metrics],
        evals: Sequence[Metrics],
        settings: Mapping[str, Any],
        changes: Changes = (),
        context_length: int | None = None,
    ) -> None:
        self.context_length = context_length  # of the model, if it is known
        self._settings, self._changes = settings, changes
        rescored = [change for change in changes if changes_scores(change["setting"], change.get("now"))]
        self.start = max((each["step"] for each in rescored), default=0)
        self.first_step = max((each["step"] for each in rescored if not each["setting"].startswith("eval.")), default=0)
        self.steps, self.evals = since(metrics, self.first_step), since(evals, self.start)
        size = min(max(len(self.steps) // 4, FEWEST_STEPS), MOST_STEPS)
        self.recent = self.steps[-size:]  # the last window, even if it is not yet full
        self.late = self.recent if len(self.steps) >= size else []
        self.early = self.steps[:size] if len(self.steps) >= 2 * size else []
        self.lately = f"in the last {len(self.recent)} steps" if self.recent[1:] else "in the last step"

    def __call__(self, figure: Figure) -> float:
        """Return the mean of a metric over the last window, or NaN until that is full."""
        return mean_of(self.late, figure)

    def so_far(self, figure: Figure) -> float:
        """Return the mean of a metric over the last window, however few steps that has."""
        return mean_of(self.recent, figure)

    def at_first(self, figure: Figure) -> float:
        return mean_of(self.early, figure)

    def moved(self, name: str) -> int:
        """Return 1 if a metric has risen by more than twice the standard error, -1 if it has so fallen, or else 0."""
        before, now = values_of(self.early, name), values_of(self.late, name)
        if len(before) < 2 or len(now) < 2:
            return 0
        change, error = fmean(now) - fmean(before), math.sqrt(variance(before) / len(before) + variance(now) / len(now))
        return (change > 2 * error) - (change < -2 * error)

    def totals(self, prefix: str) -> dict[str, float]:
        """Return the last window's mean of each metric under a prefix. A step that lacks one counts as 0."""
        names = {name for row in self.recent for name in row if name.startswith(prefix)}
        return {name.removeprefix(prefix): fmean(row.get(name) or 0 for row in self.recent) for name in sorted(names)}

    def peak(self, figure: Figure) -> int:
        """Return the step of the last window at which a metric is highest. Of equal steps, it is the latest."""
        return int(max(reversed(self.recent), key=lambda row: values_of([row], figure))["step"])

    def last_change(self, matters: Callable[[str], bool]) -> int:
        """Return the step of the last change to a setting that matters, or 0 if there was none."""
        return max((change["step"] for change in self._changes if matters(change["setting"])), default=0)

    def setting(self, name: str) -> Any:
        value = lookup(self._settings, name)
        return None if value == NONE else value

    def scaled(self, name: str, factor: float) -> float | None:
        """Return a multiple of a setting's value, or None if the setting is unset."""
        if (value := self.setting(name)) is None:
            return None
        return int(value * factor) if isinstance(value, int) else float(f"{value * factor:.2g}")

    def untried(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values that differ from the run's own. None stands for no value, and is left out."""
        return {name: value for name, value in values.items() if value is not None and value != self.setting(name)}

    def advise(self, values: Mapping[str, Any]) -> str:
        """Return a sentence that offers each of these values beside the run's own, or "" if there are none."""
        offers = [f"{name} to {_as_flag(value)} (now {_as_flag(self.setting(name))})" for name, value in values.items()]
        return f"Set {', or '.join(offers)}." if offers else ""


def since(rows: Sequence[Metrics], step: int) -> Sequence[Metrics]:
    """Return the rows of a log from a step on."""
    return rows[bisect_left(rows, step, key=lambda row: int(row["step"])) :] if step else rows


def values_of(rows: Sequence[Metrics], figure: Figure) -> list[float]:
    """Return a metric at each step at which it is a finite number."""
    values = []
    for row in rows:
        with contextlib.suppress(KeyError, TypeError, ZeroDivisionError):
            if math.isfinite(value := row[figure] if isinstance(figure, str) else figure(row)):
                values.append(value)
    return values


def mean_of(rows: Sequence[Metrics], figure: Figure) -> float:
    """Return the mean of a metric, or NaN if no step has it. NaN fails every comparison, so it leads to no finding."""
    return fmean(values) if (values := values_of(rows, figure)) else math.nan


def moves_with(rows: Sequence[Metrics], one: Figure, other: Figure) -> float:
    """Return the cosine between two metrics' changes from step to step. It is 1 if they always move in proportion."""
    # Any two metrics that both rise are correlated. Their noise is shared only if one depends on the other.
    points = [point for row in rows if len(point := values_of([row], one) + values_of([row], other)) == 2]
    moves = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(points)]
    size = math.hypot(*(x for x, _ in moves)) * math.hypot(*(y for _, y in moves))
    return sum(x * y for x, y in moves) / size if size else 0.0


def _as_flag(value: Any) -> str:
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value).lower()
