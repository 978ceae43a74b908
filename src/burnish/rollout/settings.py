"""This module defines the settings under [eval] and [domains]."""

from typing import Self

from pydantic import Field, model_validator

from burnish.core.references import Part, Parts, TaskSource
from burnish.core.settings import Settings
from burnish.data.settings import DataSettings


class HeldOutSettings(Settings):
    """These settings say which tasks are held out for evaluation, and how often they are evaluated."""

    tasks: TaskSource = None
    """The tasks to evaluate on, in any form that the training tasks may have."""
    hold_out: int | None = Field(default=None, ge=1)
    """Split this many tasks off the training tasks (each domain's, in a mixture), the same ones for every seed."""
    every: int = Field(default=25, ge=0)
    """Steps between evaluations, or 0. There is always one before the first step and one after the last."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tasks is not None and self.hold_out is not None:
            raise ValueError("tasks and hold_out both say what to evaluate on. Set only one")
        return self


class EvalSettings(HeldOutSettings):
    """These settings control evaluation on tasks that are not trained on."""

    samples: int = Field(default=1, ge=1)
    """Episodes for each task, and the largest k of pass@k."""
    temperature: float | None = Field(default=None, ge=0)
    """The sampling temperature, where 0 is greedy. Unset, it is rollout.temperature."""
    pass_mark: float = 1.0
    """For pass@k, an episode passes if its reward is at least this."""
    pass_reward: str | None = None
    """The named reward that is compared with pass_mark. Unset, or for an episode without it, it is the total."""
    shuffle_images: bool = False
    """Show each task the images of another. Whatever score is left does not come from looking."""


class DomainSettings(Settings):
    """A domain is one kind of task in a mixture. A setting that it leaves unset is taken from the whole run."""

    tasks: TaskSource = None
    """The domain's tasks. Unset, they are the run's tasks whose domain, tag or data_source is among its tags."""
    eval_tasks: TaskSource = None
    """The tasks to evaluate the domain on."""
    tags: tuple[str, ...] = ()
    """The tags that choose the domain's tasks. Unset, its one tag is its name."""
    share: float = Field(default=1.0, ge=0)
    """The domain's weight when tasks are drawn. With 0, the domain is only evaluated."""
    reward: Parts = None
    """The domain's reward. Unset, it is the run's."""
    env: Part = None
    """The domain's environment. Unset, it is the run's."""
    tools: Parts = None
    """The domain's tools. Unset, they are the run's."""
    group_reward: Part = None
    """The domain's group reward. Unset, it is the run's."""
    reward_weights: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    """Weights for the domain's rewards, which override the run's."""
    data: DataSettings = DataSettings()

    @property
    def scored(self) -> bool:
        return any(part is not None for part in (self.reward, self.env, self.group_reward))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.reward is not None and self.env is not None:
            raise ValueError("reward and env are both set, but an env gives its own reward. Set only one")
        if self.tags and self.tasks is not None:
            raise ValueError("tags choose among the run's tasks, but this domain has its own. Set only one")
        return self
