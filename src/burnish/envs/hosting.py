"""Where an environment's own code runs, and how much of it at once.

An episode's sync calls share one daemon thread, which blocks on a queue until the episode is closed. A call waits for
a slot, and the slot is freed by the call's real end: a thread cannot be cancelled, so that may be after its episode's.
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
TRIAL_SECONDS = 2.0


class Overrun(BurnishError):
    """A call into an environment took too long, which is not the policy's doing."""


class Slots:
    """A first-come semaphore that any thread may release, and that outlives an event loop."""

    def __init__(self, count: float) -> None:
        self._free, self._freed, self._lock = count, 0, threading.Lock()
        self._tickets: deque[Future[None]] = deque()

    async def take(self, patience: float | None) -> None:
        """A long queue is no fault, but one that stands still for `patience` seconds is."""
        ticket: Future[None] = Future()
        self._tickets.append(ticket)
        self._hand_out(0)
        try:
            while not ticket.done():
                freed = self._freed
                await asyncio.wait([asyncio.wrap_future(ticket)], timeout=patience)
                if freed == self._freed and not ticket.done():
                    raise Overrun(
                        "Calls that have overrun env.max_call_seconds still run, and leave no room for another. "
                        "Make the environment's calls end, or allow more."
                    )
        except BaseException:
            if not ticket.cancel():
                self.give_back()
            raise

    def give_back(self) -> None:
        self._hand_out(1)

    def _hand_out(self, returned: int) -> None:
        with self._lock:
            self._free, self._freed = self._free + returned, self._freed + returned
            while self._free and self._tickets:
                if (ticket := self._tickets.popleft()).set_running_or_notify_cancel():
                    self._free -= 1
                    ticket.set_result(None)


class Generators:
    """One episode's state of the global generators of `random` and NumPy."""

    turn = Slots(1)  # only one state can be in place

    def __init__(self, seed: int) -> None:
        self._seed = derive_seed(seed, "global") % 2**32  # not the seed itself, so that reseeding counts as a use
        self._state: tuple[Any, Any] | None = None
        self._before: tuple[Any, Any] | None = None  # during a call
        self.used = False

    def in_use(self) -> bool:
        """Whether any call so far, even one that still runs, has drawn from them or seeded them."""
        before, now = self._before, _state()
        return self.used or bool(before and (before[0] != now[0] or not all(map(np.array_equal, before[1], now[1]))))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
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
    """What the episodes of one environment share."""

    def __init__(self, concurrency: int | None, seconds: float | None, global_random: bool | None) -> None:
        self.slots, self.seconds = Slots(concurrency or float("inf")), seconds
        self.global_random, self.trial = global_random, Slots(1)
        self.tried: Generators | None = None  # those of the episode on trial


class Host:
    """One episode's environment."""

    def __init__(
        self, limits: CallLimits, seed: int, queueing: Callable[[], Any] = contextlib.nullcontext, hurried: bool = False
    ) -> None:
        """Its waits for a turn are within `queueing`. It is `hurried` if it may have to stand in for a stalled one."""
        self.env: Any = None
        self._queueing, self._hurried = queueing, hurried
        self._limits, self._generators = limits, Generators(seed)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._latest: Future[Any] | None = None

    @contextlib.asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Until it is known whether building and resetting use the global generators, one episode starts at a time."""
        limits = self._limits
        if limits.global_random is None and await self._take_trial():
            try:
                if limits.global_random is None:
                    limits.tried = self._generators
                    yield
                    limits.global_random = self._generators.used
                    if limits.global_random:
                        log.info("The environment uses the global random generators, so its calls take turns.")
                    return
            finally:
                limits.trial.give_back()
        yield

    async def _take_trial(self) -> bool:
        """False if the episode on trial has stalled with no use of the generators, and so is taken to need none."""
        limits = self._limits
        with self._queueing():
            if self._hurried:
                with contextlib.suppress(Overrun):
                    await limits.trial.take(TRIAL_SECONDS)
                    return True
                if limits.global_random is False or not (limits.tried is None or limits.tried.in_use()):
                    limits.global_random = False
                    return False
            await limits.trial.take(limits.seconds and 2 * limits.seconds)
            return True

    async def build(self, make: Callable[[], Any]) -> None:
        if inspect.iscoroutinefunction(make):
            self.env = await self.call("construction", make)
        else:  # kept by the thread, so that one which is finished after a cancellation is still closed
            await self.call("construction", lambda: setattr(self, "env", make()))
            if inspect.isawaitable(self.env):
                self.env = await self.call("construction", partial(_awaited, self.env))

    async def call(self, what: str, function: Callable[[], Any]) -> Any:
        limits = self._limits
        isolated = limits.global_random is not False
        slots = Generators.turn if isolated else limits.slots
        surround = self._generators.in_place if isolated else contextlib.nullcontext
        with self._queueing():
            await slots.take(limits.seconds)
        try:
            async with asyncio.timeout(limits.seconds) as limit:
                if inspect.iscoroutinefunction(function):
                    with contextlib.ExitStack() as stack:
                        stack.callback(slots.give_back)
                        stack.enter_context(surround())
                        return await function()
                job = self._submit(partial(_within, surround, function))
                job.add_done_callback(lambda _: slots.give_back())
                result = await asyncio.wrap_future(job)
        except TimeoutError:
            if not limit.expired():
                raise
            raise Overrun(
                f"The environment's {what} took over {limits.seconds:g} s. Speed it up, or raise env.max_call_seconds."
            ) from None
        return await self.call(what, partial(_awaited, result)) if inspect.isawaitable(result) else result

    async def close(self) -> None:
        """If a call still runs, its thread closes the environment after it, and nothing waits for that."""
        running = self._latest is not None and not self._latest.done()
        try:
            async with asyncio.timeout(self._limits.seconds):
                if running:
                    self._submit(self._close_late)
                elif inspect.iscoroutinefunction(close := getattr(self.env, "close", None)):
                    await close()
                elif close is not None:  # a cancellation takes the second job, and leaves the first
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


def _within(surround: Callable[[], Any], function: Callable[[], Any]) -> Any:
    with surround():
        return function()


async def _awaited(awaitable: Any) -> Any:
    return await awaitable
