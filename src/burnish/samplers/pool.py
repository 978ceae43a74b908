"""A `Pool` spreads requests over several samplers, and can check them before they are used."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from burnish.core.errors import Stalled
from burnish.core.protocols import Sampler, Weights
from burnish.core.records import Call, Request


@dataclass(eq=False)
class Pool:
    """A Pool makes one sampler of several. A group's requests go to one member, which prefills their prompt once."""

    members: Sequence[Sampler]
    hand_over: Callable[[Weights, int], Awaitable[Weights]] | None = None
    stall_minutes: float | None = None
    check: Callable[[], Awaitable[None]] | None = None  # run once, when the first weights have been loaded

    async def sample(self, request: Request) -> Call:
        return await self.members[request.group % len(self.members)].sample(request)

    async def update_weights(self, weights: Weights, version: int) -> None:
        handed = weights if self.hand_over is None else await self.hand_over(weights, version)
        updates = [member.update_weights(handed, version) for member in self.members]
        await self._wait_for_all("load the new weights", updates)
        check, self.check = self.check, None
        if check is not None:
            await check()

    async def sleep(self) -> None:
        await self._wait_for_all("sleep", [member.sleep() for member in self.members])

    async def _wait_for_all(self, what: str, calls: Sequence[Awaitable[None]]) -> None:
        tasks = list(map(asyncio.ensure_future, calls))
        seconds = None if self.stall_minutes is None else 60 * self.stall_minutes
        try:
            done, late = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
            await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()
        if late:
            raise Stalled(
                f"The learner has waited {self.stall_minutes:g} minutes for sampler {min(map(tasks.index, late))} to "
                f"{what}. Look at that process, or raise rollout.stall_minutes."
            )
