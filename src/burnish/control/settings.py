from typing import Self

from pydantic import Field, model_validator

from burnish.core.settings import Settings
from burnish.learner.settings import OptimSettings


class CollectSettings(Settings):
    """How a step's episodes are played. Each is played to its end."""

    envs: int = Field(default=32, ge=1)
    """Copies of the environment."""
    min_steps: int = Field(default=1, ge=1)
    """Each copy begins new episodes until it has taken this many steps. With 1, it plays one."""
    max_episode_steps: int | None = Field(default=None, ge=1)
    """An episode is cut off after this many. Unset, it is the environment's own limit, or else 1000."""


class ControlEvalSettings(Settings):
    """Evaluation, from the same seeds each time: before the first step, after the last, and between if asked."""

    episodes: int = Field(default=32, ge=1)
    """Episodes in an evaluation."""
    every: int = Field(default=0, ge=0)
    """Steps between evaluations, or 0."""
    greedy: bool = True
    """Take the likeliest action, in place of sampling one."""


class NetworkSettings(Settings):
    """The size of every network. With a saved policy in `model`, it is that one's."""

    width: int = Field(default=64, ge=1)
    """Units in a hidden layer."""
    depth: int = Field(default=2, ge=1)
    """Hidden layers."""


class ControlOptimSettings(OptimSettings):
    """AdamW. The method changes some of these defaults."""

    lr: float = Field(default=1e-3, ge=0)
    """The learning rate. It is constant unless a warm-up or a decay is set, so that a run can be extended."""


class ControlLossSettings(Settings):
    """The loss of the method."""

    clip: float = Field(default=0.3, gt=0, lt=1)
    """How far PPO lets the ratio of probabilities move from 1."""
    kl_target: float = Field(default=0.02, gt=0)
    """The KL divergence of one step that ppo_kl tunes its penalty for."""
    entropy_weight: float = Field(default=0.0, ge=0)
    """The bonus for entropy."""
    target_entropy: float | None = None
    """What redq and odt tune that bonus for. Unset: -1 for each number in an action, or a third of a choice's most."""


class ReturnSettings(Settings):
    """How later rewards count."""

    gamma: float = Field(default=0.995, ge=0, le=1)
    """The discount for each step."""
    lam: float = Field(default=0.99, ge=0, le=1)
    """GAE's lambda."""


class ReplaySettings(Settings):
    """Learning from stored steps."""

    capacity: int = Field(default=100_000, ge=1)
    """The most steps kept. The oldest go first."""
    batch_size: int = Field(default=128, ge=1)
    """Steps in an update; for odt, windows of steps."""
    updates: int = Field(default=200, ge=1)
    """Updates in each step of the run."""


class RedqSettings(Settings):
    """REDQ's ensemble."""

    critics: int = Field(default=10, ge=1)
    """Q-functions."""
    subset: int = Field(default=2, ge=1)
    """A target is the least of this many, drawn afresh for each update."""
    tau: float = Field(default=0.02, gt=0, le=1)
    """How far the target critics move towards the critics in an update."""
    actor_every: int = Field(default=2, ge=1)
    """Updates of the critics for each of the policy."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.subset > self.critics:
            raise ValueError(f"subset is {self.subset}, but there are only {self.critics} critics. Lower it")
        return self


class RndSettings(Settings):
    """Curiosity, by random network distillation."""

    weight: float = Field(default=1.0, gt=0)
    """The reward for one standard deviation of novelty."""
    fraction: float = Field(default=0.25, gt=0, le=1)
    """The share of the steps that the predictor learns from."""


class OdtSettings(Settings):
    """The Online Decision Transformer."""

    target_return: float | None = None
    """The return that the policy is asked for, such as the best that there is."""
    context: int = Field(default=4, ge=1)
    """Steps that it sees."""
    offline_steps: int = Field(default=0, ge=0)
    """The first steps of the run learn from the demonstrations alone."""
