"""An engine that a replica drives can take a broadcast from the learners, whom only the main process may call.

So the replica's `Relay` queues each call that the broadcast makes of the learners, and waits. Its `EngineFeed` in the
main process makes the call and sends back the result. The weights themselves go from a learner to the engine.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from typing import Any

from burnish.cluster.feeds import Fed, Feed
from burnish.cluster.remote import Remote
from burnish.core.errors import BurnishError
from burnish.core.protocols import Sampler, Weights
from burnish.samplers.holders import Holders

Ask = tuple[str, str, tuple[Any, ...]]  # a name for the call, the method of `Holders`, and its arguments


class Relay(Fed):
    """A Relay lives in a replica's process, where it stands for the `Holders` of the weights."""

    def __init__(self, open_engines: Callable[[Holders], Sampler]) -> None:
        super().__init__(open_engines(self), has_weights=False)
        self._asks, self._answers = asyncio.Queue[Ask](), dict[str, asyncio.Future[Any]]()
        self._holds: int | None = None

    async def update_weights(self, version: int) -> None:
        if version != self._holds:
            await self._sampler.update_weights({}, version)
            self._holds = version
            self._release_requests()

    async def sleep(self) -> None:
        self._holds = None
        await self._sampler.sleep()

    async def next_ask(self) -> Ask:
        return await self._asks.get()

    async def answer(self, name: str, value: Any, error: Exception | None) -> None:
        if (future := self._answers.pop(name, None)) is not None and not future.done():
            future.set_result(value) if error is None else future.set_exception(error)

    async def each(self, method: str, *args: Any) -> list[Any]:
        return await self._ask("each", method, *args)

    async def one(self, rank: int, method: str, *args: Any) -> Any:
        return await self._ask("one", rank, method, *args)

    async def _ask(self, method: str, *args: Any) -> Any:
        future = self._answers[name := uuid.uuid4().hex] = asyncio.get_running_loop().create_future()
        self._asks.put_nowait((name, method, args))
        return await future


class EngineFeed(Feed):
    """An EngineFeed has a replica update its engines, and makes the calls that the replica asks for."""

    _holders: Holders

    def __init__(self, remote: Remote, holders_of: Callable[[Weights], Holders]) -> None:
        super().__init__(remote)
        self._holders_of = holders_of
        self._server: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[None]] = set()

    async def _supply(self, weights: Weights, version: int) -> None:
        self._holders = self._holders_of(weights)
        if self._server is None or self._server.done():  # It goes on, since an engine may restart at any time.
            self._server = asyncio.create_task(self._serve())
        await self.remote.call("update_weights", version)

    async def _serve(self) -> None:
        with contextlib.suppress(BurnishError):  # If the replica is gone for good, the other calls report that.
            while True:
                self._calls.add(call := asyncio.create_task(self._call(*await self.remote.call("next_ask"))))
                call.add_done_callback(self._calls.discard)

    async def _call(self, name: str, method: str, args: tuple[Any, ...]) -> None:
        answer: tuple[Any, Exception | None]
        try:
            answer = await getattr(self._holders, method)(*args), None
        except Exception as error:
            answer = None, error
        with contextlib.suppress(BurnishError):
            await self.remote.call("answer", name, *answer)
