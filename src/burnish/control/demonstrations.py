"""This module reads demonstrations from a table that has a step or an episode in each row."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.control.batch import Batch
from burnish.control.credit import returns_to_go
from burnish.control.spaces import Spaces
from burnish.core.errors import BadTask, BurnishError
from burnish.core.targets import Array
from burnish.data.names import column
from burnish.data.sources import TRAINING, read_rows

_NAMES = ("observation", "action", "reward")
_WANTED = {"episode", *_NAMES, *(f"{name}s" for name in _NAMES)}
SLACK = 1e-3  # the fraction of its range by which a rounded action may lie outside the bounds


@dataclass(frozen=True)
class Demonstrations:
    """Demonstrations are recorded episodes, laid end to end with no padding."""

    steps: Batch  # [steps, ...]
    left: Tensor  # [steps]: the steps that remain in each step's episode, that step included

    def fingerprint(self) -> str:
        tensors = (self.left, *self.steps.columns().values())
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def read_demonstrations(source: Any, spaces: Spaces, with_rewards: bool) -> Demonstrations:
    episodes: dict[Any, list[tuple[Array, ...]]] = defaultdict(list)
    for index, (place, row) in enumerate(read_rows(source, "tasks", TRAINING, _WANTED)):
        try:
            if not isinstance(row, Mapping):
                raise BadTask("this is not a row with columns. Give it an observation and an action.")
            whole = column(row, "observations") is not None
            steps = _steps(row, spaces, "s" if whole else "", with_rewards)
            if whole:
                episodes[index].append(steps)
            else:  # Without rewards there are no returns to compute, so episodes need not be told apart.
                episodes[str(_cell(row, "episode")).strip() if with_rewards else ""].append(steps)
        except BadTask as error:
            raise BurnishError(f"{place}: {error}") from None
    if not episodes:
        raise BurnishError("tasks holds no demonstrations. Give it rows with an observation and an action.")
    joined = [[torch.from_numpy(np.concatenate(x)) for x in zip(*rows, strict=True)] for rows in episodes.values()]
    observations, actions, rewards = zip(*joined, strict=True)
    returns = torch.cat([returns_to_go(each) for each in rewards])
    batch = Batch(observation=torch.cat(observations), action=torch.cat(actions), returns=returns)
    return Demonstrations(batch, torch.cat([torch.arange(len(each), 0, -1) for each in actions]))


def _steps(row: Mapping[str, Any], spaces: Spaces, plural: str, with_rewards: bool) -> tuple[Array, ...]:
    """Return a row's observations, actions and rewards. `plural` is "s" for an episode's columns, and otherwise ""."""
    actions = _numbers(row, f"action{plural}")
    width = 1 if spaces.discrete else spaces.action_size
    count = max(len(actions) // width, 1) if plural else 1
    actions = _rows(actions, f"action{plural}", count, width, spaces.action_start, spaces.action_size)
    observations, start = _numbers(row, f"observation{plural}"), spaces.observation_start
    width = spaces.observation_size if start is None else 1
    if plural and len(observations) == (count + 1) * width:  # Drop a final observation, which has no action.
        observations = observations[:-width]
    observations = _rows(observations, f"observation{plural}", count, width, start, spaces.observation_size)
    rewards = _rows(_numbers(row, f"reward{plural}"), f"reward{plural}", count, 1) if with_rewards else np.zeros(count)
    scaled = spaces.read_actions(actions)
    if not spaces.discrete and (outside := np.abs(scaled) > 1 + 2 * SLACK).any():
        raise BadTask(
            f"the action {actions[outside][0]:g} is outside the environment's bounds, {spaces.action_low} to "
            f"{spaces.action_high}. Clip it, or give it in the environment's units."
        )
    return spaces.read_observations(observations), scaled, rewards.reshape(-1).astype(np.float32)


def _cell(row: Mapping[str, Any], name: str) -> Any:
    if (value := column(row, name)) is None:
        raise BadTask(f"there is no {name}. Fill it in, or rename a column: this row has {', '.join(row):.200}.")
    return value


def _numbers(row: Mapping[str, Any], name: str) -> Array:
    """Read a cell as a number or a list in JSON, Python or NumPy style. An accountant's "(1.5)" is refused."""
    value = cell = _cell(row, name)
    if isinstance(cell, str) and re.fullmatch(r"\s*(\[.*]|\(.*,.*\))\s*", cell, re.DOTALL):
        value = re.findall(r"[^\s,\[\]()]+", cell)
    try:
        with np.errstate(over="ignore"):
            numbers = np.asarray(value, np.float32).reshape(-1)
        if not np.isfinite(numbers).all():
            raise ValueError
    except (ValueError, TypeError):
        raise BadTask(f"{name} is {cell!r:.60}. Write a finite number such as 0.5, or a list: [0.5, -1].") from None
    return numbers


def _rows(numbers: Array, name: str, count: int, width: int, start: int | None = None, choices: int = 0) -> Array:
    if len(numbers) != count * width:
        needed = f"{width} for each of {count} steps" if count > 1 else width
        raise BadTask(f"{name} has {len(numbers)} numbers, but this environment needs {needed}. Check the row and env.")
    if start is not None and (wrong := ~np.isin(numbers, np.arange(choices) + start)).any():
        raise BadTask(f"{name} has {numbers[wrong][0]:g}. Use whole numbers from {start} to {start + choices - 1}.")
    return numbers.reshape(count, width)
