"""This module defines the base class of every settings section, and the rollout section that several packages read."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from burnish.core.records import Sampling

NONE = "none"  # how TOML and flags, which have no null, turn a setting off
AXES = ("pipeline", "data", "context", "tensor")  # of the mesh of ranks
AXIS_SETTINGS = ("learners", "tensor_parallel", "context_parallel", "pipeline_parallel", "expert_parallel")
PathText = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
]


def also_called(**values: str) -> BeforeValidator:
    """Return a validator that accepts synonyms for a setting's values, each given as synonym="value"."""
    return BeforeValidator(lambda value: values.get(value, value) if isinstance(value, str) else value)


def count_and_card(text: str) -> tuple[int, str]:
    """Return the number and the kind of the cards that text such as "8xH100" names. With no number, there is one."""
    found = re.fullmatch(r"([1-9]\d{0,3}) *[xX] *(.+)", text.strip())
    return (int(found[1]), found[2]) if found else (1, text)


class Settings(BaseModel):
    """Settings is the base of every frozen, validated section of the config. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        admitted = get_args(annotation) or (annotation,)
        if isinstance(value, str) and value.lower() == NONE and NoneType in admitted:
            return None
        if NONE in admitted and (value is None or (isinstance(value, str) and value.lower() == NONE)):
            return NONE
        if isinstance(value, bool) and bool not in admitted and (int in admitted or float in admitted):
            raise ValueError(f"should be a number, not {str(value).lower()}")
        return value

    @classmethod
    def sections(cls) -> Mapping[str, type["Settings"]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Settings)}

    @classmethod
    def leaves(cls, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield each setting's dotted name and pydantic field: the class's own, the inherited, then its sections'."""
        sections = cls.sections()
        for name in sorted(
            cls.model_fields, key=lambda name: (name in sections, bool(sections) and name not in cls.__annotations__)
        ):
            if name in sections:
                yield from sections[name].leaves(f"{prefix}{name}.")
            elif not cls.model_fields[name].exclude:
                yield prefix + name, cls.model_fields[name]


class RolloutSettings(Settings):
    """These settings control how episodes are sampled."""

    groups: int = Field(default=8, ge=1)
    """The number of tasks in a step."""
    group_size: int = Field(default=8, ge=1)
    """The number of episodes for each task."""
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in one reply. Unless it is set, a model that reasons before it answers gets 4,096."""
    max_episode_tokens: int | None = Field(default=None, ge=2)
    """The most tokens in a context and its reply, and in all of an episode's replies together."""
    max_turns: int | None = Field(default=None, ge=1)
    """The most replies in an episode."""
    max_seconds: float | None = Field(default=None, gt=0)
    """The wall time after which an episode gets no more replies. If it then gives no score, it is ended unscored.
    A call of group_reward has the same limit."""
    spares: int = Field(default=0, ge=0)
    """Extra episodes for each task. The first group_size to finish count, and the others are cancelled."""
    temperature: float = Field(default=1.0, ge=0)
    """The sampling temperature. 0 is greedy, for evaluation only."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample among this many of the likeliest tokens."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Within top_k, sample among the likeliest tokens that hold this share of the probability."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings that end a reply, besides the model's stop tokens."""
    max_lag: int = Field(default=0, ge=0)
    """Steps by which a trained token may be stale. 0 is synchronous; with more, sampling goes on during training."""
    stall_minutes: float | None = Field(default=60.0, gt=0)
    """Stop with an error that says who waits for whom, if nothing happens for this long."""
    dynamic: bool = False
    """Dynamic sampling: discard the groups whose rewards are all equal, and sample more until the batch is full."""
    max_rounds: int = Field(default=10, ge=1)
    """The most rounds of dynamic sampling in a step. The step trains on what it has; with nothing, the run stops."""
    keep_mean_between: tuple[float, float] | None = None
    """Also discard the groups whose mean reward is not strictly between these two bounds."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_p < 1 and self.top_k is None:
            raise ValueError(
                "top_p needs a cap, because the ids that it keeps are recorded for the learner. "
                "Set rollout.top_k too, for example to 50"
            )
        if self.keep_mean_between is not None and self.keep_mean_between[0] >= self.keep_mean_between[1]:
            raise ValueError("keep_mean_between keeps nothing. Give the lower bound first")
        return self

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.max_tokens, self.temperature, self.top_k, self.top_p, self.stop)


class RankSettings(Settings):
    """These settings give the learner processes of its own, on Ray. By default it has none, and Ray is not needed."""

    learners: int | None = Field(default=None, ge=1)
    """Ranks that each hold a shard of the model and train on a share of each batch. Unset, there is one."""
    offload: bool = False
    """Keep the learners' weights, gradients and optimiser in host memory."""
    address: str | None = Field(default=None, min_length=1)
    """A running cluster: auto, or the HOST:PORT of its head. Unset, a private one is started on this machine."""
    restarts: int = Field(default=3, ge=0)
    """How many times each process may be replaced before the run gives up."""


class ClusterSettings(RankSettings):
    """These settings give roles processes of their own, on Ray. By default none has any, and Ray is not needed."""

    gpus: str | None = None
    """The learners' cards, such as 8xH100 or 64x80GB. The axes that are unset then take the layout that is planned for
    them, as `burnish check --gpu` shows it. Samplers that are placed apart take more cards."""
    tensor_parallel: int | None = Field(default=None, ge=1)
    """Processes among which each of the learners splits every layer."""
    context_parallel: int | None = Field(default=None, ge=1)
    """Processes among which each of the learners deals the tokens of a micro-batch."""
    pipeline_parallel: int | None = Field(default=None, ge=1)
    """Stages, which each have processes of their own and hold only some of the layers."""
    pipeline_chunks: int = Field(default=1, ge=1)
    """Runs of layers that each stage holds. With more than one, the stages are interleaved, and wait less."""
    expert_parallel: int | None = Field(default=None, ge=1)
    """Deal each layer's experts among this many of a stage's processes. It adds no process."""
    samplers: int = Field(default=0, ge=0)
    """Replicas of the sampler. With 0 it runs in the main process."""
    env_workers: int = Field(default=0, ge=0)
    """Processes that run and score episodes. With 0 the main process does."""
    placement: Literal["apart", "together"] = "apart"
    """Samplers get devices of their own, or share the learners' and take turns with them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gpus is not None and count_and_card(self.gpus)[0] < 2:
            raise ValueError(f"gpus is {self.gpus!r}. Name two cards or more, as in 8xH100 or 8x80GB, or unset it")
        if self.awaits_layout:  # The planner tries only layouts that pass the checks below.
            return self
        if self.pipeline_chunks > 1 and self.mesh_shape["pipeline"] == 1:
            raise ValueError("pipeline_chunks is for a pipeline. Unset it, or set cluster.pipeline_parallel")
        if (stage := self.world_size // self.mesh_shape["pipeline"]) % (self.expert_parallel or 1):
            raise ValueError(
                f"expert_parallel is {self.expert_parallel}, which does not divide the {stage} processes that "
                "learners, context_parallel and tensor_parallel make together. Raise cluster.learners until it does"
            )
        return self

    @property
    def awaits_layout(self) -> bool:
        """Return whether the planner has yet to choose some of the axes."""
        return self.gpus is not None and any(getattr(self, name) is None for name in AXIS_SETTINGS)

    @property
    def mesh_shape(self) -> dict[str, int]:
        """Return the length of each axis of the learner's mesh of ranks, with the outermost first."""
        lengths = self.pipeline_parallel, self.learners, self.context_parallel, self.tensor_parallel
        return {axis: length or 1 for axis, length in zip(AXES, lengths, strict=True)}

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh_shape.values())

    @property
    def deals_experts(self) -> bool:
        return (self.expert_parallel or 1) > 1

    @property
    def used(self) -> bool:
        return self.has_ranks or bool(self.samplers or self.env_workers)

    @property
    def takes_turns(self) -> bool:
        """Return whether there are sampler replicas that share the learners' devices."""
        return self.placement == "together" and self.samplers > 0

    @property
    def has_ranks(self) -> bool:
        """Return whether these settings take the learner out of the main process."""
        return self.world_size > 1 or self.offload or bool(self.address or self.gpus) or self.takes_turns
