"""Every setting of a diffusion run."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from burnish.config.base import RunConfig
from burnish.core.errors import BurnishError
from burnish.core.references import Part, TaskSource
from burnish.core.settings import PathText
from burnish.diffusion.settings import (
    BackpropSettings,
    ClipEvalSettings,
    ColumnSettings,
    PassSettings,
    RankSettings,
    VideoSettings,
)
from burnish.learner.settings import OptimSettings
from burnish.models.settings import LoraSettings


class DiffusionConfig(RunConfig):
    """A video model, a differentiable reward, and how to tune one for the other."""

    CHOSEN: ClassVar[tuple[str, ...]] = (*RunConfig.CHOSEN, "precision")
    MAY_CHANGE: ClassVar[tuple[str, ...]] = ("eval.every", "eval.clips", "learner.", "cluster.")
    MODELS: ClassVar[tuple[str, ...]] = ("model",)

    model: PathText
    """A Wan pipeline in diffusers' format: a hub name, a folder, or a "file.py:function" that gives a folder."""
    tasks: TaskSource = None
    """A table with a prompt in each row and, where the model or the reward needs one, the path of a video or image."""
    reward: Part
    """similarity, face_identity, or your "file.py:function", which is (videos, tasks) -> a number for each video,
    computed in torch. --reward.NAME gives it an argument."""
    batch: int = Field(default=8, ge=1)
    """Videos in a step, each of the next task and from fresh noise."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The type of frozen weights and of products; trained weights are fp32. auto is bf16 where the hardware has it."""
    data: ColumnSettings = ColumnSettings()
    video: VideoSettings = VideoSettings()
    loss: BackpropSettings = BackpropSettings()
    lora: LoraSettings = LoraSettings()
    optim: OptimSettings = OptimSettings()
    eval: ClipEvalSettings = ClipEvalSettings()
    learner: PassSettings = PassSettings()
    cluster: RankSettings = RankSettings()

    @model_validator(mode="before")
    @classmethod
    def _rate_for_lora(cls, layer: dict[str, object]) -> dict[str, object]:
        lora, optim = layer.get("lora"), layer.get("optim", {})
        if isinstance(lora, dict) and str(lora.get("rank")).lower() != "none" and isinstance(optim, dict):
            return layer | {"optim": {"lr": 1e-5} | optim}
        return layer

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.reward is None:
            raise ValueError('Nothing scores the videos. Set reward, such as similarity or "file.py:function"')
        if self.tasks is None and self.eval.tasks is None:
            raise ValueError("tasks is not set. Name a file with one prompt in each row")
        return self

    @property
    def evaluates(self) -> bool:
        return self.eval.tasks is not None or self.eval.hold_out is not None

    def unread(self) -> dict[str, str]:
        unread = dict.fromkeys(("optim.epochs", "optim.minibatches"), "kind is language")
        unread |= {} if self.lora.rank else dict.fromkeys(("lora.alpha", "lora.targets"), "lora.rank is set")
        return unread | ({} if self.video.guidance > 1 else {"video.negative_prompt": "video.guidance is above 1"})

    def check_for_training(self) -> None:
        super().check_for_training()
        if self.tasks is None:
            raise BurnishError("tasks is not set. Name a file with one prompt in each row.")
        if (steps := self.loss.stop_after or self.video.steps) > self.video.steps:
            raise BurnishError(f"loss.stop_after is {steps}, but video.steps is {self.video.steps}. Lower it.")
        if self.loss.grad_steps > steps:
            raise BurnishError(f"loss.grad_steps is {self.loss.grad_steps}, but only {steps} are taken. Lower it.")
        if self.checkpoint.best and not self.evaluates:
            raise BurnishError("checkpoint.best needs an evaluation. Set eval.tasks or eval.hold_out.")
        idle = self.eval.model_dump(exclude_defaults=True)
        if idle and not self.evaluates and self.tasks_format > 1:  # An older run must still go on.
            raise BurnishError(
                f"eval.{min(idle)} is set, but nothing is evaluated. Set eval.tasks or eval.hold_out, or remove it."
            )
