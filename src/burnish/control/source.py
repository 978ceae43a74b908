"""This module collects whole episodes from a Gymnasium vector environment, for training and for evaluation.

Every batch starts from a seeded reset, and every episode in it runs to its end. As a result, no state outlives a step,
a resumed run is the same as an unbroken run, and short episodes are not favoured by ending first.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from burnish.control.batch import Batch
from burnish.control.policies import Act, Policy
from burnish.control.spaces import Spaces
from burnish.core.errors import BurnishError, first_line, kind_and_place, need
from burnish.core.protocols import Learner, Stateless
from burnish.core.records import Metrics
from burnish.core.seeds import derive_seed
from burnish.core.targets import Array
from burnish.kernels.device import seeded
from burnish.losses.reduce import scrub
from burnish.rollout.evaluation import interval
from burnish.runtime.threads import Compute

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
        self.count: int = envs.num_envs
        mode = envs.metadata.get("autoreset_mode", "NextStep")
        self._mode = getattr(mode, "value", mode)
        if self._mode not in ("NextStep", "SameStep"):
            raise BurnishError("The vector environment does not reset itself. Make it with another autoreset_mode.")

    def collect(self, act: Act, seed: int, min_steps: int = 1) -> Batch:
        """Return padded episodes [episodes, time]. Each environment begins new ones until it has taken `min_steps`."""
        with seeded(seed), torch.inference_mode():
            record, spans = self._run(act, seed % 2**31, min_steps)
        env, first, last = np.array(sorted(spans)).T[:, :, None]
        step = first + np.arange((last - first).max() + 1)
        mask, step = step <= last, np.minimum(step, last)
        columns = {name: torch.from_numpy(column[step, env]) for name, column in zip(COLUMNS, record, strict=True)}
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
            step = len(steps)
            action = act(observation, reward, first == step)
            observed, reward, terminated, truncated, info = _call_env(self._envs.step, spaces.write_actions(action))
            observed, reward = spaces.read_observations(observed), np.array(reward, np.float32)
            next_observation = observed if resets_next_step else observed.copy()
            for env in np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
                if not resets_next_step:
                    next_observation[env] = spaces.read_observations([info["final_obs"][env]])[0]
                if env in running:
                    spans.append((env, int(first[env]), step))
                    if step + 1 >= min_steps:
                        running.remove(env)
                first[env] = step + 2 if resets_next_step else step + 1
            steps.append((observation, action, reward, next_observation, np.array(terminated, bool)))
            observation = observed
        return [np.stack(column) for column in zip(*steps, strict=True)], spans


class Evaluated(Batch):
    """Evaluated marks the episodes of an evaluation, which are stored with all their steps."""


class EpisodeSource(Stateless):
    """An EpisodeSource collects each step's episodes with the learner's own policy, so it has no weights to publish."""

    def __init__(self, collector: Collector, policy: Policy, min_steps: int, seed: int, compute: Compute) -> None:
        self._collector, self._policy, self._min_steps, self._seed = collector, policy, min_steps, seed
        self._compute = compute

    async def take(self, step: int) -> Batch:
        act, seed = self._policy.actor(self._collector.count, greedy=False), derive_seed(self._seed, "play", step)
        return await self._compute(self._collector.collect, act, seed, self._min_steps)

    async def publish(self, learner: Learner[Any], version: int) -> None:
        pass


def evaluate(collector: Collector, policy: Policy, greedy: bool, seed: int) -> tuple[Metrics, Batch]:
    began = time.perf_counter()
    episodes = collector.collect(policy.actor(collector.count, greedy), derive_seed(seed, "eval"))
    low, high = interval(_returns(episodes))
    scores = {"low": low, "high": high, "tasks": collector.count, "seconds": time.perf_counter() - began}
    return summarise(episodes) | scores, Evaluated(**vars(episodes))


def summarise(episodes: Batch) -> Metrics:
    returns, steps = torch.tensor(_returns(episodes), dtype=torch.float64), int(episodes["mask"].sum())
    return {
        "reward": returns.mean().item(),
        "reward_std": returns.std(correction=0).item(),
        "episodes": len(returns),
        "env_steps": steps,
        "length": steps / len(returns),
        "truncated": 1 - sum(_terminated(episodes)) / len(returns),
    }


def encode(episodes: Batch, spaces: Spaces) -> Iterator[dict[str, Any]]:
    """Yield a row to store for each episode. An evaluation's rows can be read back as demonstrations."""
    lengths, terminated = episodes["mask"].sum(1).tolist(), _terminated(episodes)
    for index, (reward, length) in enumerate(zip(_returns(episodes), lengths, strict=True)):
        row = {"reward": reward, "length": length, "outcome": "finished" if terminated[index] else "truncated"}
        if isinstance(episodes, Evaluated):
            steps = episodes.take(index).real()
            row["observations"] = spaces.write_observations(steps["observation"].numpy()).tolist()
            row["actions"] = spaces.write_actions(steps["action"].numpy()).tolist()
            row["rewards"] = steps["reward"].tolist()
        yield row


def _returns(episodes: Batch) -> list[float]:
    return scrub(episodes["reward"], episodes.mask).double().sum(1).tolist()


def _terminated(episodes: Batch) -> list[bool]:
    return scrub(episodes["terminated"], episodes.mask).any(1).tolist()
