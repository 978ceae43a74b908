"""This module defines every setting of a control run."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from burnish.config.base import Layer, RunConfig, known_method
from burnish.core.errors import BurnishError
from burnish.core.references import Part, TaskSource
from burnish.core.settings import PathText, Settings
from burnish.learner.settings import OptimSettings

_PPO = {"optim": {"lr": 3e-3, "epochs": 4, "minibatches": 8}}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": _PPO,
    "ppo_kl": _PPO,
    "a2c": {"optim": {"lr": 3e-3}},
    "reinforce": {"optim": {"lr": 3e-3}},
    "rnd": _PPO,
    "redq": {"optim": {"lr": 3e-3}, "advantage": {"gamma": 0.99}, "rollout": {"envs": 4}, "replay": {"updates": 800}},
    "bc": {"rollout": {"envs": 4}},
    "odt": {"rollout": {"envs": 4}, "replay": {"batch_size": 32, "updates": 100}},
}
ON_POLICY = ("ppo", "ppo_kl", "a2c", "reinforce", "rnd")
_READERS = {  # This maps a setting, or a whole section, to the only methods that read it.
    "tasks": ("bc", "odt"),
    "loss.clip": ("ppo", "rnd"),
    "loss.kl_target": ("ppo_kl",),
    "loss.entropy_weight": ON_POLICY,
    "loss.target_entropy": ("redq", "odt"),
    "advantage.gamma": (*ON_POLICY, "redq"),
    "advantage.lam": ("ppo", "ppo_kl", "a2c", "rnd"),
    "optim.epochs": ("ppo", "ppo_kl", "rnd"),
    "optim.minibatches": ON_POLICY,
    "replay.capacity": ("redq", "odt"),
    "replay": ("redq", "bc", "odt"),
    "redq": ("redq",),
    "rnd": ("rnd",),
    "odt": ("odt",),
}


class CollectSettings(Settings):
    """These settings control how a step's episodes are collected. Every episode runs to its end."""

    envs: int = Field(default=32, ge=1)
    """The number of copies of the environment."""
    min_steps: int = Field(default=1, ge=1)
    """Each copy begins new episodes until it has taken this many steps. With 1, it runs one episode."""
    max_episode_steps: int | None = Field(default=None, ge=1)
    """An episode is cut off after this many steps. Unset, the limit is the environment's own, or else 1000."""


class ControlEvalSettings(Settings):
    """These settings control evaluation, which starts from the same seeds each time."""

    episodes: int = Field(default=32, ge=1)
    """The number of episodes in an evaluation."""
    every: int = Field(default=0, ge=0)
    """Steps between evaluations, or 0. There is always one before the first step and one after the last."""
    greedy: bool = True
    """Take the likeliest action, in place of sampling one."""


class NetworkSettings(Settings):
    """These settings give the size of every network. If `model` names a saved policy, that policy's size is used."""

    width: int = Field(default=64, ge=1)
    """The number of units in a hidden layer."""
    depth: int = Field(default=2, ge=1)
    """The number of hidden layers."""


class ControlOptimSettings(OptimSettings):
    """These settings control the AdamW optimiser. The method changes some of their defaults."""

    lr: float = Field(default=1e-3, ge=0)
    """The learning rate. It is constant unless a warm-up or a decay is set, so that a run can be extended."""


class ControlLossSettings(Settings):
    """These settings tune the method's loss."""

    clip: float = Field(default=0.3, gt=0, lt=1)
    """How far PPO lets the ratio of probabilities move from 1."""
    kl_target: float = Field(default=0.02, gt=0)
    """ppo_kl tunes its penalty so that one step moves the policy by this KL divergence."""
    entropy_weight: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus."""
    target_entropy: float | None = None
    """The entropy that redq and odt aim for. Unset: -1 for each action dimension, or log(actions) / 3 if discrete."""


class ReturnSettings(Settings):
    """These settings control how later rewards count in returns and advantages."""

    gamma: float = Field(default=0.995, ge=0, le=1)
    """The discount for each step."""
    lam: float = Field(default=0.99, ge=0, le=1)
    """GAE's lambda."""


class ReplaySettings(Settings):
    """These settings control learning from stored steps: a replay buffer, or demonstrations."""

    capacity: int = Field(default=100_000, ge=1)
    """The most steps that the replay buffer keeps. The oldest are dropped first."""
    batch_size: int = Field(default=128, ge=1)
    """The number of steps in an update. For odt, it is the number of windows of steps."""
    updates: int = Field(default=200, ge=1)
    """The number of updates in each step of the run."""


class RedqSettings(Settings):
    """These settings control REDQ's ensemble of critics."""

    critics: int = Field(default=10, ge=1)
    """The number of Q-functions."""
    subset: int = Field(default=2, ge=1)
    """The target value is the minimum over this many critics, drawn afresh for each update."""
    tau: float = Field(default=0.02, gt=0, le=1)
    """How far the target critics move towards the critics in an update."""
    actor_every: int = Field(default=2, ge=1)
    """The number of updates of the critics for each update of the policy."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.subset > self.critics:
            raise ValueError(f"subset is {self.subset}, but there are only {self.critics} critics. Lower it")
        return self


class RndSettings(Settings):
    """These settings control the curiosity bonus of random network distillation (RND)."""

    weight: float = Field(default=1.0, gt=0)
    """The reward for one standard deviation of novelty."""
    fraction: float = Field(default=0.25, gt=0, le=1)
    """The share of the steps that the predictor learns from."""


class OdtSettings(Settings):
    """These settings control the Online Decision Transformer."""

    target_return: float | None = None
    """The return that the policy is asked for, such as the best that there is."""
    context: int = Field(default=4, ge=1)
    """The number of recent steps that the policy sees."""
    offline_steps: int = Field(default=0, ge=0)
    """This many of the run's first steps learn from the demonstrations alone."""


class ControlConfig(RunConfig):
    """A ControlConfig holds every setting of a run that trains a small policy in a Gymnasium environment."""

    KIND = "control"
    UNRECORDED: ClassVar[tuple[str, ...]] = ("eval.every",)
    FIXED: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("method", "network.", "redq.critics", "odt.context"), "it decides the checkpoint's networks"),
        "model": "the checkpoint's policy has taken its place",
        "replay.capacity": "the checkpoint holds a buffer of that size",
        "optim.betas": RunConfig.FIXED["optim.betas"],
    }

    env: Part
    """A Gymnasium id such as CartPole-v1, or your "file.py:function" that returns an environment. --env.NAME gives
    an argument to the environment or the function."""
    method: str = Field(default="ppo", description=f"The loss: {', '.join(PRESETS)}.")
    tasks: TaskSource = None
    """A table of demonstrations, with a step or an episode in each row."""
    model: PathText | None = None
    """A saved policy to start from, or to evaluate. Unset, a new policy is made."""
    steps: int = Field(default=100, ge=1)
    """The number of rounds of collecting episodes and learning from them."""
    device: str = Field(default="cpu", pattern=r"^(auto|cpu)$")
    """Networks this small are trained on the CPU."""
    threads: int | None = Field(default=1, ge=1)
    """CPU threads for tensor work. More are slower, unless the networks are wide."""
    rollout: CollectSettings = CollectSettings()
    eval: ControlEvalSettings = ControlEvalSettings()
    network: NetworkSettings = NetworkSettings()
    optim: ControlOptimSettings = ControlOptimSettings()
    loss: ControlLossSettings = ControlLossSettings()
    advantage: ReturnSettings = ReturnSettings()
    replay: ReplaySettings = ReplaySettings()
    redq: RedqSettings = RedqSettings()
    rnd: RndSettings = RndSettings()
    odt: OdtSettings = OdtSettings()

    @classmethod
    def expand(cls, layer: Layer) -> Layer:
        """Return the user's settings laid over the method's preset."""
        preset = PRESETS.get(str(layer.get("method", "ppo")).lower(), {})
        given = {name: layer.get(name, {}) for name in preset}
        return layer | {name: preset[name] | own for name, own in given.items() if isinstance(own, dict)}

    @field_validator("method")
    @classmethod
    def _known(cls, method: str) -> str:
        return known_method(method, PRESETS, "a control run has")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.env is None:
            raise ValueError("env is not set. Name a Gymnasium id, such as CartPole-v1")
        return self

    def unread(self) -> dict[str, str]:
        readers = {name: _READERS.get(name) or _READERS.get(name.partition(".")[0]) for name, _ in self.leaves()}
        others = {name: own for name, own in readers.items() if own and self.method not in own}
        return {name: f"method is {' or '.join(own)}" for name, own in others.items()} | self.optim.unread()

    def check_for_training(self) -> None:
        super().check_for_training()
        if self.tasks is None and (self.method == "bc" or self.odt.offline_steps):
            who = "bc" if self.method == "bc" else "odt.offline_steps"
            raise BurnishError(f"{who} needs demonstrations. Set tasks to a table of observations and actions.")
        if self.method == "odt" and self.odt.target_return is None:
            raise BurnishError("odt needs to know what to aim for. Set odt.target_return to a good episode's return.")
        if self.method == "redq" and self.redq.actor_every > self.replay.updates:
            raise BurnishError("redq.actor_every is above replay.updates, so the policy would never learn. Lower it.")
