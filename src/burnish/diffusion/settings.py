from typing import Self

from pydantic import Field, model_validator

from burnish.core.references import TaskSource
from burnish.core.settings import Settings


class VideoSettings(Settings):
    """How a video is sampled, by Euler's method."""

    height: int = Field(default=480, ge=1)
    """In pixels."""
    width: int = Field(default=832, ge=1)
    """In pixels."""
    frames: int = Field(default=33, ge=1)
    """The length of a video, and the most that is read of a task's clip."""
    steps: int = Field(default=8, ge=1)
    """Sampler steps."""
    shift: float = Field(default=5.0, gt=0)
    """Step i has the noise level shift * s / (1 + (shift - 1) * s), where s = 1 - i / steps."""
    guidance: float = Field(default=1.0, ge=1)
    """The scale of classifier-free guidance. 1 is none, as a distilled model wants; more takes two passes a step."""
    negative_prompt: str = ""
    """What guidance leads away from."""

    @property
    def sigmas(self) -> list[float]:
        """The noise level before each step, and 0 after the last."""
        shares = (1 - step / self.steps for step in range(self.steps + 1))
        return [self.shift * share / (1 + (self.shift - 1) * share) for share in shares]


class BackpropSettings(Settings):
    """The loss is the negative mean reward, plus the anchor."""

    grad_steps: int = Field(default=4, ge=1)
    """The last sampler steps through which the reward is backpropagated."""
    stop_after: int | None = Field(default=None, ge=1)
    """In training, stop after this many sampler steps and decode the model's estimate of the clean video."""
    anchor: float = Field(default=0.0, ge=0)
    """The weight of mean((v - v_base)^2) / (2 sigma^2) over those steps. Without lora.rank it needs a frozen copy."""


class PassSettings(Settings):
    """How a batch is split. These change speed and memory, never the gradient."""

    micro_batch: int = Field(default=1, ge=1)
    """Videos in one pass."""
    recompute: bool = True
    """Activation checkpointing, of each transformer block and each latent frame's decoding."""


class ClipEvalSettings(Settings):
    """Evaluation on tasks that are not trained on, always from the same noise."""

    tasks: TaskSource = None
    """The tasks to evaluate on, in any form that the training tasks may have."""
    hold_out: int | None = Field(default=None, ge=1)
    """Or split this many off the training tasks. The split is the same for every seed."""
    every: int = Field(default=25, ge=0)
    """Steps between evaluations, or 0. There is always one before the first step and one after the last."""
    clips: int = Field(default=8, ge=0)
    """How many of each evaluation's videos are written to clips/ in the run folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tasks is not None and self.hold_out is not None:
            raise ValueError("tasks and hold_out both say what to evaluate on. Set only one")
        return self


class ColumnSettings(Settings):
    """How a row becomes a task."""

    columns: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    """Your column for each of our names: prompt, video and image."""


class RankSettings(Settings):
    """The learner's processes, on Ray. By default it has none, and Ray is not needed."""

    learners: int = Field(default=1, ge=1)
    """Ranks that each hold a shard of the transformers and train on a share of each batch."""
    offload: bool = False
    """Keep the transformers, the text encoder, the optimiser and checkpointed activations in host memory."""
    address: str | None = Field(default=None, min_length=1)
    """A running cluster: auto, or the HOST:PORT of its head. Unset, a private one is started on this machine."""
    restarts: int = Field(default=3, ge=0)
    """How many times a rank's death may restart the run from its last checkpoint."""
    stall_minutes: float | None = Field(default=60.0, gt=0)
    """Stop with an error that says who waits for whom, if no rank makes progress for this long."""

    @property
    def has_ranks(self) -> bool:
        return self.learners > 1 or self.offload or self.address is not None
