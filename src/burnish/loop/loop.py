"""The one training loop. A method is a choice of source, credit and loss."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol, TypeVar

from burnish.core.protocols import Credit, Groups_contra, Learner, Source
from burnish.core.records import Metrics
from burnish.runtime.threads import Stop

Groups = TypeVar("Groups")
Samples = TypeVar("Samples")


class Record(Protocol[Groups_contra]):
    """A Record does all that happens around and between steps: logs, evaluations and checkpoints."""

    def run(self, steps: range) -> AbstractAsyncContextManager[None]: ...

    def phase(self, name: str) -> AbstractContextManager[None]: ...

    async def step(self, step: int, groups: Groups_contra, stats: Metrics) -> bool:
        """Record a finished step, and return whether to end the run."""


async def fit(
    source: Source[Groups],
    credit: Credit[Groups, Samples],
    learner: Learner[Samples],
    record: Record[Groups],
    steps: range,
    stop: Stop,
) -> None:
    """Take the steps: get a batch of episodes, assign credit, update the weights, and send them to the sampler.

    Ctrl-C cancels whatever is awaited through `stop.race`.
    """
    await stop.race(source.publish(learner, steps.start))
    async with record.run(steps):
        for step in steps:
            with record.phase("sampling"):
                groups = await stop.race(source.take(step))
            with record.phase("credit"):
                samples = await credit(groups)
            with record.phase("learning"):
                stats = await learner.step(samples)
            with record.phase("publishing"):
                await source.publish(learner, step + 1)
            if await record.step(step + 1, groups, stats):
                break
