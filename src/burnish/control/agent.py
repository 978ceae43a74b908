"""A saved policy, and acting with one."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from burnish.control.policies import Policy, Shape, make_policy
from burnish.core.errors import BurnishError, first_line

CONFIG, WEIGHTS = "config.json", "policy.safetensors"


class Agent:
    """Plays one environment, in that environment's own observations and actions. `policy` is the torch module."""

    def __init__(self, policy: Policy, greedy: bool = True) -> None:
        self.policy, self._act, self._begins = policy, policy.actor(1, greedy), True

    def reset(self) -> None:
        """An episode begins. Only a Decision Transformer remembers anything."""
        self._begins = True

    @torch.no_grad()
    def act(self, observation: Any, reward: float = 0.0) -> Any:
        """`reward` is the one that came with this observation. Only a Decision Transformer reads it."""
        spaces = self.policy.shape.spaces
        seen = spaces.read_observations([observation])
        if seen.shape != (1, spaces.observation_size) or not (spaces.observation_start is None or seen.any()):
            what = "numbers" if spaces.observation_start is None else "states"
            raise BurnishError(
                f"This policy knows {spaces.observation_size} {what}, but was shown {observation!r:.60}. "
                "Give it one observation of the environment that it was trained on."
            )
        action = self._act(seen, np.array([reward], np.float32), np.array([self._begins]))
        self._begins = False
        chosen = spaces.write_actions(action)[0]
        return int(chosen) if spaces.discrete else np.asarray(chosen)


def load(folder: str | os.PathLike[str], *, greedy: bool = True) -> Agent:
    """The policy in a run's folder, its `model/` or an export. It takes its likeliest action if `greedy`."""
    return Agent(read_policy(Path(folder).expanduser()), greedy)


def read_policy(folder: Path) -> Policy:
    folder = folder / "model" if (folder / "model" / WEIGHTS).is_file() else folder
    try:
        about = json.loads((folder / CONFIG).read_bytes())
        with torch.random.fork_rng(devices=[]):
            policy = make_policy(Shape.read(about))
        policy.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise BurnishError(
            f"{folder} holds no control policy that can be read ({first_line(error)}). Name the model/ folder of a "
            "control run that has ended, or one that `burnish export` wrote."
        ) from error
    return policy


def write_policy(policy: Policy, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(asdict(policy.shape), indent=2) + "\n")
    save_file({name: tensor.contiguous() for name, tensor in policy.state_dict().items()}, folder / WEIGHTS)
