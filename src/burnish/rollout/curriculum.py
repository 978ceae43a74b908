"""A user's function chooses the next tasks. What it has seen, and what it keeps, are part of each checkpoint."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from statistics import fmean
from typing import Any, SupportsIndex

from burnish.core.errors import BurnishError, first_line
from burnish.core.plain import as_list, survives_json
from burnish.core.protocols import State
from burnish.core.records import Group, Task
from burnish.core.seeds import derive_seed
from burnish.data.tasks import Order, Row, Tasks
from burnish.runtime.threads import call_user

REMEMBERED = 8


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
