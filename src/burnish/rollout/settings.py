from typing import Self

from pydantic import Field, model_validator

from burnish.core.references import Part, Parts, TaskSource
from burnish.core.settings import Settings
from burnish.data.settings import DataSettings


class EvalSettings(Settings):
    """Evaluation on tasks that are not trained on."""

    tasks: TaskSource = None
    """The tasks to evaluate on, in any form that the training tasks may have."""
    hold_out: int | None = Field(default=None, ge=1)
    """Or split this many off the training tasks, of each domain. The split is the same for every seed."""
    every: int = Field(default=25, ge=0)
    """Steps between evaluations, or 0. There is always one before the first step and one after the last."""
    samples: int = Field(default=1, ge=1)
    """Episodes for each task, and the largest k of pass@k."""
    temperature: float | None = Field(default=None, ge=0)
    """Unset, it is rollout.temperature. 0 is greedy."""
    pass_mark: float = 1.0
    """For pass@k, an episode passes if its reward is at least this."""
    pass_reward: str | None = None
    """The named reward that is held to that mark. Unset, or for an episode without it, it is the total."""
    shuffle_images: bool = False
    """Show each task the images of another. Whatever score is left does not come from looking."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tasks is not None and self.hold_out is not None:
            raise ValueError("tasks and hold_out both say what to evaluate on. Set only one")
        return self


class DomainSettings(Settings):
    """One kind of task in a mixture. What it leaves unset is as for the whole run."""

    tasks: TaskSource = None
    """Its tasks. Unset, they are those of the run's tasks whose domain, tag or data_source is among its tags."""
    eval_tasks: TaskSource = None
    """The tasks to evaluate it on."""
    tags: tuple[str, ...] = ()
    """Unset, its one tag is its name."""
    share: float = Field(default=1.0, ge=0)
    """Its weight among the domains, in tasks drawn. With 0 it is only evaluated."""
    reward: Parts = None
    """As for the run."""
    env: Part = None
    """As for the run."""
    tools: Parts = None
    """As for the run."""
    group_reward: Part = None
    """As for the run."""
    reward_weights: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    """Over those of the run."""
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
