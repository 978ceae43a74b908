"""The settings of the optimiser, and of how the learner splits a batch."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from burnish.core.settings import Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    """AdamW, on fp32 master weights."""

    lr: float = Field(default=1e-6, ge=0)
    """The learning rate. It is constant unless a warm-up or a decay is set, so that a run can be extended."""
    warmup_steps: int = Field(default=0, ge=0)
    """Steps over which the rate rises linearly to lr."""
    decay_steps: int | None = Field(default=None, ge=1)
    """Steps after the warm-up over which the rate falls linearly to final_lr."""
    final_lr: float = Field(default=0.0, ge=0)
    """The rate after the decay."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Adam's two decay rates."""
    eps: float = Field(default=1e-8, gt=0)
    """Added to Adam's divisor."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """The gradient is scaled down to this norm."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each batch."""
    minibatches: int = Field(default=1, ge=1)
    """Updates in each pass."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.final_lr and self.decay_steps is None:
            raise ValueError("final_lr is the rate after a decay. Set optim.decay_steps too")
        return self

    def rate(self, steps_taken: int) -> float:
        """Return the scheduled learning rate of the step that follows `steps_taken` others."""
        if steps_taken < self.warmup_steps:
            return self.lr * (steps_taken + 1) / self.warmup_steps
        progress = min((steps_taken - self.warmup_steps) / self.decay_steps, 1) if self.decay_steps else 0
        return self.lr + (self.final_lr - self.lr) * progress


class LearnerSettings(Settings):
    """How a batch is split. These change speed and memory, never the gradient."""

    token_budget: int | None = Field(default=None, ge=1)
    """The most tokens in a micro-batch; a longer episode gets one to itself. Unset, it is what the memory allows."""
    recompute: bool | None = None
    """Activation checkpointing. Unset, it is used for the micro-batches that would not fit without it."""
