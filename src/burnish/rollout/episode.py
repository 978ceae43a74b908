"""Plays one episode. What the policy caused is scored; any other fault makes it unscorable."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from burnish.chat.chat import Chat, stage_of
from burnish.chat.context import Stage
from burnish.chat.renderer import NoTemplate
from burnish.chat.tools import tool_reward
from burnish.core.errors import BurnishError, first_of
from burnish.core.records import Task
from burnish.rollout.faults import Faults
from burnish.rollout.rewards import Unscorable, read_rewards, without_values
from burnish.runtime import threads
from burnish.runtime.affinity import ENDS_THE_RUN
from burnish.runtime.jobs import add_clock, in_thread

UNWIND_SECONDS = 1.0  # for a cancelled environment to clean up, before it is left behind
NOT_ASYNC = (
    "env is not async, so it cannot await chat.ask. Define it with `async def`, or have it point an agent at "
    "chat.base_url."
)


@dataclass(frozen=True)
class Rules:
    """How a task is played and scored."""

    env: Callable[[Chat, Task], Any]
    group_reward: Callable[..., Any] | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    env_may_abstain: bool = False  # whether None leaves the scoring to the group reward
    tools: Sequence[Any] = ()
    gated: bool = True  # whether its first request waits at the starting gate


async def play_episode(chat: Chat, rules: Rules, faults: Faults) -> bool:
    """False if the environment had to be ended because the policy would not let it end."""
    stage = stage_of(chat)
    playing = asyncio.create_task(_score(chat, rules, faults, asyncio.current_task()))
    over = asyncio.create_task(stage.over.wait())
    try:
        while not (playing.done() or over.done()) and (left := stage.limits.grace_left) > 0:
            await asyncio.wait([playing, over], timeout=min(left, 3600), return_when=asyncio.FIRST_COMPLETED)
        ended = playing.done()
    finally:
        stage.close(chat.messages)
        over.cancel()
        if playing.cancel():
            await asyncio.wait([playing], timeout=UNWIND_SECONDS)
    if stage.fatal is not None:
        raise stage.fatal
    if not (ended or stage.over.is_set()):
        late = "An environment gave no score long after rollout.max_seconds. Find what it waits for, or allow more."
        faults.record(stage.episode, Unscorable("timeout", late))
    return bool(stage.episode.rewards) or not stage.over.is_set()


async def _score(chat: Chat, rules: Rules, faults: Faults, owner: asyncio.Task[Any] | None) -> None:
    stage = stage_of(chat)
    threads.logs.set(stage.episode.logs)
    threads.so_far.set(lambda: replace(stage.episode, messages=chat.messages))
    if stage.venue.rollout.max_seconds is not None:
        add_clock(stage.limits.queueing)
    try:
        returned = await _run_env(chat, stage, rules.env)
        rewards = {} if returned is None and rules.env_may_abstain else read_rewards(returned, "reward", rules.weights)
        if stage.venue.chat.tool_rewards:
            if "tools" in rewards:
                raise Unscorable("name_clash", "chat.tool_rewards and the episode both give a reward tools. Rename it.")
            rewards["tools"] = tool_reward(stage.episode.counts, stage.venue.chat)
        if not stage.closed:
            stage.episode.rewards = rewards
            stage.count(**without_values(returned, rewards))
    except* (NoTemplate, *ENDS_THE_RUN) as errors:
        stage.fatal = first_of(errors)
    except* BaseException as errors:  # A time-out class is often no Exception, and nor is what pytest.fail raises.
        # When a run ends, all tasks are cancelled at once, and this one may hear of it before its owner does.
        if not (stage.closed or stage.over.is_set() or (owner is not None and owner.cancelling())):
            faults.record(stage.episode, first_of(errors))


async def _run_env(chat: Chat, stage: Stage, env: Callable[[Chat, Task], Any]) -> Any:
    task = copy.deepcopy(stage.episode.task)
    if inspect.iscoroutinefunction(env):
        return await env(chat, task)

    def plain() -> Any:
        try:
            returned = env(chat, task)
        except (TypeError, AttributeError) as error:
            if "coroutine" in str(error):
                raise BurnishError(NOT_ASYNC) from None
            raise
        if not (inspect.isawaitable(returned) or stage.keys):
            raise BurnishError(NOT_ASYNC)
        return returned

    # Such an environment blocks while the policy replies, so each episode's needs a thread of its own.
    returned = await in_thread(plain)
    return await returned if inspect.isawaitable(returned) else returned
