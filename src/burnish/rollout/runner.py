"""Running groups of episodes. Each episode goes at its own pace: nothing waits between turns.

The last digits of a product depend on what else is in the batch. So each episode's first request blocks here until
every episode has made one or has ended, and they then go on in a fixed order. Episodes may wait for each other (on a
lock of the user's, say), so a pause in arrivals also releases them.
"""

import asyncio
import contextlib
import copy
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from burnish.chat.chat import Chat
from burnish.chat.context import EpisodeContext, RolloutContext
from burnish.core.errors import BurnishError, Stalled
from burnish.core.plain import as_list
from burnish.core.protocols import Sampler
from burnish.core.records import Call, Episode, Group, Request, Task
from burnish.core.seeds import derive_seed
from burnish.core.settings import RolloutSettings
from burnish.data.tasks import Row
from burnish.rollout.episode import EnvSpec, Faults, Unscorable, play_episode, read_rewards, total, without_values
from burnish.runtime.affinity import ENDS_THE_RUN
from burnish.runtime.jobs import time_limit
from burnish.runtime.threads import call_user

PATIENCE_SECONDS = 2.0
Place = tuple[int, int]  # of an episode: its draw, and its number in the group
MOST_NAMED = 3
LOOKS = 8  # at the players, in each period of rollout.stall_minutes


class RequestBarrier:
    def __init__(self, episodes: Iterable[Place]) -> None:
        self._expected = set(episodes)
        self._gated = frozenset(self._expected)
        self._waiting: list[tuple[Place, asyncio.Future[None]]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def sample(self, sample: Callable[[Request], Awaitable[Call]], episode: Place, request: Request) -> Call:
        if self._expected and episode in self._gated:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append((episode, turn))
            self.arrive(episode)
            await turn
        return await sample(request)

    def arrive(self, episode: Place) -> None:
        if episode not in self._expected:
            return
        self._expected.remove(episode)
        if self._timer is not None:
            self._timer.cancel()
        if not self._expected:
            self._open()
        elif self._waiting:
            self._timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._open)

    def _open(self) -> None:
        self._expected.clear()
        # In a later callback, so that the episode which arrived last is waiting too, and takes its turn in order.
        asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        for _, turn in sorted(self._waiting, key=lambda waiter: waiter[0]):
            if not turn.done():
                turn.set_result(None)


@dataclass(frozen=True)
class Draw:
    number: int
    row: Row
    seed: int


@dataclass(frozen=True)
class Activity:
    events: int  # replies and episodes that have ended, so far
    waits: list[str]  # who waits for whom


class Runner(Protocol):
    def start(self, draws: Sequence[Draw], settings: RolloutSettings) -> list[asyncio.Task[Group]]:
        """One group for each draw. Cancelling its task ends it."""

    async def activity(self) -> Activity: ...


async def wait_for_one(
    runner: Runner, playing: Collection[asyncio.Task[Group]], who: str, minutes: float | None
) -> None:
    """Until one of the groups ends, whose error is then raised."""
    counts: list[int] = []
    while True:
        seconds = None if minutes is None else 60 * minutes / LOOKS
        ended, _ = await asyncio.wait(playing, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if ended:
            break
        now = await runner.activity()
        counts = [*counts[-LOOKS:], now.events]
        if len(counts) > LOOKS and counts[0] == now.events:
            more = len(now.waits) - MOST_NAMED
            raise Stalled(
                f"Nothing has happened for {minutes:g} minutes. {who} waits for {len(playing)} groups: "
                f"{'; '.join(now.waits[:MOST_NAMED])}{f'; and {more} more' * (more > 0)}. Mend what does not answer, "
                "bound episodes with rollout.max_seconds, or raise rollout.stall_minutes."
            )
    for task in ended:
        task.result()


@contextlib.contextmanager
def cancelled_on_error(playing: Collection[asyncio.Task[Group]]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for task in playing:
            if not task.cancel() and not task.cancelled():
                task.exception()  # several may have met the same fault, which is reported once
        raise


async def play_all(runner: Runner, draws: Sequence[Draw], settings: RolloutSettings, who: str) -> list[Group]:
    playing = runner.start(draws, settings)
    with cancelled_on_error(playing):
        while pending := [task for task in playing if not task.done()]:
            await wait_for_one(runner, pending, who, settings.stall_minutes)
        return [task.result() for task in playing]


class RolloutRunner:
    def __init__(self, env_spec: Mapping[str, EnvSpec], sampler: Sampler, rollout_context: RolloutContext) -> None:
        self._env_specs, self._sampler, self._rollout_context = env_spec, sampler, rollout_context
        self._faults, self._events = Faults(), 0
        self._live: dict[EpisodeContext, None] = {}
        self._comparing: Counter[int] = Counter()  # by task, the groups that wait for the group reward

    def start(self, draws: Sequence[Draw], settings: RolloutSettings) -> list[asyncio.Task[Group]]:
        rollout_context = replace(self._rollout_context, rollout=settings)
        rollout_context = replace(rollout_context, lobby=self._lobby(rollout_context, draws[0]))
        # With any of these, timing decides what is trained, so there is no order to keep.
        timed = settings.spares or settings.max_lag or settings.max_seconds
        gated = [] if timed else [draw for draw in draws if self._env_specs[draw.row.domain].gated]
        barrier = RequestBarrier([(draw.number, member) for draw in gated for member in range(settings.group_size)])
        unfinished = {draw.number for draw in draws}

        async def play(draw: Draw) -> Group:
            try:
                group = await self._play_group(draw, rollout_context, barrier)
            finally:
                unfinished.remove(draw.number)
                if rollout_context.lobby is not None and not unfinished:
                    rollout_context.lobby.close()
            if rollout_context.lobby is not None and rollout_context.lobby.fatal is not None:
                raise rollout_context.lobby.fatal
            if (
                rollout_context.lobby is not None and rollout_context.lobby.episode.calls
            ):  # which it has once it is closed
                group.left_out.append(rollout_context.lobby.episode)
            return group

        return [asyncio.create_task(play(draw)) for draw in draws]

    async def activity(self) -> Activity:
        waits = Counter((context.episode.task_id, context.limits.sampling) for context in self._live)
        whom = {True: "the sampler", False: "the environment or the reward"}
        episodes = [f"{count} episodes of task {id_} wait for {whom[key]}" for (id_, key), count in waits.items()]
        groups = [f"a group of task {id_} waits for group_reward" for id_ in self._comparing.elements()]
        return Activity(self._events, groups + episodes)

    async def _sample(self, draw: Draw, request: Request) -> Call:
        call = await self._sampler.sample(replace(request, group=draw.number))
        self._events += 1
        return call

    def _lobby(self, rollout_context: RolloutContext, first: Draw) -> EpisodeContext | None:
        """What answers the run's shared key during a batch. It knows of no episodes, so it has none of their limits."""
        if rollout_context.door is None or not rollout_context.door.shared:
            return None
        unlimited = rollout_context.rollout.model_copy(
            update=dict.fromkeys(["max_turns", "max_episode_tokens", "max_seconds"])
        )
        unclaimed = Episode({}, -1, first.number, dropped="unclaimed")
        lobby = EpisodeContext(
            replace(rollout_context, rollout=unlimited), unclaimed, partial(self._sample, first), first.seed, own=False
        )
        lobby.open()
        return lobby

    async def _play_group(self, draw: Draw, rollout_context: RolloutContext, barrier: RequestBarrier) -> Group:
        row, env_spec, size = draw.row, self._env_specs[draw.row.domain], rollout_context.rollout.group_size
        started = [
            Episode(row.task, row.id, draw.number, domain=row.domain)
            for _ in range(size + rollout_context.rollout.spares)
        ]
        members = [
            self._play_member(each, draw, number, rollout_context, barrier) for number, each in enumerate(started)
        ]
        ended = await _first_to_finish(dict(zip(map(asyncio.create_task, members), started, strict=True)), size)
        group = Group(row.id, [episode for episode in started if episode in ended])
        for episode in (episode for episode in started if episode not in ended):
            episode.dropped = "straggler"
            group.left_out.append(episode)
        finished = [episode for episode in group.episodes if ended[episode] and not episode.failure]
        if env_spec.group_reward is not None and finished:
            await self._score_together(env_spec.group_reward, finished, row.task, rollout_context.rollout.max_seconds)
        for episode in finished:
            try:
                if not episode.failure:
                    episode.reward = total(episode.rewards, env_spec.weights)
            except Unscorable as error:
                self._faults.record(episode, error)
        # An environment that never ended gave no score, and that must not be a way to escape a bad one.
        floor = min([0.0, *(episode.reward for episode in finished if episode.reward is not None)])
        for episode in (episode for episode in group.episodes if not ended[episode]):
            episode.reward = floor
        return group

    async def _play_member(
        self, episode: Episode, draw: Draw, member: int, rollout_context: RolloutContext, barrier: RequestBarrier
    ) -> bool:
        env_spec, seed, place = self._env_specs[episode.domain], derive_seed(draw.seed, member), (draw.number, member)
        context = EpisodeContext(
            rollout_context, episode, partial(barrier.sample, partial(self._sample, draw), place), seed
        )
        self._live[context] = None
        try:
            return await play_episode(Chat(context, seed, draw.seed, env_spec.tools), env_spec, self._faults)
        finally:
            barrier.arrive(place)
            del self._live[context]
            self._events += 1

    async def _score_together(
        self, group_reward: Callable[..., Any], episodes: list[Episode], task: Task, seconds: float | None
    ) -> None:
        waiting = Counter([episodes[0].task_id])
        self._comparing += waiting
        try:
            async with time_limit(seconds) as timer:
                returned = await call_user(group_reward, list(episodes), copy.deepcopy(task))
            rewards = [None] * len(episodes) if returned is None else as_list(returned)
            if rewards is None:
                raise BurnishError(
                    f"group_reward gave {returned!r:.60}. Return a list with one reward for each episode."
                )
            if len(rewards) != len(episodes):
                raise BurnishError(
                    f"group_reward gave {len(rewards)} rewards for {len(episodes)} episodes. Give one each."
                )
        except BaseException as error:
            if isinstance(error, (*ENDS_THE_RUN, GeneratorExit)) or _cancelled():
                raise
            late = "group_reward took longer than rollout.max_seconds. Find what it waits for, or allow more."
            for episode in episodes:
                self._faults.record(episode, Unscorable("timeout", late) if timer.expired() else error)
            return
        finally:
            self._comparing -= waiting
            self._events += 1
        for episode, reward in zip(episodes, rewards, strict=True):
            try:
                parts = read_rewards(reward, "group", self._env_specs[episode.domain].weights)
                if taken := parts.keys() & episode.rewards.keys():
                    raise Unscorable(
                        "name_clash", f"group_reward and the episode both named a reward {min(taken)}. Rename one."
                    )
                episode.rewards |= parts
                episode.counts |= without_values(reward, parts)
            except Unscorable as error:
                self._faults.record(episode, error)


def _cancelled() -> bool:
    """Whether this task was told to end. Any other cancellation is a fault inside the user's function."""
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


async def _first_to_finish(playing: dict[asyncio.Task[bool], Episode], count: int) -> dict[Episode, bool]:
    """So many episodes, each with its task's result; the rest are cancelled. One that failed yields to a spare."""
    pending, done = set(playing), list[asyncio.Task[bool]]()
    try:
        while pending and sum(not playing[task].failure for task in done) < count:
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            done += [task for task in playing if task not in pending and task not in done]
            for task in done:
                task.result()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*playing, return_exceptions=True)
    chosen = sorted(done, key=lambda task: bool(playing[task].failure))[:count]
    return {playing[task]: task.result() for task in chosen}
