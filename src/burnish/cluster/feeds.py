"""This module holds both ends of a replica that gets its weights from the learners, and cannot fetch them itself.

A process that has replaced a dead one holds its requests until it is supplied. That is at once if the learner still
has the weights that were last published, and otherwise when it publishes the next.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod

from burnish.cluster.remote import Remote
from burnish.cluster.rollouts import Replica
from burnish.core.errors import BurnishError
from burnish.core.protocols import Sampler, Weights
from burnish.core.records import Call, Request


class Fed:
    """A Fed lives in a replica's process. Unless its sampler `has_weights` already, requests wait until it has."""

    def __init__(self, sampler: Sampler, has_weights: bool) -> None:
        self._sampler, self._announced, self._ready = sampler, False, asyncio.Event()
        self._never = asyncio.Event()
        self._error: Exception | None = None
        if has_weights:
            self._ready.set()

    async def sample(self, request: Request) -> Call:
        await self._ready.wait()
        if self._error is not None:
            raise self._error
        return await self._sampler.sample(request)

    async def announce(self) -> None:
        """Return only once in a process. Ray repeats an open call in a new one, so the caller hears of each restart."""
        if self._announced:
            await self._never.wait()
        self._announced = True

    async def fail(self, error: Exception) -> None:
        """Have the requests that wait for weights raise an error, since none will come."""
        self._release_requests(error)

    def _release_requests(self, error: Exception | None = None) -> None:
        self._error = error
        self._ready.set()


class Feed(Replica, ABC):
    """A Feed is the main process's handle to a replica, and keeps it supplied with the weights that were published."""

    def __init__(self, remote: Remote) -> None:
        super().__init__(remote)
        self._lock = asyncio.Lock()
        self._published: tuple[Weights, int] | None = None  # None while the learner may be changing its weights
        self._watcher: asyncio.Task[None] | None = None

    async def update_weights(self, weights: Weights, version: int) -> None:
        async with self._lock:
            self._published = weights, version
            await self._supply(weights, version)
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())

    async def sleep(self) -> None:
        async with self._lock:
            self._published = None
        await super().sleep()

    @abstractmethod
    async def _supply(self, weights: Weights, version: int) -> None:
        """Bring the replica up to these weights, unless it has them."""

    async def _watch(self) -> None:
        """Supply each process that replaces a dead one. If none does, the calls to sample report that."""
        with contextlib.suppress(BurnishError):
            while True:
                await self.remote.call("announce")
                async with self._lock:
                    try:
                        if self._published is not None:
                            await self._supply(*self._published)
                    except Exception as error:
                        await self.remote.call("fail", error)
