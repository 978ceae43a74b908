"""Whether a run is learning, in a sentence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal

from burnish.core.records import Metrics
from burnish.report.findings import TRAINED_ON, headline

FEWEST_STEPS = 4  # at each end of the training curve
END_SHARE = 5  # an end is a fifth of it


@dataclass(frozen=True)
class Verdict:
    state: Literal["good", "bad", "unclear"]
    title: str
    evidence: list[str]


@dataclass(frozen=True)
class _Level:
    value: float
    low: float
    high: float
    when: str

    def side_of(self, other: "_Level") -> int:
        """1 if it is clearly above, -1 if clearly below. The two intervals combine as in Newcombe's method."""
        under, over = sorted((self, other), key=lambda level: level.value)
        clear = over.value - under.value > math.hypot(over.value - over.low, under.high - under.value)
        return 0 if not clear else 1 if over is self else -1


def judge(metrics: Sequence[Metrics], evals: Sequence[Metrics]) -> Verdict:
    trained, tested = headline(metrics), headline(evals)
    ends, levels = _ends(metrics, trained), _evaluations(evals, tested)
    evidence = [_change(f"Evaluation {tested}", levels[0], levels[-1])] if levels[1:] else []
    if seen := evals[-1].get(TRAINED_ON) if evals else None:
        evidence.append(f"That evaluation is a training score: {seen} of its tasks are trained on.")
    evidence += [_change(f"Training {trained}", *ends)] if ends else []
    training = _better(trained) * ends[1].side_of(ends[0]) if ends else 0
    if levels[1:]:
        sign, (first, *_, last) = _better(tested), levels
        best = max(levels, key=lambda level: sign * level.value)
        if sign * best.side_of(first) > 0 and sign * last.side_of(best) < 0:
            return Verdict("bad", "Learnt, then fell back", [_change(f"Evaluation {tested}", best, last), *evidence])
        if side := sign * last.side_of(first):
            return Verdict("good", "Learning", evidence) if side > 0 else Verdict("bad", "Getting worse", evidence)
        if training > 0:
            return Verdict("unclear", "Better in training, but not clearly in evaluation", evidence)
    if training:
        if training < 0:
            return Verdict("bad", "Getting worse in training", evidence)
        return Verdict("good", "Learning, by its training curve", evidence)
    if evidence:
        return Verdict("unclear", "No clear change", evidence)
    return Verdict("unclear", "Too early to tell", [f"That takes two evaluations, or {2 * FEWEST_STEPS} steps."])


def _better(name: str) -> int:
    return 1 if name == "reward" else -1


def _evaluations(evals: Sequence[Metrics], name: str) -> list[_Level]:
    whole = (row for row in evals if all(math.isfinite(row.get(key, math.nan)) for key in (name, "low", "high")))
    return [_Level(row[name], row["low"], row["high"], f"step {row['step']}") for row in whole]


def _ends(metrics: Sequence[Metrics], name: str) -> tuple[_Level, _Level] | None:
    rows = [row for row in metrics if math.isfinite(row.get(name, math.nan))]
    if len(rows) < 2 * FEWEST_STEPS:
        return None
    count = max(len(rows) // END_SHARE, FEWEST_STEPS)
    # The noise is judged from one step to the next, since the spread about a mean would count the trend itself.
    variance = fmean((after[name] - before[name]) ** 2 for before, after in pairwise(rows)) / 2
    margin = 2 * math.sqrt(variance / count)

    def level(some: Sequence[Metrics]) -> _Level:
        mean = fmean(row[name] for row in some)
        return _Level(mean, mean - margin, mean + margin, f"steps {some[0]['step']} to {some[-1]['step']}")

    return level(rows[:count]), level(rows[-count:])


def _change(what: str, before: _Level, after: _Level) -> str:
    noise = "beyond" if after.side_of(before) else "within"
    return f"{what}: {before.value:.3g} ({before.when}) → {after.value:.3g} ({after.when}), {noise} the noise."
