"""This module defines every setting of a diffusion run."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from burnish.config.base import Layer, RunConfig
from burnish.core.errors import BurnishError
from burnish.core.references import Part, TaskSource
from burnish.core.settings import ClusterSettings, PathText, RankSettings, Settings
from burnish.learner.settings import OptimSettings
from burnish.models.settings import LoraSettings
from burnish.rollout.settings import HeldOutSettings


class VideoSettings(Settings):
    """These settings control how a video is sampled, by Euler's method."""

    height: int = Field(default=480, ge=1)
    """The height of a video, in pixels."""
    width: int = Field(default=832, ge=1)
    """The width of a video, in pixels."""
    frames: int = Field(default=33, ge=1)
    """The number of frames in a video, and the most that are read of a task's clip."""
    steps: int = Field(default=8, ge=1)
    """The number of sampler steps."""
    shift: float = Field(default=5.0, gt=0)
    """Step i has the noise level shift * s / (1 + (shift - 1) * s), where s = 1 - i / steps."""
    guidance: float = Field(default=1.0, ge=1)
    """The scale of classifier-free guidance. 1 is none, as a distilled model wants; more takes two passes a step."""
    negative_prompt: str = ""
    """The prompt that guidance steers away from."""

    @property
    def sigmas(self) -> list[float]:
        """Return the noise level before each step, and 0 after the last."""
        shares = (1 - step / self.steps for step in range(self.steps + 1))
        return [self.shift * share / (1 + (self.shift - 1) * share) for share in shares]


class BackpropSettings(Settings):
    """These settings define the loss: the negative mean reward, plus a penalty that anchors it to the base model."""

    grad_steps: int = Field(default=4, ge=1)
    """The reward is backpropagated through this many of the last sampler steps."""
    stop_after: int | None = Field(default=None, ge=1)
    """In training, stop after this many sampler steps and decode the model's estimate of the clean video."""
    anchor: float = Field(default=0.0, ge=0)
    """The weight of mean((v - v_base)^2) / (2 sigma^2) over the grad_steps. Without LoRA it needs a frozen copy."""


class PassSettings(Settings):
    """These settings split a batch into passes. They change speed and memory, never the gradient."""

    micro_batch: int = Field(default=1, ge=1)
    """The number of videos in one forward and backward pass."""
    recompute: bool = True
    """Use activation checkpointing for each transformer block and each latent frame's decoding."""


class ClipEvalSettings(HeldOutSettings):
    """These settings control evaluation on tasks that are not trained on. It always starts from the same noise."""

    clips: int = Field(default=8, ge=0)
    """How many of each evaluation's videos are written to clips/ in the run folder."""


class ColumnSettings(Settings):
    """These settings control how a row becomes a task."""

    columns: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    """The names of your columns that hold the prompt, the video and the image."""


class VideoClusterSettings(RankSettings):
    """These settings give the learner processes of its own, on Ray. By default it has none, and Ray is not needed."""

    stall_minutes: float | None = Field(default=60.0, gt=0)
    """Stop with an error that says who waits for whom, if no rank makes progress for this long."""

    @property
    def layout(self) -> ClusterSettings:
        return ClusterSettings(**self.model_dump(exclude={"stall_minutes"}))


class DiffusionConfig(RunConfig):
    """A DiffusionConfig holds every setting of a run that tunes a video model for a differentiable reward."""

    KIND = "diffusion"
    CHOSEN: ClassVar[tuple[str, ...]] = (*RunConfig.CHOSEN, "precision")
    UNRECORDED: ClassVar[tuple[str, ...]] = ("eval.every", "eval.clips", "learner.", "cluster.")
    MODELS: ClassVar[tuple[str, ...]] = ("model",)

    model: PathText
    """A Wan pipeline in diffusers' format: a hub name, a folder, or a "file.py:function" that gives a folder."""
    tasks: TaskSource = None
    """A table with a prompt in each row and, where the model or the reward needs one, the path of a video or image."""
    reward: Part
    """similarity, face_identity, or your "file.py:function", which is (videos, tasks) -> a number for each video,
    computed in torch. --reward.NAME gives it an argument."""
    batch: int = Field(default=8, ge=1)
    """The number of videos in a step. Each is made for the next task, from fresh noise."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The type of frozen weights and of products; trained weights are fp32. auto is bf16 where the hardware has it."""
    data: ColumnSettings = ColumnSettings()
    video: VideoSettings = VideoSettings()
    loss: BackpropSettings = BackpropSettings()
    lora: LoraSettings = LoraSettings()
    optim: OptimSettings = OptimSettings()
    eval: ClipEvalSettings = ClipEvalSettings()
    learner: PassSettings = PassSettings()
    cluster: VideoClusterSettings = VideoClusterSettings()

    @classmethod
    def expand(cls, layer: Layer) -> Layer:
        """Give adapters a higher learning rate than full weights, unless optim.lr is set."""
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

    def without_tasks(self) -> Self:
        """Return the config without its tasks, since a learner is handed those a batch at a time."""
        return self.model_copy(update={"tasks": None, "eval": self.eval.model_copy(update={"tasks": None})})

    def unread(self) -> dict[str, str]:
        unread = dict.fromkeys(("optim.epochs", "optim.minibatches"), "kind is language") | self.optim.unread()
        unread["lora.experts"] = "kind is language"
        if not self.lora.rank:
            unread |= dict.fromkeys(("lora.alpha", "lora.targets"), "lora.rank is set")
        if self.video.guidance == 1:
            unread["video.negative_prompt"] = "video.guidance is above 1"
        return unread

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
        if idle and not self.evaluates and self.tasks_format > 1:  # A run of format 1 must still resume.
            raise BurnishError(
                f"eval.{min(idle)} is set, but nothing is evaluated. Set eval.tasks or eval.hold_out, or remove it."
            )
