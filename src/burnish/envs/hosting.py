"""This module decides on which thread an environment's own code runs, and how many of its calls run at once.

An episode's sync calls share one daemon thread, which blocks on a queue until the episode is closed. A call waits for a
slot, and frees it only when the call really ends. A thread cannot be cancelled, so that may be after the episode.
"""

import asyncio
import contextlib
import inspect
import logging
import queue
import random
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from burnish.core.errors import BurnishError, first_line
from burnish.core.seeds import derive_seed
from burnish.runtime.jobs import settle

log = logging.getLogger("burnish")
PROBE_SECONDS = 2.0


class Overrun(BurnishError):
    """Overrun means that a call into an environment took too long, which is not the policy's fault."""


class FairSemaphore:
    """A FairSemaphore serves its waiters in order. Any thread may release it, and it outlives an event loop."""

    def __init__(self, count: float) -> None:
        self._free, self._freed, self._lock = count, 0, threading.Lock()
        self._waiters: deque[Future[None]] = deque()

    async def acquire(self, patience: float | None) -> None:
        """Wait for a slot. A long queue is no fault, but raise Overrun if it stands still for `patience` seconds."""
        waiter: Future[None] = Future()
        self._waiters.append(waiter)
        self._wake_waiters(0)
        try:
            while not waiter.done():
                freed = self._freed
                await asyncio.wait([asyncio.wrap_future(waiter)], timeout=patience)
                if freed == self._freed and not waiter.done():
                    raise Overrun(
                        "Calls that have overrun env.max_call_seconds still run, and leave no room for another. "
                        "Make the environment's calls end, or allow more."
                    )
        except BaseException:
            if not waiter.cancel():
                self.release()
            raise

    def release(self) -> None:
        self._wake_waiters(1)

    def _wake_waiters(self, returned: int) -> None:
        with self._lock:
            self._free, self._freed = self._free + returned, self._freed + returned
            while self._free and self._waiters:
                if (waiter := self._waiters.popleft()).set_running_or_notify_cancel():
                    self._free -= 1
                    waiter.set_result(None)


class GlobalRandomState:
    """A GlobalRandomState is one episode's private state of the global generators of `random` and NumPy."""

    lock = FairSemaphore(1)  # Only one episode's state can be swapped in at a time.

    def __init__(self, seed: int) -> None:
        self._seed = derive_seed(seed, "global") % 2**32  # It differs from `seed`, so reseeding counts as a use.
        self._state: tuple[Any, Any] | None = None
        self._before: tuple[Any, Any] | None = None  # This is set only during a call.
        self.used = False

    def in_use(self) -> bool:
        """Return whether any call so far, even one still running, has drawn from or seeded the global generators."""
        before, now = self._before, _state()
        return self.used or bool(before and (before[0] != now[0] or not all(map(np.array_equal, before[1], now[1]))))

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        outside = _state()
        _restore(self._state or (random.Random(self._seed).getstate(), np.random.RandomState(self._seed).get_state()))
        self._before = _state()
        try:
            yield
        finally:
            self.used, self._before, self._state = self.in_use(), None, _state()
            _restore(outside)


def _state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _restore(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


class CallLimits:
    """CallLimits holds the limits on concurrency and time that all episodes of one environment share."""

    def __init__(self, concurrency: int | None, seconds: float | None, global_random: bool | None) -> None:
        self.slots, self.seconds = FairSemaphore(concurrency or float("inf")), seconds
        self.global_random, self.probe_lock = global_random, FairSemaphore(1)
        self.probed: GlobalRandomState | None = None  # This is the state of the episode that is being probed.


class Host:
    """A Host builds, calls and closes one episode's environment, within the CallLimits."""

    def __init__(
        self, limits: CallLimits, seed: int, queueing: Callable[[], Any] = contextlib.nullcontext, spares: bool = False
    ) -> None:
        # Every wait for a slot happens inside `queueing`. With `spares`, this episode may replace a stalled one.
        self.env: Any = None
        self._queueing, self._has_spares = queueing, spares
        self._limits, self._random_state = limits, GlobalRandomState(seed)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._latest: Future[Any] | None = None

    @contextlib.asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Start one episode at a time, as a probe, until it is known whether starting uses the global generators."""
        limits = self._limits
        if limits.global_random is None and await self._acquire_probe():
            try:
                if limits.global_random is None:
                    limits.probed = self._random_state
                    yield
                    limits.global_random = self._random_state.used
                    if limits.global_random:
                        log.info("The environment uses the global random generators, so its calls take turns.")
                    return
            finally:
                limits.probe_lock.release()
        yield

    async def _acquire_probe(self) -> bool:
        """Wait to be the probe. Return False if a probe stalls without using the generators: assume it needs none."""
        limits = self._limits
        with self._queueing():
            if self._has_spares:
                with contextlib.suppress(Overrun):
                    await limits.probe_lock.acquire(PROBE_SECONDS)
                    return True
                if limits.global_random is False or not (limits.probed is None or limits.probed.in_use()):
                    limits.global_random = False
                    return False
            await limits.probe_lock.acquire(limits.seconds and 2 * limits.seconds)
            return True

    async def build(self, make: Callable[[], Any]) -> None:
        if inspect.iscoroutinefunction(make):
            self.env = await self.call("construction", make)
        else:  # The thread sets self.env, so an environment that is built after a cancellation is still closed.
            await self.call("construction", lambda: setattr(self, "env", make()))
            if inspect.isawaitable(self.env):
                self.env = await self.call("construction", partial(_awaited, self.env))

    async def call(self, what: str, function: Callable[[], Any]) -> Any:
        limits = self._limits
        isolated = limits.global_random is not False
        slots = GlobalRandomState.lock if isolated else limits.slots
        context = self._random_state.swapped_in if isolated else contextlib.nullcontext
        with self._queueing():
            await slots.acquire(limits.seconds)
        try:
            async with asyncio.timeout(limits.seconds) as limit:
                if inspect.iscoroutinefunction(function):
                    with contextlib.ExitStack() as stack:
                        stack.callback(slots.release)
                        stack.enter_context(context())
                        return await function()
                job = self._submit(partial(_within, context, function))
                job.add_done_callback(lambda _: slots.release())
                result = await asyncio.wrap_future(job)
        except TimeoutError:
            if not limit.expired():
                raise
            raise Overrun(
                f"The environment's {what} took over {limits.seconds:g} s. Speed it up, or raise env.max_call_seconds."
            ) from None
        return await self.call(what, partial(_awaited, result)) if inspect.isawaitable(result) else result

    async def close(self) -> None:
        """Close the environment. If a call still runs, its thread does so afterwards, and nothing waits for that."""
        running = self._latest is not None and not self._latest.done()
        try:
            async with asyncio.timeout(self._limits.seconds):
                if running:
                    self._submit(self._close_late)
                elif inspect.iscoroutinefunction(close := getattr(self.env, "close", None)):
                    await close()
                elif close is not None:  # Wait through a second job, so that a cancellation cannot cancel `close`.
                    closing = await asyncio.wrap_future(self._submit(self._submit(close).result))
                    if inspect.isawaitable(closing):
                        await closing
        except Exception as error:
            log.warning("An environment could not be closed: %s. Its episode keeps its score.", first_line(error))
        finally:
            self._jobs.put(None)

    def _close_late(self) -> None:
        if hasattr(self.env, "close") and inspect.isawaitable(closing := self.env.close()):
            asyncio.run(_awaited(closing))

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put(partial(settle, future, function))
        first, self._latest = self._latest is None, future
        if first:
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            job()


def _within(context: Callable[[], Any], function: Callable[[], Any]) -> Any:
    with context():
        return function()


async def _awaited(awaitable: Any) -> Any:
    return await awaitable
