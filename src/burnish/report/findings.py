"""This module reads a run's metrics and says what is wrong with the run: by its trend, or after a single step."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from burnish.core.plain import lookup
from burnish.core.records import Metrics
from burnish.runtime.threads import current_compute

log = logging.getLogger("burnish")
MOST_DRIFT = {"fp32": 1e-3, "bf16": 0.05}  # by precision, between a sampler and a learner with the same weights
MOST_STALE_DRIFT = 0.3  # where the sampler's weights are older, or rounded to fp8
TRAINED_ON = "trained_on"  # in an evaluation that is not held out: how many of its tasks are trained on
FEWEST_STEPS, MOST_STEPS = 5, 20  # the bounds on a trend's window
MOSTLY = 0.85  # the fraction of a step's time that counts as most of it
BRIEF_SECONDS = 0.25  # A step this short is not worth advice on speed.
IDLE_STEPS = 5  # steps in a row with no signal before that is worth a warning
LONG_WAIT_SHARE, LONG_WAIT_SECONDS = 0.25, 0.5  # A wait for plain functions is long if it passes both, in one step.
Diagnosis = tuple[str, str, str] | None  # A rule returns a title, the evidence and advice, or None if all is well.


def headline(rows: Sequence[Metrics]) -> str:
    """Return the name of the metric that best shows a run's progress."""
    return next((name for name in ("reward", "kl/teacher") if any(name in row for row in rows)), "loss")


def merit(evaluation: Metrics) -> float:
    """Return a score that ranks evaluations, where higher is better."""
    return evaluation["reward"] if "reward" in evaluation else -evaluation["loss"]


class Trend:
    """A Trend compares the first and the last window of a run's steps, each about a quarter of the run so far."""

    def __init__(self, metrics: Sequence[Metrics], evals: Sequence[Metrics], settings: Mapping[str, Any]) -> None:
        size = min(max(len(metrics) // 4, FEWEST_STEPS), MOST_STEPS)
        self.late = metrics[-size:] if len(metrics) >= size else []
        self.early = metrics[:size] if len(metrics) >= 2 * size else []
        self.evals, self._settings = evals, settings
        self.lately = f"in the last {len(self.late)} steps"

    def __call__(self, figure: str | Callable[[Metrics], float]) -> float:
        """Return the mean of a metric over the last window."""
        return _mean(_values(self.late, figure))

    def at_first(self, figure: str | Callable[[Metrics], float]) -> float:
        return _mean(_values(self.early, figure))

    def moved(self, name: str) -> int:
        """Return 1 if a metric has risen by more than twice the standard error, -1 if it has so fallen, or else 0."""
        before, now = _values(self.early, name), _values(self.late, name)
        if len(before) < 2 or len(now) < 2:
            return 0
        change, error = fmean(now) - fmean(before), math.sqrt(variance(before) / len(before) + variance(now) / len(now))
        return (change > 2 * error) - (change < -2 * error)

    def totals(self, prefix: str) -> dict[str, float]:
        """Return the last window's mean of each metric under a prefix. A step that lacks one counts as 0."""
        names = {name for row in self.late for name in row if name.startswith(prefix)}
        return {name.removeprefix(prefix): fmean(row.get(name) or 0 for row in self.late) for name in sorted(names)}

    def setting(self, name: str) -> Any:
        value = lookup(self._settings, name)
        return None if value == "none" else value


def _values(rows: Sequence[Metrics], figure: str | Callable[[Metrics], float]) -> list[float]:
    values = []
    for row in rows:
        with contextlib.suppress(KeyError, TypeError, ZeroDivisionError):
            if math.isfinite(value := row[figure] if isinstance(figure, str) else figure(row)):
                values.append(value)
    return values


def _mean(values: list[float]) -> float:
    return fmean(values) if values else math.nan  # NaN fails every comparison, so a missing metric is no finding.


@dataclass(frozen=True)
class Finding:
    """A Finding is one problem that a rule found, as of `step`. `name` is the name of the rule."""

    name: str
    title: str
    evidence: str
    advice: str
    step: int


def find(metrics: Sequence[Metrics], evals: Sequence[Metrics], settings: Mapping[str, Any]) -> list[Finding]:
    """Return the findings that hold at the last step. `settings` are nested, as in a run's config.toml."""
    run = Trend(metrics, evals, settings)
    rules = RULES if settings.get("kind", "language") == "language" else [overfitting]
    found = ((rule.__name__, rule(run)) for rule in rules if run.late)
    return [Finding(name, *words, int(metrics[-1]["step"])) for name, words in found if words]


def no_signal(run: Trend) -> Diagnosis:
    compares = run.setting("advantage.mean") == "group" or run.setting("advantage.estimator") == "rloo"
    if not (compares and run.setting("loss.adv_tau") and run("constant_groups") >= 0.9):
        return None
    return (
        "Most groups give no signal",
        f"In {run('constant_groups'):.0%} of the groups {run.lately}, every episode got the same reward "
        f"(the mean is {run('reward'):.3g}).",
        "Read some episodes. If they are good, give the model harder tasks, or stop. If not, it has found a cheap "
        "reply that the reward overrates, such as an empty one."
        if run.moved("reward") > 0
        else "Use tasks that the model solves only some of the time, give partial credit, or raise rollout.group_size. "
        "`burnish train --dry-run` shows what the reward makes of real replies.",
    )


def cut_off(run: Trend) -> Diagnosis:
    """Report replies that stay truncated. A model that only rambles at first soon learns better from its reward."""
    if not (run.early and run("truncated") >= 0.5 and run.moved("truncated") >= 0 and run.moved("reward") <= 0):
        return None
    return (
        "Replies are cut off",
        f"{run('truncated'):.0%} of the episodes {run.lately} met a limit; at first, {run.at_first('truncated'):.0%}.",
        "Raise rollout.max_tokens, or the limit on an episode. If replies go on after the answer, set rollout.stop or "
        "advantage.overlong_buffer."
        if run("sampled_tokens") > 0
        else "Raise rollout.max_episode_tokens: a reply that is cut does not teach the model to stop.",
    )


def entropy_collapse(run: Trend) -> Diagnosis:
    if not (run("entropy") < min(0.05, 0.1 * run.at_first("entropy")) and run("constant_groups") >= 0.9):
        return None
    return (
        "Entropy is collapsing",
        f"It fell from {run.at_first('entropy'):.2f} to {run('entropy'):.3f} nats a token, and the episodes of "
        f"{run('constant_groups'):.0%} of the groups now score alike.",
        "Unless the tasks are solved, lower optim.lr, raise loss.eps_high as dapo does, or set loss.entropy_coef or "
        "loss.kl.coef, and start from an earlier checkpoint.",
    )


def overfitting(run: Trend) -> Diagnosis:
    name, sign = ("reward", 1) if run.evals and "reward" in run.evals[-1] else ("loss", -1)
    evals = [row for row in run.evals if {name, "low", "high"} <= row.keys() and TRAINED_ON not in row]
    if not evals or run.moved(name) != sign:
        return None
    best, last = max(evals, key=merit), evals[-1]
    if last["low"] <= best[name] <= last["high"] or best["low"] <= last[name] <= best["high"]:
        return None
    return (
        "Training improves while evaluation gets worse",
        f"The training {name} went from {run.at_first(name):.3g} to {run(name):.3g}, but the held-out one from "
        f"{best[name]:.3g} at step {best['step']} to {last[name]:.3g} at step {last['step']}, beyond its interval.",
        "Read some episodes that scored well: the model may be exploiting the reward, or memorising the tasks. "
        "Add tasks or stop earlier; burnish export --best gives the best by evaluation.",
    )


def length_runaway(run: Trend) -> Diagnosis:
    def length(row: Metrics) -> float:
        return row["sampled_tokens"] / row["episodes"]

    if not run(length) >= max(2 * run.at_first(length), run.at_first(length) + 8):
        return None
    if run.moved("reward") > 0 and run("truncated") < 0.5:  # The replies are longer, but also better.
        return None
    return (
        "Length is running away",
        f"An episode grew from {run.at_first(length):.0f} to {run(length):.0f} tokens, while the reward went from "
        f"{run.at_first('reward'):.3g} to {run('reward'):.3g}. {run('truncated'):.0%} now meet a limit.",
        "Check that the reward does not pay for length, and set advantage.overlong_buffer. Set loss.aggregation to "
        "token_mean or constant, since sequence_mean spares long wrong replies.",
    )


def drift(run: Trend) -> Diagnosis:
    stale, rounded = run("lag") > 0, run.setting("sampler.fp8") not in (None, "off")
    most = MOST_STALE_DRIFT if stale or rounded else MOST_DRIFT.get(run.setting("precision"), MOST_STALE_DRIFT)
    if not run("drift") > most:
        return None
    if stale:
        fix = "Lower rollout.max_lag or optim.lr"
    elif rounded:
        fix = "Turn sampler.fp8 off"
    else:
        fix = "Set precision to fp32, and try an engine with `burnish check-engine`"
    return (
        "The sampler and the learner disagree",
        f"Their log-probabilities differed by {run('drift'):.2g} a token {run.lately}; up to {most:g} is usual here.",
        f"{fix}. loss.correction.mode = truncate limits the harm.",
    )


def over_masking(run: Trend) -> Diagnosis:
    fractions: dict[str, float] = {"clipping": run("clipped") if run("clipped") > 0 else 0}
    for name, fraction in run.totals("masked/").items():
        mask = f"the {name.partition('/')[0]} mask"
        fractions[mask] = fractions.get(mask, 0) + fraction
    worst = max(fractions, key=fractions.__getitem__)
    if fractions[worst] < 0.25:
        return None
    return (
        "A trust region drops too much",
        f"{fractions[worst]:.0%} of the tokens {run.lately} lost their gradient to {worst}.",
        "The policy moves far from its samples. Lower optim.lr, optim.epochs or rollout.max_lag, or widen the bounds.",
    )


def failing_grader(run: Trend) -> Diagnosis:
    if not (run("episodes") > 0 and run("failed") / run("episodes") > 0.05):
        return None
    causes = run.totals("failed/")
    return (
        "Episodes cannot be scored",
        f"{run('failed') / run('episodes'):.0%} of the episodes {run.lately} failed and were left out, most by "
        f"{max(causes, key=causes.__getitem__, default='an unknown cause')}.",
        "Mend the reward or the environment; each failed episode holds its error. If a bad reply is the cause, return "
        "a low score, or the model escapes it.",
    )


def waiting(run: Trend) -> Diagnosis:
    if not (run("seconds") > BRIEF_SECONDS and run("sampled_tokens") > 0):
        return None
    fraction, lags = run("seconds/sampling") / run("seconds"), bool(run.setting("rollout.max_lag"))
    evidence = f"Waiting for episodes took {fraction:.0%} of a step's {run('seconds'):.3g} s {run.lately}."
    if fraction >= MOSTLY:
        first = "Raise rollout.max_lag" if lags else "Set rollout.max_lag, so that episodes go on during training"
        advice = f"{first}. For slow rewards or tools, add rollout.spares or cluster.env_workers; else add samplers."
        return "The learner mostly waits", evidence, advice
    has_samplers = run.setting("cluster.samplers") or run.setting("sampler.url")
    if fraction <= 1 - MOSTLY and has_samplers and run.setting("cluster.placement") != "together":
        advice = 'Move devices from cluster.samplers to cluster.learners, or set cluster.placement to "together".'
        return "The samplers mostly wait", evidence, advice
    return None


RULES: list[Callable[[Trend], Diagnosis]] = [failing_grader, no_signal, cut_off, entropy_collapse, overfitting]
RULES += [length_runaway, drift, over_masking, waiting]


class StepWarnings:
    """A StepWarnings warns when steps give no learning signal, or when the sampler and the learner disagree."""

    def __init__(self, steps: int, most_drift: float) -> None:
        self._patience, self._most_drift = min(IDLE_STEPS, steps), most_drift
        self._idle_steps = 0
        self._warned_of_drift = False

    def __call__(self, metrics: Metrics) -> None:
        cause = why_idle(metrics)
        self._idle_steps = self._idle_steps + 1 if cause else 0
        if self._idle_steps == self._patience:
            when = f"for {self._idle_steps} steps in a row" if self._idle_steps > 1 else "in this step"
            log.warning("No learning signal %s: %s.", when, cause)
        if metrics.get("drift", 0) > self._most_drift and not metrics.get("lag") and not self._warned_of_drift:
            self._warned_of_drift = True
            log.warning(
                "The sampler and the learner differ by %.2g in mean log-probability, on the same weights. Set "
                "precision to fp32. If it already is, this model's layers depend on a sequence's whole length, and "
                "loss.correction.mode = truncate limits the harm.",
                metrics["drift"],
            )


def long_wait(step_seconds: float) -> str | None:
    """Return advice if much of the step that has just ended went on waiting for plain functions."""
    compute = current_compute()
    name, seconds = ("", 0.0) if compute is None else compute.take_waits()
    if seconds < max(LONG_WAIT_SHARE * step_seconds, LONG_WAIT_SECONDS):
        return None
    return (
        f"{seconds:.1f} s of a step's {step_seconds:.1f} s went on waiting for {name}, which is called one at a time. "
        "If it is safe in threads, set concurrency in its table, as in {name = ..., concurrency = 16}."
    )


def why_idle(metrics: Metrics) -> str | None:
    """Return why a step gave no learning signal, with advice, or None if it gave one."""
    if metrics.get("trained_tokens") == 0 and "sampled_tokens" not in metrics:
        return "every answer was cut off. Raise rollout.max_episode_tokens"
    if metrics.get("trained_tokens") == 0:
        return "every episode was dropped. Raise rollout.max_tokens, or turn advantage.overlong_filter off"
    flat = metrics.get("constant_groups") == 1 and metrics.get("episodes", 0) > 1 and "kl/teacher" not in metrics
    if flat and 0 in (metrics.get("advantage"), metrics.get("reward_std"), metrics.get("grad_norm")):
        if metrics.get("truncated") == 1:
            return "the reward is constant within every group, and every reply was cut off. Raise rollout.max_tokens"
        return (
            "the reward is constant within every group. Make it tell better replies from worse, use tasks that the "
            "model solves only some of the time, or raise rollout.group_size"
        )
    return "the gradient was 0" if metrics.get("grad_norm") == 0 else None
