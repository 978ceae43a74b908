"""This module runs whole episodes in a Gymnasium vector environment.

Every batch starts from a seeded reset, and every episode in it runs to its end. As a result, no state outlives a step,
a resumed run is the same as an unbroken run, and short episodes are not favoured by ending first.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from burnish.control.batch import Batch
from burnish.control.policies import Act
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError, first_line, kind_and_place, need
from burnish.core.targets import Array
from burnish.kernels.device import seeded

DEFAULT_LIMIT = 1000  # the most steps in an episode, if the environment sets no limit
COLUMNS = ("observation", "action", "reward", "next_observation", "terminated")


def make_envs(env: str | Callable[..., Any], arguments: Mapping[str, Any], count: int, limit: int | None) -> Any:
    """Make a vector environment of `count` copies, from a Gymnasium id or a function that returns an environment."""
    gym = need("gymnasium", "control", "A control run")

    def make_one() -> Any:
        assert not isinstance(env, str)
        made = inner = env(**arguments)
        if not isinstance(made, gym.Env):
            raise BurnishError(f"env gave {made!r:.60}. Have the function return one gymnasium.Env.")
        while isinstance(inner, gym.Wrapper) and not isinstance(inner, gym.wrappers.TimeLimit):
            inner = inner.env
        limited = isinstance(inner, gym.wrappers.TimeLimit)
        return made if limited and limit is None else gym.wrappers.TimeLimit(made, limit or DEFAULT_LIMIT)

    try:
        if not isinstance(env, str):
            envs = gym.vector.SyncVectorEnv([make_one] * count)
            if len({id(each.unwrapped) for each in envs.envs}) < count:
                raise BurnishError("env gave the same environment twice. Have the function make a new one each time.")
            return envs
        with contextlib.closing(gym.make(env, **arguments)) as probe:  # resolves the id's module prefix and version
            spec = probe.spec
        limit = limit or spec.max_episode_steps or DEFAULT_LIMIT
        mode = "sync" if arguments else None  # A natively vectorised version may not take the same arguments.
        return gym.make_vec(spec.id, count, mode, **{**arguments, "max_episode_steps": limit})
    except BurnishError:
        raise
    except Exception as error:
        raise BurnishError(
            f"env: {getattr(env, '__name__', env)} cannot be made. {kind_and_place(error)}: {first_line(error)}. Name "
            'a Gymnasium id such as CartPole-v1, or "file.py:function" that returns one, and check its arguments.'
        ) from error


def _call_env(method: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    try:
        return method(*args, **keywords)
    except BurnishError:
        raise
    except Exception as error:
        raise BurnishError(
            f"env raised {kind_and_place(error)}: {first_line(error)}. Mend it: gymnasium.utils.env_checker.check_env "
            "says whether its reset and step give what they should."
        ) from error


class Collector:
    """A Collector runs a policy in a vector environment and returns whole episodes."""

    def __init__(self, envs: Any) -> None:
        self._envs, self.spaces = envs, Spaces.of(envs.single_observation_space, envs.single_action_space)
        mode = envs.metadata.get("autoreset_mode", "NextStep")
        self._mode = getattr(mode, "value", mode)
        if self._mode not in ("NextStep", "SameStep"):
            raise BurnishError("The vector environment does not reset itself. Make it with another autoreset_mode.")

    @property
    def count(self) -> int:
        return self._envs.num_envs

    def collect(self, act: Act, seed: int, min_steps: int = 1) -> Batch:
        """Return padded episodes [episodes, time]. Each environment begins new ones until it has taken `min_steps`."""
        with seeded(seed), torch.inference_mode():
            record, spans = self._run(act, seed % 2**31, min_steps)
        env, first, last = np.array(sorted(spans)).T[:, :, None]
        time = first + np.arange((last - first).max() + 1)
        mask, time = time <= last, np.minimum(time, last)
        columns = {name: torch.from_numpy(column[time, env]) for name, column in zip(COLUMNS, record, strict=True)}
        batch = Batch(mask=torch.from_numpy(mask), **columns).scrubbed()
        for name in ("observation", "next_observation", "reward"):
            if not np.isfinite(batch[name].numpy()).all():
                raise BurnishError(f"env gave a value that is not finite, in {name.removeprefix('next_')}s. Mend it.")
        return batch

    def _run(self, act: Act, seed: int, min_steps: int) -> tuple[list[Array], list[tuple[int, int, int]]]:
        """Return the COLUMNS as [time, environment, ...], and each episode's environment, first and last step."""
        spaces, count = self.spaces, self.count
        resets_next_step = self._mode == "NextStep"
        observation = spaces.read_observations(_call_env(self._envs.reset, seed=seed)[0])
        reward, first, running = np.zeros(count, np.float32), np.zeros(count, np.int64), set(range(count))
        steps: list[tuple[Array, ...]] = []
        spans = []  # A step in which an environment only resets itself is in no span.
        while running:
            time = len(steps)
            action = act(observation, reward, first == time)
            observed, reward, terminated, truncated, info = _call_env(self._envs.step, spaces.write_actions(action))
            observed, reward = spaces.read_observations(observed), np.array(reward, np.float32)
            next_observation = observed if resets_next_step else observed.copy()
            for env in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
                if not resets_next_step:
                    next_observation[env] = spaces.read_observations([info["final_obs"][env]])[0]
                if env in running:
                    spans.append((env, int(first[env]), time))
                    if time + 1 >= min_steps:
                        running.remove(env)
                first[env] = time + 2 if resets_next_step else time + 1
            steps.append((observation, action, reward, next_observation, np.array(terminated, bool)))
            observation = observed
        return [np.stack(column) for column in zip(*steps, strict=True)], spans
