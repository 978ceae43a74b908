"""Blocking work that a coroutine hands to a thread, and waits for."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from burnish.core.clocks import is_timed, queueing

T = TypeVar("T")


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C. It is the calling thread's own, not the outcome of the job that it cuts short."""


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Do the work and give the future its result or its exception, unless the future has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Abandoned:
            raise
        except StopIteration as error:  # an asyncio future refuses this one, and would wait for ever
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)


class Job(Generic[T]):
    """Work that waits in a queue until a thread runs it."""

    def __init__(self, work: Callable[[], T], name: str = "") -> None:
        self.work, self.name = work, name
        self.future: Future[T] = Future()
        self.when_cancelled: Callable[[], None] = lambda: None  # called if that comes after the work has begun
        self._begun: Future[None] = Future()

    def run(self) -> None:
        """Do the work on this thread."""
        settle(self._begun, lambda: None)
        settle(self.future, self.work)

    async def outcome(self) -> T:
        """Wait for the result. The task's clocks stand still until the work begins."""
        try:
            if is_timed():
                with queueing():
                    await asyncio.wrap_future(self._begun)
            return await asyncio.wrap_future(self.future)
        finally:
            if not (self.future.done() or self.future.cancel()):
                self.when_cancelled()


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Call a function in a new daemon thread, so that one which hangs cannot keep the process alive."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, partial(function, *args)), daemon=True).start()
    return await asyncio.wrap_future(future)
