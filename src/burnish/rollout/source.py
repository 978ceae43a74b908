"""Live rollouts, as the loop's source.

A group that starts during step s must be trained by step s + max_lag. So the source keeps up to (max_lag + 1) * groups
in flight and hands over the oldest finished ones, and a step blocks on an unfinished group only if the steps left
before that group's deadline could not take it and all that are as old. At lag 0 that is every group.
"""

import asyncio
import json
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import fmean
from typing import Any, SupportsIndex

from burnish.core.errors import BurnishError, first_line
from burnish.core.plain import as_list, survives_json
from burnish.core.protocols import Learner, Sampler, State
from burnish.core.records import Group, Task
from burnish.core.seeds import derive_seed
from burnish.core.settings import RolloutSettings
from burnish.data.tasks import Order, Row, Tasks
from burnish.rollout.episode import BatchCheck
from burnish.rollout.runner import Draw, Runner, cancelled_on_error, wait_for_one
from burnish.runtime import threads
from burnish.runtime.system import collecting_seldom
from burnish.runtime.threads import call_user

REMEMBERED = 8
FIRST_TICKS = 16  # of the event loop, in which new episodes reach the sampler even if the step has no need to wait


async def fill_batch(play: Callable[[int], Awaitable[list[Group]]], settings: RolloutSettings) -> list[Group]:
    """Every group that was played, with those that are not for training marked as discarded."""
    groups: list[Group] = []
    kept = 0
    for _ in range(settings.max_rounds):
        # As many as should fill the batch at the rate seen so far, and never more than a plain step plays.
        expected = math.ceil((settings.groups - kept) * len(groups) / kept) if kept else settings.groups
        for group in await play(min(expected, settings.groups)):
            groups.append(group)
            if cause := _fault(group, settings) or ("surplus" if kept == settings.groups else None):
                group.discard(cause)
            else:
                kept += 1
        if kept == settings.groups:
            break
    if not kept:
        bounds = " or a mean outside rollout.keep_mean_between" if settings.keep_mean_between else ""
        raise BurnishError(
            f"Dynamic sampling found nothing to train on: all {len(groups)} groups of {settings.max_rounds} rounds "
            f"had equal rewards{bounds}. Use tasks that the model solves only some of the time, or raise "
            "rollout.max_rounds."
        )
    return groups


def _fault(group: Group, settings: RolloutSettings) -> str | None:
    if group.constant:
        return "constant"
    low, high = settings.keep_mean_between or (-math.inf, math.inf)
    return None if low < fmean(episode.reward or 0.0 for episode in group.scored) < high else "mean"


@dataclass
class Progress:
    """What a curriculum is given."""

    tasks: Mapping[int, Task]
    """Every training task, by its id."""
    draw: Callable[[], int]
    """Gives the id of the next task in the usual order."""
    step: int = 0
    """The steps taken so far."""
    rewards: dict[int, list[float]] = field(default_factory=dict)
    """For each task that was played, the mean reward of each of its last eight groups, oldest first."""
    state: dict[str, Any] = field(default_factory=dict)
    """Yours to keep JSON data in."""
    random: Random = field(default_factory=Random)
    """Seeded by the run's seed and its place."""


class _ById(Mapping[int, Task]):
    def __init__(self, sets: Sequence[Tasks]) -> None:
        self._sets = sets

    def row(self, id_: Any) -> Row:
        for tasks in self._sets if isinstance(id_, SupportsIndex) else ():
            if (row := tasks.by_id(int(id_))) is not None:
                return row
        raise KeyError(id_)

    def __getitem__(self, id_: int) -> Task:
        return self.row(id_).task

    def __iter__(self) -> Iterator[int]:
        return (tasks.id_at(position) for tasks in self._sets for position in range(len(tasks)))

    def __len__(self) -> int:
        return sum(map(len, self._sets))


class Curriculum:
    """With no function, it follows the order and remembers nothing."""

    def __init__(self, order: Order, seed: int, function: Callable[..., Any] | None = None) -> None:
        self._order, self._seed, self._function, self._tasks = order, seed, function, _ById(order.sets)
        self._progress = Progress(self._tasks, lambda: order.next().id)

    async def choose(self, step: int, drawn: int, count: int) -> list[Row]:
        if self._function is None:
            return [self._order.next() for _ in range(count)]
        progress = self._progress
        progress.step, progress.random = step, Random(derive_seed(self._seed, "curriculum", drawn))
        try:
            returned = await call_user(self._function, progress, count)
            ids = as_list(returned)
        except Exception as error:
            raise BurnishError(f"curriculum raised {type(error).__name__}: {first_line(error)}.") from error
        if ids is None or len(ids) != count:
            raise BurnishError(f"curriculum returned {returned!r:.60}. Return a list of {count} task ids.")
        if not survives_json(progress.state):
            raise BurnishError(
                "The curriculum's state would not come back the same from a checkpoint. Keep only JSON data in "
                "progress.state: text keys, lists, numbers and text."
            )
        try:
            return list(map(self._tasks.row, ids))
        except KeyError as error:
            raise BurnishError(
                f"curriculum chose {error.args[0]!r:.60}, which is not the id of a training task. "
                "Choose among the keys of progress.tasks."
            ) from None

    def row(self, id_: int) -> Row:
        return self._tasks.row(id_)

    def observe(self, groups: Sequence[Group]) -> None:
        for group in groups if self._function is not None else ():
            if group.scored:
                past = self._progress.rewards.get(group.task_id, [])
                mean = fmean(episode.reward or 0.0 for episode in group.scored)
                self._progress.rewards[group.task_id] = [*past, mean][-REMEMBERED:]

    def state_dict(self) -> State:
        kept = {"rewards": list(self._progress.rewards.items()), "state": json.dumps(self._progress.state)}
        return self._order.state_dict() | kept

    def load_state_dict(self, state: State) -> None:
        self._order.load_state_dict(state)
        self._progress.rewards, self._progress.state = dict(state["rewards"]), json.loads(state["state"])


@dataclass(frozen=True)
class _Flight:
    draw: Draw
    turn: int  # the step that would take it if all finished in order
    deadline: int  # the last step that may train it


class RolloutSource:
    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        check_batch: BatchCheck,
        curriculum: Curriculum,
        settings: RolloutSettings,
        seed: int,
        steps: int,
    ) -> None:
        self._runner, self._sampler, self._curriculum = runner, sampler, curriculum
        self._check_batch = check_batch
        self._settings, self._seed, self._steps = settings, seed, steps
        self._drawn = 0
        self._flights: dict[asyncio.Task[Group], _Flight] = {}  # oldest first
        self._again: deque[Draw] = deque()  # those that were in flight at the checkpoint

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    async def take(self, step: int) -> list[Group]:
        play = partial(self._play, step)
        with cancelled_on_error(self._flights), collecting_seldom():
            groups = await (fill_batch(play, self._settings) if self._settings.dynamic else play(self._settings.groups))
            if not any(call.trained for group in groups for episode in group.scored for call in episode.calls):
                raise BurnishError(
                    f"Step {step + 1} has nothing to train, because no scored episode has a reply that carries a "
                    "loss. Make env `await chat.ask(...)` on a chat that is not untrained."
                )
        await self._sampler.sleep()
        return groups

    async def publish(self, learner: Learner[Any], version: int) -> None:
        await self._sampler.update_weights(learner.weights(), version)

    def state_dict(self) -> State:
        unfinished = [*(flight.draw for flight in self._flights.values()), *self._again]
        in_flight = [[draw.number, draw.row.id] for draw in unfinished]
        return {"drawn": self._drawn, "in_flight": in_flight, **self._curriculum.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._drawn, self._check_batch.resumed = state["drawn"], True
        self._again = deque(self._draw(number, self._curriculum.row(id_)) for number, id_ in state["in_flight"])
        self._curriculum.load_state_dict(state)

    async def _play(self, step: int, count: int) -> list[Group]:
        settings = self._settings
        ahead = min(settings.max_lag, self._steps - step - 1)  # nothing is started that no step would train
        await self._start(step, ahead * settings.groups + count - len(self._flights), step + ahead)
        while True:
            finished = [task for task in self._flights if task.done()]
            unfinished = [task for task in self._flights if not task.done()]
            # A failure is quick. If it did not wait for its turn, a step could be filled with the failures of several.
            finished = [x for x in finished if x.result().scored or self._flights[x].turn <= step]
            if not unfinished and not self._enough(finished, count, step):
                finished = list(self._flights)
            if self._enough(finished, count, step):
                break
            await wait_for_one(self._runner, unfinished, f"Step {step + 1}", settings.stall_minutes)
        groups = [task.result() for task in finished[:count]]
        for task in finished[:count]:
            del self._flights[task]
        self._check_batch(groups, f"step {step + 1}")
        self._curriculum.observe(groups)
        return groups

    def _enough(self, finished: list[asyncio.Task[Group]], count: int, step: int) -> bool:
        """Whether this step may take the first of these, and later ones could take the rest in time, oldest first."""
        taken = set(finished[:count])
        left = enumerate(flight.deadline for task, flight in self._flights.items() if task not in taken)
        return len(taken) == count and all(step + 1 + place // self._settings.groups <= last for place, last in left)

    async def _start(self, step: int, count: int, deadline: int) -> None:
        threads.progress.set((step, self._steps))
        draws = [self._again.popleft() for _ in range(min(count, len(self._again)))]
        if (fresh := count - len(draws)) > 0:
            rows = await self._curriculum.choose(step, self._drawn, fresh)
            draws += [self._draw(number, row) for number, row in enumerate(rows, self._drawn)]
            self._drawn += fresh
        tasks = self._runner.start(draws, self._settings) if draws else []
        for task, draw in zip(tasks, draws, strict=True):
            turn = step + len(self._flights) // self._settings.groups
            self._flights[task] = _Flight(draw, min(turn, deadline), deadline)
        for _ in range(FIRST_TICKS):
            await asyncio.sleep(0)

    def _draw(self, number: int, row: Row) -> Draw:
        return Draw(number, row, derive_seed(self._seed, "train", number))
