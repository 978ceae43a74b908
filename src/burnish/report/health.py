"""This module is the one judge of a run's health. The terminal, the viewer and the report all show what it says."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

from burnish.core.records import Metrics
from burnish.report.findings import TRAINED_ON, Finding, find, headline
from burnish.report.trend import FEWEST_STEPS, Trend, values_of

END_STEPS = 4  # the fewest steps that are averaged at each end of the training curve
END_SHARE = 5  # In a longer run, each end is a fifth of the curve.
NO_ERROR = {"message": "The run did not keep its error.", "traceback": ""}
_TOO_EARLY = f"That takes two evaluations, or {2 * END_STEPS} steps."


@dataclass(frozen=True)
class Health:
    """A Health is the verdict on a run, with its evidence. It is "doubtful" if better scores come with a fault."""

    state: Literal["good", "doubtful", "bad", "unclear"]
    title: str
    evidence: list[str]
    findings: list[Finding] = field(default_factory=list)
    error: Mapping[str, str] | None = None  # the `message` and the `traceback` of what ended a failed run
    findings_from: int | None = None  # the step from which every rule applies, if the run has not yet reached it


def judge(
    metrics: Sequence[Metrics],
    evals: Sequence[Metrics],
    settings: Mapping[str, Any] | None = None,
    about: Mapping[str, Any] | None = None,
) -> Health:
    """Judge a run by its logs, its settings as in config.toml, and `about`, which is its run.json.

    An error outranks a serious finding, and a serious finding outranks any rise in the scores.
    """
    settings, about = settings or {}, about or {}
    last = metrics[-1]["step"] if metrics else 0
    changes = [change for change in about.get("changes", ()) if change["step"] <= last]
    run = Trend(metrics, evals, settings, changes)
    findings = find(metrics, evals, settings, changes, about.get("context_length"))
    progress = _progress(run.steps, run.evals)
    since = [f"Scores from before step {run.start} are left out, as they cannot be compared."] * bool(run.start)
    first = None if run.late else max(run.first_step, 1) + FEWEST_STEPS - 1
    health = replace(progress, evidence=progress.evidence + since, findings=findings, findings_from=first)
    if about.get("status") == "failed":
        title = f"Failed after step {last}" if last else "Failed before its first step"
        return Health("bad", title, [], findings, about.get("error") or NO_ERROR)
    if health.state == "bad" or not (findings and findings[0].serious):
        return health
    fault = findings[0].title
    if health.state == "good":
        return replace(health, state="doubtful", title=f"Better scores, but {fault[0].lower()}{fault[1:]}")
    return replace(health, state="bad", title=fault, evidence=[line for line in health.evidence if line != _TOO_EARLY])


@dataclass(frozen=True)
class _Estimate:
    value: float
    low: float
    high: float
    when: str

    def side_of(self, other: "_Estimate") -> int:
        """Return 1 if this value is clearly above the other, -1 if clearly below, or else 0, by Newcombe's method."""
        under, over = sorted((self, other), key=lambda level: level.value)
        if over.value - under.value > math.hypot(over.value - over.low, under.high - under.value):
            return 1 if over is self else -1
        return 0


def _progress(metrics: Sequence[Metrics], evals: Sequence[Metrics]) -> Health:
    """Judge only whether the scores have moved."""
    trained, tested = headline(metrics), headline(evals)
    whole = (row for row in evals if all(values_of([row], key) for key in (tested, "low", "high")))
    levels = [_Estimate(row[tested], row["low"], row["high"], f"step {row['step']}") for row in whole]
    ends = _ends(metrics, trained)
    evidence = [_change(f"Evaluation {tested}", levels[0], levels[-1])] if len(levels) > 1 else []
    if evals and (seen := evals[-1].get(TRAINED_ON)):
        evidence.append(f"That evaluation is a training score: {seen} of its tasks are trained on.")
    evidence += [_change(f"Training {trained}", *ends)] if ends else []
    training_sign, sign = (1 if name == "reward" else -1 for name in (trained, tested))  # Only a reward should rise.
    training = training_sign * ends[1].side_of(ends[0]) if ends else 0
    if len(levels) > 1:
        first, *_, last = levels
        best = max(levels, key=lambda level: sign * level.value)
        if sign * best.side_of(first) > 0 and sign * last.side_of(best) < 0:
            return Health("bad", "Learnt, then fell back", [_change(f"Evaluation {tested}", best, last), *evidence])
        if side := sign * last.side_of(first):
            return Health("good", "Learning", evidence) if side > 0 else Health("bad", "Getting worse", evidence)
        if training > 0:
            return Health("unclear", "Better in training, but not clearly in evaluation", evidence)
    if training < 0:
        return Health("bad", "Getting worse in training", evidence)
    if training > 0:
        return Health("good", "Learning, by its training curve", evidence)
    if evidence:
        return Health("unclear", "No clear change", evidence)
    return Health("unclear", "Too early to tell", [_TOO_EARLY])


def _ends(metrics: Sequence[Metrics], name: str) -> tuple[_Estimate, _Estimate] | None:
    rows = [row for row in metrics if values_of([row], name)]
    if len(rows) < 2 * END_STEPS:
        return None
    count = max(len(rows) // END_SHARE, END_STEPS)
    # The noise is judged from one step to the next, since the spread about a mean would count the trend itself.
    variance = fmean((after[name] - before[name]) ** 2 for before, after in pairwise(rows)) / 2
    margin = 2 * math.sqrt(variance / count)

    def level(some: Sequence[Metrics]) -> _Estimate:
        mean = fmean(row[name] for row in some)
        return _Estimate(mean, mean - margin, mean + margin, f"steps {some[0]['step']} to {some[-1]['step']}")

    return level(rows[:count]), level(rows[-count:])


def _change(what: str, before: _Estimate, after: _Estimate) -> str:
    noise = "beyond" if after.side_of(before) else "within"
    return f"{what}: {before.value:.3g} ({before.when}) → {after.value:.3g} ({after.when}), {noise} the noise."
