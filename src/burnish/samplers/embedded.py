"""The sampler that lives in the training process.

`sample` waits on a future. One driver task, alive while any request is open, runs the engine a token at a time on the
compute thread and releases each future as its reply ends; if the engine fails, it fails them all. A cancelled
request stays open until the driver has told the engine. From `rest` to `load` the driver waits, so no token is drawn
from weights that are between two versions.
"""

import asyncio
from dataclasses import replace

from burnish.core.protocols import Weights
from burnish.core.records import Call, Request
from burnish.kernels.fp8 import Rounded
from burnish.runtime.threads import Compute
from burnish.samplers.engine import Engine

TAIL = 0.25  # of a turn's requests
POLL_SECONDS = 0.005


class EmbeddedSampler:
    def __init__(self, engine: Engine, compute: Compute, takes_turns: bool = True, fp8: str = "off") -> None:
        """It `takes_turns` with a learner that has the same device, or the very same weights."""
        self.engine, self._compute, self._takes_turns, self._fp8 = engine, compute, takes_turns, fp8
        self._asked = 0  # in this turn
        self._awake = asyncio.Event()
        self._awake.set()
        self._arrived: list[Request] = []
        self._open: dict[Request, asyncio.Future[Call]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Call:
        request = replace(request)  # a retry of a cancelled request must not be taken for it
        future = self._open[request] = asyncio.get_running_loop().create_future()
        self._arrived.append(request)
        self._asked += 1
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await future

    async def update_weights(self, weights: Weights, version: int) -> None:
        await self._compute(
            self.engine.update_weights, weights if self._fp8 == "off" else Rounded(weights, self._fp8), version
        )
        self._awake.set()

    async def sleep(self) -> None:
        if self._takes_turns:
            # Its turn lasts while the batch is full. Only the slowest replies are kept for the next one.
            while len(self._open) - len(self._cancelled()) > TAIL * self._asked:
                await asyncio.sleep(POLL_SECONDS)
            self._asked = len(self._open)
            self._awake.clear()
            await self._compute(self.engine.cancel, self._cancelled())
            await self._compute(self.engine.vacate)

    async def forget(self) -> None:
        """Empty the cache, on which the last digits of later replies would depend."""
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
            for future in self._open.values():  # if the driver itself was cancelled
                future.cancel()
            self._open.clear()
            self._arrived.clear()
