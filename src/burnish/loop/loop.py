"""The one loop. A method is a choice of source, credit and loss."""

from typing import TypeVar

from burnish.core.protocols import Credit, Learner, Source
from burnish.core.threads import Stop
from burnish.loop.recorder import Recorder

Groups = TypeVar("Groups")
Samples = TypeVar("Samples")


async def fit(
    source: Source[Groups],
    credit: Credit[Groups, Samples],
    learner: Learner[Samples],
    record: Recorder[Groups],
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
