"""Warnings that only a run's metrics can give."""

import logging

from burnish.core.records import Metrics
from burnish.runtime.threads import current_compute

log = logging.getLogger("burnish")
IDLE_STEPS = 5  # steps in a row with no signal before that is worth a warning
LONG_WAIT_SHARE, LONG_WAIT_SECONDS = 0.25, 0.5  # of a step, lost to plain functions that take turns


class Watch:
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
