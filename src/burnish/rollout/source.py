"""Live rollouts, as the loop's source.

A group that starts during step s must be trained by step s + max_lag. So the source keeps up to (max_lag + 1) * groups
in flight and hands over the oldest finished ones, and a step blocks on an unfinished group only if the steps left
before that group's deadline could not take it and all that are as old. At lag 0 that is every group.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

from burnish.core.errors import BurnishError
from burnish.core.protocols import Learner, Sampler, State
from burnish.core.records import Group
from burnish.core.seeds import derive_seed
from burnish.core.settings import RolloutSettings
from burnish.data.tasks import Row
from burnish.rollout.curriculum import Curriculum
from burnish.rollout.dynamic import fill_batch
from burnish.rollout.faults import BatchCheck
from burnish.rollout.players import Draw, Players, cancelled_on_error, wait_for_one
from burnish.runtime import threads
from burnish.runtime.system import collecting_seldom

FIRST_TICKS = 16  # of the event loop, in which new episodes reach the sampler even if the step has no need to wait


@dataclass(frozen=True)
class _Flight:
    draw: Draw
    turn: int  # the step that would take it if all finished in order
    deadline: int  # the last step that may train it


class RolloutSource:
    def __init__(
        self,
        players: Players,
        sampler: Sampler,
        check_batch: BatchCheck,
        curriculum: Curriculum,
        settings: RolloutSettings,
        seed: int,
        steps: int,
    ) -> None:
        self._players, self._sampler, self._curriculum = players, sampler, curriculum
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
        await self._sampler.rest()
        return groups

    async def publish(self, learner: Learner[Any], version: int) -> None:
        await self._sampler.load(learner.weights(), version)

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
            await wait_for_one(self._players, unfinished, f"Step {step + 1}", settings.stall_minutes)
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
        tasks = self._players.start(draws, self._settings) if draws else []
        for task, draw in zip(tasks, draws, strict=True):
            turn = step + len(self._flights) // self._settings.groups
            self._flights[task] = _Flight(draw, min(turn, deadline), deadline)
        for _ in range(FIRST_TICKS):
            await asyncio.sleep(0)

    def _draw(self, number: int, row: Row) -> Draw:
        return Draw(number, row, derive_seed(self._seed, "train", number))
