"""This module defines the settings under [advantage]."""

from typing import Annotated, Any, Literal

from pydantic import Field

from burnish.core.references import Arguments, name_or_function
from burnish.core.settings import Settings

# An estimator gives one advantage to a whole episode, to each token, or to each reply (a step of the episode).
BY_EPISODE, BY_TOKEN, BY_STEP = ("group", "rloo"), ("reinforce_pp", "gae"), ("step_reinforce", "gigpo")
ESTIMATORS = (*BY_EPISODE, *BY_TOKEN, *BY_STEP)
Pool = Literal["group", "batch", "running", "none"]


class AdvantageSettings(Settings):
    """These settings say how rewards become advantages."""

    estimator: Annotated[Any, name_or_function(ESTIMATORS, ("reinforce_pp_baseline",))] = "group"
    """group, rloo, reinforce_pp, reinforce_pp_baseline, gae, step_reinforce, gigpo, or your function: (rewards)."""
    args: Arguments = {}  # noqa: RUF012 (pydantic copies it)
    """Keyword arguments for your own estimator."""
    mean: Pool = "group"
    """Subtract the mean reward of the group, the batch, the run so far (running), or none."""
    scale: Pool = "group"
    """Divide by the standard deviation of the rewards of the group, the batch, the run so far, or none."""
    eps: float = Field(default=1e-6, gt=0)
    """A small number that keeps the standard deviation from being 0 as a divisor."""
    eps_mode: Literal["add", "floor"] = "add"
    """Add eps to the standard deviation, or take the larger of the two."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount: for each token, or with step_reinforce and gigpo for each step."""
    lam: float = Field(default=1.0, ge=0, le=1)
    """GAE's lambda."""
    normalize: Literal["identity", "mean", "mean_std"] = "mean_std"
    """Leave step returns as they are, subtract their mean, or also divide by their standard deviation."""
    over: Literal["batch", "group"] = "group"
    """The steps that step_reinforce compares: the batch's, or the group's."""
    step_weight: float = Field(default=1.0, ge=0)
    """The weight of gigpo's step term."""
    episode_stats: Literal["trajectories", "rows"] = "trajectories"
    """Whether gigpo's episode statistics count each episode once, or once for each step."""
    whiten: bool = False
    """Standardise the estimated advantages over all eligible tokens."""
    clip: float | None = Field(default=None, gt=0)
    """Bound the size of each advantage to this, after any whitening."""
    overlong_buffer: float | None = Field(default=None, gt=0)
    """Penalise a reply linearly over this many last tokens before its limit; below 1, this fraction of it."""
    overlong_factor: float = Field(default=1.0, gt=0)
    """The size of the overlong penalty for a reply that reaches its limit."""
    overlong_filter: bool = False
    """Train on no truncated episode. Its reward still counts in its group."""

    @property
    def custom(self) -> bool:
        return self.estimator not in ESTIMATORS

    @property
    def compares_within_groups(self) -> bool:
        """Return whether a group of one episode would give no signal."""
        if self.estimator == "group":
            return "group" in (self.mean, self.scale)
        return self.estimator == "rloo" or (self.estimator == "gigpo" and self.normalize != "identity")
