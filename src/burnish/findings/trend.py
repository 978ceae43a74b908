"""A run's latest steps, beside its first ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from burnish.core.plain import lookup
from burnish.core.records import Metrics

FEWEST_STEPS, MOST_STEPS = 5, 20  # in a window


class Trend:
    """A window is a quarter of the run so far, within those bounds. A figure that it lacks is NaN, and so no fault."""

    def __init__(self, metrics: Sequence[Metrics], evals: Sequence[Metrics], settings: Mapping[str, Any]) -> None:
        size = min(max(len(metrics) // 4, FEWEST_STEPS), MOST_STEPS)
        self.late = metrics[-size:] if len(metrics) >= size else []
        self.early = metrics[:size] if len(metrics) >= 2 * size else []
        self.evals, self._settings = evals, settings

    def __call__(self, figure: str | Callable[[Metrics], float]) -> float:
        """Its mean of late."""
        return _mean(_values(self.late, figure))

    def at_first(self, figure: str | Callable[[Metrics], float]) -> float:
        return _mean(_values(self.early, figure))

    def moved(self, name: str) -> int:
        """1 if it has risen by more than twice the standard error, -1 if it has so fallen, and otherwise 0."""
        before, now = _values(self.early, name), _values(self.late, name)
        if len(before) < 2 or len(now) < 2:
            return 0
        change, error = fmean(now) - fmean(before), math.sqrt(variance(before) / len(before) + variance(now) / len(now))
        return (change > 2 * error) - (change < -2 * error)

    def totals(self, prefix: str) -> dict[str, float]:
        """The late mean of each figure under a prefix, which a step leaves out when it is 0."""
        names = {name for row in self.late for name in row if name.startswith(prefix)}
        return {name.removeprefix(prefix): fmean(row.get(name) or 0 for row in self.late) for name in sorted(names)}

    def setting(self, name: str) -> Any:
        value = lookup(self._settings, name)
        return None if value == "none" else value

    @property
    def lately(self) -> str:
        return f"in the last {len(self.late)} steps"


def _values(rows: Sequence[Metrics], figure: str | Callable[[Metrics], float]) -> list[float]:
    values = []
    for row in rows:
        try:
            value = row[figure] if isinstance(figure, str) else figure(row)
            values += [value] if math.isfinite(value) else []
        except (KeyError, TypeError, ZeroDivisionError):
            pass
    return values


def _mean(values: list[float]) -> float:
    return fmean(values) if values else math.nan
