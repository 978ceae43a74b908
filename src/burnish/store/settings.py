"""This module defines the settings under [checkpoint] and [sinks]."""

from pydantic import Field

from burnish.core.settings import Settings


class CheckpointSettings(Settings):
    """These settings say when the run is saved. It is always saved at the last step, and on Ctrl-C or SIGTERM."""

    every: int = Field(default=25, ge=0)
    """Steps between checkpoints. With 0, none is saved by the count of steps."""
    minutes: float | None = Field(default=30, gt=0)
    """Also save when this long has passed since the last checkpoint."""
    keep: int = Field(default=2, ge=1)
    """How many of the newest checkpoints to keep."""
    best: bool | None = None
    """Also keep the checkpoint with the best evaluation. Unset, it is kept if the run has evaluations."""


class SinkSettings(Settings):
    """Metrics can also go to these trackers. metrics.jsonl is the record, and a failed tracker never stops a run."""

    tensorboard: bool = False
    """Write TensorBoard's files to tensorboard/ in the run folder."""
    wandb: str | None = Field(default=None, min_length=1)
    """Log to this Weights & Biases PROJECT or ENTITY/PROJECT. Its variables, such as WANDB_MODE, apply."""
