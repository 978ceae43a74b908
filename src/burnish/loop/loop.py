"""The one loop. A method is a choice of source, credit and loss."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol, TypeVar

from burnish.core.protocols import Credit, Groups_contra, Learner, Source
from burnish.core.records import Metrics
from burnish.runtime.threads import Stop

Groups = TypeVar("Groups")
Samples = TypeVar("Samples")


class Record(Protocol[Groups_contra]):
    def run(self, steps: range) -> AbstractAsyncContextManager[None]: ...

    def phase(self, name: str) -> AbstractContextManager[None]: ...

    async def step(self, step: int, groups: Groups_contra, stats: Metrics) -> bool:
        """True ends the run."""


async def fit(
    source: Source[Groups],
    credit: Credit[Groups, Samples],
    learner: Learner[Samples],
    record: Record[Groups],
    steps: range,
    stop: Stop,
) -> None:
    await stop.race(source.publish(learner, steps.start))
    async with record.run(steps):
        for step in steps:
            with record.phase("sampling"):
                groups = await stop.race(source.take(step))
            with record.phase("credit"):
                samples = await credit(groups, learner.score)
            with record.phase("learning"):
                stats = await learner.step(samples)
            with record.phase("publishing"):
                await source.publish(learner, step + 1)
            if await record.step(step + 1, groups, stats):
                break
