"""Which of a run's figures says how well it is doing, and how much drift is healthy."""

from collections.abc import Sequence

from burnish.core.records import Metrics

MOST_DRIFT = {"fp32": 1e-3, "bf16": 0.05}  # by precision, between a sampler and a learner with the same weights
TRAINED_ON = "trained_on"  # in an evaluation that is not held out: how many of its tasks are trained on


def headline(rows: Sequence[Metrics]) -> str:
    names = (name for name in ("reward", "kl/teacher") if any(name in row for row in rows))
    return next(names, "loss")


def merit(evaluation: Metrics) -> float:
    """The higher, the better."""
    return evaluation["reward"] if "reward" in evaluation else -evaluation["loss"]
