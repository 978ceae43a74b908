"""The embedded sampler runs burnish's own `Engine` in the training process.

`sample` waits on a future. One driver task, alive while any request is open, steps the engine on the compute thread
and resolves each future as its reply ends; if the engine fails, the driver fails them all. A cancelled request stays
open until the driver has told the engine. The driver waits from `sleep` to `update_weights`, so that no token is drawn
from weights that are between two versions.
"""

import asyncio
from dataclasses import replace

from burnish.core.protocols import Weights
from burnish.core.records import Call, Request
from burnish.kernels.fp8 import Rounded
from burnish.runtime.threads import Compute
from burnish.samplers.engine import Engine

TAIL = 0.25  # The sampler goes to sleep once at most this fraction of its requests is still open.
POLL_SECONDS = 0.005


class EmbeddedSampler:
    """This sampler drives an `Engine`. It `takes_turns` with a learner that shares its device or its weights."""

    def __init__(self, engine: Engine, compute: Compute, takes_turns: bool = True, fp8: str = "off") -> None:
        self.engine, self._compute, self._takes_turns, self._fp8 = engine, compute, takes_turns, fp8
        self._requests = 0  # the count since the last sleep, with those that were still open then
        self._awake = asyncio.Event()
        self._awake.set()
        self._arrived: list[Request] = []
        self._open: dict[Request, asyncio.Future[Call]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Call:
        request = replace(request)  # The copy tells a retry from the cancelled request that it repeats.
        future = self._open[request] = asyncio.get_running_loop().create_future()
        self._arrived.append(request)
        self._requests += 1
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await future

    async def update_weights(self, weights: Weights, version: int) -> None:
        rounded = weights if self._fp8 == "off" else Rounded(weights, self._fp8)
        await self._compute(self.engine.update_weights, rounded, version)
        self._awake.set()

    async def sleep(self) -> None:
        if self._takes_turns:
            # Sampling goes on while the batch is well filled. Only the slowest replies wait for the new weights.
            while len(self._open) - len(self._cancelled()) > TAIL * self._requests:
                await asyncio.sleep(POLL_SECONDS)
            self._requests = len(self._open)
            self._awake.clear()
            await self._compute(self.engine.cancel, self._cancelled())
            await self._compute(self.engine.vacate)

    async def forget(self) -> None:
        """Empty the key-value cache, whose contents would change the last digits of later log-probabilities."""
        await self._compute(self.engine.sleep)

    def _cancelled(self) -> set[Request]:
        return {request for request, future in self._open.items() if future.cancelled()}

    async def _drive(self) -> None:
        try:
            while self._open and await self._awake.wait():
                arrived, self._arrived = self._arrived, []
                cancelled = self._cancelled()
                ended = await self._compute(self.engine.step, arrived, cancelled)
                for request in (*cancelled, *ended):
                    future = self._open.pop(request)
                    if not future.cancelled():
                        future.set_result(ended[request])
        except Exception as error:
            for future in self._open.values():
                if not future.done():
                    future.set_exception(error)
        finally:
            for future in self._open.values():  # Some are still pending if the driver itself was cancelled.
                future.cancel()
            self._open.clear()
            self._arrived.clear()
