"""This module supplies the training loop with live rollouts.

`RolloutSource.take` returns one step's groups. A `Curriculum` chooses their tasks, and a `Runner` rolls them out. With
dynamic sampling, `fill_batch` asks for more groups until enough of them have rewards that differ.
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

REWARD_HISTORY = 8  # the number of each task's latest groups whose mean rewards a curriculum is shown
STARTUP_TICKS = 16  # turns of the event loop that let new episodes reach the sampler, even if the step need not wait


async def fill_batch(roll_out: Callable[[int], Awaitable[list[Group]]], settings: RolloutSettings) -> list[Group]:
    """Roll out groups until a batch of them is worth training on. Return them all, with the others marked discarded."""
    groups: list[Group] = []
    kept = 0
    for _ in range(settings.max_rounds):
        # Ask for as many groups as should fill the batch at the rate seen so far, but for no more than one batch.
        expected = math.ceil((settings.groups - kept) * len(groups) / kept) if kept else settings.groups
        for group in await roll_out(min(expected, settings.groups)):
            groups.append(group)
            if cause := discard_cause(group, settings):
                group.discard(cause)
            elif kept == settings.groups:
                group.discard("surplus")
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


def discard_cause(group: Group, settings: RolloutSettings) -> str | None:
    if group.constant:
        return "constant"
    low, high = settings.keep_mean_between or (-math.inf, math.inf)
    return None if low < fmean(episode.reward or 0.0 for episode in group.scored) < high else "mean"


@dataclass
class Progress:
    """Progress is the state of training that a curriculum function is given."""

    tasks: Mapping[int, Task]
    """This holds every training task, by its id."""
    draw: Callable[[], int]
    """Calling this returns the id of the next task in the usual order."""
    step: int = 0
    """This is the number of steps taken so far."""
    rewards: dict[int, list[float]] = field(default_factory=dict)
    """For each task that has been rolled out, this lists the mean rewards of its last eight groups, oldest first."""
    state: dict[str, Any] = field(default_factory=dict)
    """The curriculum may keep JSON data in this dict, which is saved in checkpoints."""
    random: Random = field(default_factory=Random)
    """This generator is seeded from the run's seed and the number of tasks drawn so far."""


class _TasksById(Mapping[int, Task]):
    def __init__(self, sets: Sequence[Tasks]) -> None:
        self._sets = sets

    def row(self, id_: Any) -> Row:
        if isinstance(id_, SupportsIndex):
            for tasks in self._sets:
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
    """A Curriculum chooses the tasks to roll out: by the user's function if there is one, and otherwise by `order`."""

    def __init__(self, order: Order, seed: int, function: Callable[..., Any] | None = None) -> None:
        self._order, self._seed, self._function, self.tasks = order, seed, function, _TasksById(order.sets)
        self._progress = Progress(self.tasks, lambda: order.next().id)

    async def choose(self, step: int, drawn: int, count: int) -> list[Row]:
        """Return the next `count` tasks. `drawn` is the number of tasks that the run has drawn so far."""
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
            return list(map(self.tasks.row, ids))
        except KeyError as error:
            raise BurnishError(
                f"curriculum chose {error.args[0]!r:.60}, which is not the id of a training task. "
                "Choose among the keys of progress.tasks."
            ) from None

    def observe(self, groups: Sequence[Group]) -> None:
        """Record the groups' mean rewards for the user's function to read."""
        if self._function is None:
            return
        for group in groups:
            if group.scored:
                past = self._progress.rewards.get(group.task_id, [])
                mean = fmean(episode.reward or 0.0 for episode in group.scored)
                self._progress.rewards[group.task_id] = [*past, mean][-REWARD_HISTORY:]

    def state_dict(self) -> State:
        progress = {"rewards": list(self._progress.rewards.items()), "state": json.dumps(self._progress.state)}
        return self._order.state_dict() | progress

    def load_state_dict(self, state: State) -> None:
        self._order.load_state_dict(state)
        self._progress.rewards, self._progress.state = dict(state["rewards"]), json.loads(state["state"])


@dataclass(frozen=True)
class _PendingGroup:
    draw: Draw
    expected_step: int  # the step that would take the group if all groups finished in order
    deadline: int  # the last step that may train on the group


@dataclass(eq=False)
class RolloutSource:
    """A RolloutSource keeps groups in flight, hands finished ones to the loop, and sends new weights to the sampler.

    A group that starts during step s must be trained by step s + max_lag. The source therefore keeps up to
    (max_lag + 1) * groups in flight, and a step takes the oldest finished ones. A step waits for an unfinished group
    only if the steps before that group's deadline have no room for it and all the older groups. At lag 0, a step waits
    for every group.
    """

    runner: Runner
    sampler: Sampler
    check_batch: BatchCheck
    curriculum: Curriculum
    settings: RolloutSettings
    seed: int
    steps: int
    _drawn: int = 0
    _pending: dict[asyncio.Task[Group], _PendingGroup] = field(default_factory=dict)  # oldest first
    _to_restart: deque[Draw] = field(default_factory=deque)  # draws in flight when the loaded checkpoint was saved

    @property
    def in_flight(self) -> int:
        return len(self._pending)

    async def take(self, step: int) -> list[Group]:
        """Return the step's groups, and put the sampler to sleep so that the learner can use the device."""
        with cancelled_on_error(self._pending), collecting_seldom():
            if self.settings.dynamic:
                groups = await fill_batch(partial(self._roll_out, step), self.settings)
            else:
                groups = await self._roll_out(step, self.settings.groups)
            if not any(call.trained for group in groups for episode in group.scored for call in episode.calls):
                raise BurnishError(
                    f"Step {step + 1} has nothing to train, because no scored episode has a reply that carries a "
                    "loss. Make env `await chat.ask(...)` on a chat that is not untrained."
                )
        await self.sampler.sleep()
        return groups

    async def publish(self, learner: Learner[Any], version: int) -> None:
        await self.sampler.update_weights(learner.weights(), version)

    def state_dict(self) -> State:
        unfinished = [*(pending.draw for pending in self._pending.values()), *self._to_restart]
        in_flight = [[draw.number, draw.row.id] for draw in unfinished]
        return {"drawn": self._drawn, "in_flight": in_flight, **self.curriculum.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._drawn, self.check_batch.resumed = state["drawn"], True
        rows = ((number, self.curriculum.tasks.row(id_)) for number, id_ in state["in_flight"])
        self._to_restart = deque(training_draw(self.seed, number, row) for number, row in rows)
        self.curriculum.load_state_dict(state)

    async def _roll_out(self, step: int, count: int) -> list[Group]:
        """Start groups for this step and those within `max_lag` of it, and return `count` finished groups."""
        settings = self.settings
        ahead = min(settings.max_lag, self.steps - step - 1)  # Start nothing that no step would train on.
        await self._start(step, ahead * settings.groups + count - len(self._pending), step + ahead)
        while True:
            finished = [task for task in self._pending if task.done()]
            unfinished = [task for task in self._pending if not task.done()]
            # Failing is quick, so a failed group waits for its own step. Otherwise failures could fill a whole step.
            finished = [task for task in finished if task.result().scored or self._pending[task].expected_step <= step]
            if not unfinished and not self._can_take(finished, count, step):
                finished = list(self._pending)
            if self._can_take(finished, count, step):
                break
            await wait_for_one(self.runner, unfinished, f"Step {step + 1}", settings.stall_minutes)
        groups = [task.result() for task in finished[:count]]
        for task in finished[:count]:
            del self._pending[task]
        self.check_batch(groups, f"step {step + 1}")
        self.curriculum.observe(groups)
        return groups

    def _can_take(self, finished: list[asyncio.Task[Group]], count: int, step: int) -> bool:
        """Return whether the step can take `count` finished groups and leave none that would miss its deadline."""
        taken = set(finished[:count])
        deadlines = [pending.deadline for task, pending in self._pending.items() if task not in taken]
        in_time = (step + 1 + index // self.settings.groups <= deadline for index, deadline in enumerate(deadlines))
        return len(taken) == count and all(in_time)

    async def _start(self, step: int, count: int, deadline: int) -> None:
        """Start `count` groups, beginning with any that were in flight at the checkpoint."""
        threads.progress.set((step, self.steps))
        draws = [self._to_restart.popleft() for _ in range(min(count, len(self._to_restart)))]
        if (fresh := count - len(draws)) > 0:
            rows = await self.curriculum.choose(step, self._drawn, fresh)
            draws += [training_draw(self.seed, number, row) for number, row in enumerate(rows, self._drawn)]
            self._drawn += fresh
        tasks = self.runner.start(draws, self.settings) if draws else []
        for task, draw in zip(tasks, draws, strict=True):
            expected_step = step + len(self._pending) // self.settings.groups
            self._pending[task] = _PendingGroup(draw, min(expected_step, deadline), deadline)
        for _ in range(STARTUP_TICKS):
            await asyncio.sleep(0)


def training_draw(seed: int, number: int, row: Row) -> Draw:
    """Return a run's draw of this number. Its seed depends on nothing but that number and the run's seed."""
    return Draw(number, row, derive_seed(seed, "train", number))
