"""The sampler that lives in the training process.

`sample` waits on a future. One driver task, alive while any request is open, runs the engine a token at a time on the
compute thread and releases each future as its reply ends; if the engine fails, it fails them all. A cancelled
request stays open until the driver has told the engine.
"""

import asyncio
from dataclasses import replace

from burnish.core.protocols import Weights
from burnish.core.records import Call, Request
from burnish.core.threads import Compute
from burnish.samplers.engine import Engine


class EmbeddedSampler:
    def __init__(self, engine: Engine, compute: Compute) -> None:
        self._engine, self._compute = engine, compute
        self._arrived: list[Request] = []
        self._open: dict[Request, asyncio.Future[Call]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, request: Request) -> Call:
        request = replace(request)  # a retry of a cancelled request must not be taken for it
        future = self._open[request] = asyncio.get_running_loop().create_future()
        self._arrived.append(request)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await future

    async def load(self, weights: Weights, version: int) -> None:
        await self._compute(self._engine.load, weights, version)

    async def rest(self) -> None:
        await self._compute(self._engine.cancel, self._cancelled())  # the driver's turn may come after the learner's
        await self._compute(self._engine.rest)

    def _cancelled(self) -> set[Request]:
        return {request for request, future in self._open.items() if future.cancelled()}

    async def _drive(self) -> None:
        try:
            while self._open:
                arrived, self._arrived = self._arrived, []
                cancelled = self._cancelled()
                ended = await self._compute(self._engine.step, arrived, cancelled)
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
