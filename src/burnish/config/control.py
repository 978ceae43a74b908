"""Every setting of a control run."""

from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from burnish.config.base import RunConfig, known_method
from burnish.control.settings import (
    CollectSettings,
    ControlEvalSettings,
    ControlLossSettings,
    ControlOptimSettings,
    NetworkSettings,
    OdtSettings,
    RedqSettings,
    ReplaySettings,
    ReturnSettings,
    RndSettings,
)
from burnish.core.errors import BurnishError
from burnish.core.references import Part, TaskSource
from burnish.core.settings import PathText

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
_READERS = {  # of a setting, or of a whole section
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


class ControlConfig(RunConfig):
    """A small policy for a Gymnasium environment."""

    MAY_CHANGE: ClassVar[tuple[str, ...]] = ("eval.every",)

    env: Part
    """A Gymnasium id such as CartPole-v1, or your "file.py:function" that returns an environment. --env.NAME gives
    either an argument."""
    method: str = Field(default="ppo", description=f"The loss: {', '.join(PRESETS)}.")
    tasks: TaskSource = None
    """Demonstrations: a table with a step or an episode in each row."""
    model: PathText | None = None
    """A saved policy to start from, or to evaluate. Unset, it is a new one."""
    steps: int = Field(default=100, ge=1)
    """Rounds of playing and learning."""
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

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, layer: Any) -> Any:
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
        return {
            name: f"method is {' or '.join(own)}" for name, own in readers.items() if own and self.method not in own
        }

    def check_for_training(self) -> None:
        super().check_for_training()
        if self.tasks is None and (self.method == "bc" or self.odt.offline_steps):
            who = "bc" if self.method == "bc" else "odt.offline_steps"
            raise BurnishError(f"{who} needs demonstrations. Set tasks to a table of observations and actions.")
        if self.method == "odt" and self.odt.target_return is None:
            raise BurnishError("odt needs to know what to aim for. Set odt.target_return to a good episode's return.")
        if self.method == "redq" and self.redq.actor_every > self.replay.updates:
            raise BurnishError("redq.actor_every is above replay.updates, so the policy would never learn. Lower it.")
