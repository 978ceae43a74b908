"""This module converts between an environment's observations and actions and the networks' flat vectors."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from burnish.core.errors import BurnishError, need
from burnish.core.targets import Array


@dataclass(frozen=True)
class Spaces:
    """Spaces describes an environment's observations and actions. `read_*` converts from them and `write_*` to them.

    To a network, a Discrete observation is one-hot, a Discrete action counts from 0, and a Box action is in [-1, 1].
    """

    observation_size: int
    observation_start: int | None  # the first value of a Discrete space, or None for any other space
    action_size: int
    action_start: int | None
    action_low: Any = None  # nested lists in the shape of a Box
    action_high: Any = None

    @classmethod
    def of(cls, observations: Any, actions: Any) -> Self:
        kinds = need("gymnasium", "control", "A control run").spaces
        if isinstance(observations, kinds.Discrete):
            seen: tuple[int, int | None] = int(observations.n), int(observations.start)
        elif isinstance(observations, kinds.Box | kinds.MultiBinary):
            seen = math.prod(observations.shape), None
        else:
            raise BurnishError(
                f"env: its observations are {observations!r:.80}, and only Box and Discrete ones are read. Give a "
                "function that returns it wrapped in gymnasium.wrappers.FlattenObservation."
            )
        if isinstance(actions, kinds.Discrete):
            return cls(*seen, int(actions.n), int(actions.start))
        continuous = isinstance(actions, kinds.Box) and np.issubdtype(actions.dtype, np.floating)
        if continuous and actions.is_bounded() and (actions.low < actions.high).all():
            return cls(*seen, actions.low.size, None, actions.low.tolist(), actions.high.tolist())
        raise BurnishError(
            f"env: its actions are {actions!r:.80}, and only Discrete ones or a bounded Box of floats can be learned. "
            "Give a function that returns it wrapped in gymnasium.wrappers.TransformAction."
        )

    @property
    def discrete(self) -> bool:
        return self.action_start is not None

    def read_observations(self, observations: Any) -> Array:
        """Copy the environment's observations [count, ...] into an array [count, observation_size]."""
        if self.observation_start is None:
            return np.array(observations, np.float32).reshape(len(observations), -1)
        states = np.arange(self.observation_size) + self.observation_start
        return (np.reshape(observations, (-1, 1)) == states).astype(np.float32)

    def write_observations(self, observations: Array) -> Array:
        return observations if self.observation_start is None else observations.argmax(-1) + self.observation_start

    def read_actions(self, actions: Array) -> Array:
        if self.action_start is not None:
            return actions.reshape(-1).astype(np.int64) - self.action_start
        low, high = (bound.reshape(-1) for bound in self.bounds)
        return (2 * (actions.reshape(len(actions), -1) - low) / (high - low) - 1).astype(np.float32)

    def write_actions(self, actions: Array) -> Array:
        if self.action_start is not None:
            return actions + self.action_start
        low, high = self.bounds
        return (low + (actions.reshape(-1, *low.shape) + 1) / 2 * (high - low)).clip(low, high)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        return np.array(self.action_low, np.float32), np.array(self.action_high, np.float32)
