"""Who runs where.

The event loop has a thread of its own, so it makes no difference whether the caller already runs one. The calling
thread does the tensor work, one job at a time: it blocks on a queue, which the loop fills and the loop's end releases.
Keeping that work on the caller's thread keeps it on one OpenMP team and, in a script, on the main malloc arena.
"""

import asyncio
import contextlib
import inspect
import queue
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from burnish.core.errors import Interrupted

T = TypeVar("T")
POLL_SECONDS = 0.1
UNWIND_SECONDS = 2.0
STALL_SECONDS = 3.0
_compute: ContextVar["Compute | None"] = ContextVar("compute", default=None)


class _Abandoned(KeyboardInterrupt):
    """A second Ctrl-C. It is the calling thread's own, not the outcome of the job that it cuts short."""


def settle(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except _Abandoned:
            raise
        except StopIteration as error:  # an asyncio future refuses this one, and would wait for ever
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)


class Compute:
    """Lets coroutines hand work to the thread that called `run`."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._abandoned = False

    async def __call__(self, function: Callable[..., T], *args: Any) -> T:
        if self._abandoned:
            raise asyncio.CancelledError
        future: Future[T] = Future()
        self._jobs.put(partial(settle, future, partial(function, *args)))
        return await asyncio.wrap_future(future)

    def run(self, main: Coroutine[Any, Any, T], when_stalled: Callable[[], None] = lambda: None) -> T:
        """Run a coroutine to its end, doing its jobs meanwhile.

        A user's async function may block the loop. `when_stalled` is then polled, and may raise to give up.
        """
        outcome: Future[T] = Future()
        outcome.add_done_callback(lambda _: self._jobs.put(None))
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=settle, args=(outcome, partial(_run_on, loop, main, self)), daemon=True)
        thread.start()
        pulse = _Pulse(loop)
        try:
            while self._do_next_job():
                if self._jobs.empty() and pulse.stalled():
                    when_stalled()
        except BaseException:
            # No job will be done any more, so whatever waits for one must unwind, and give the terminal back.
            self._abandoned = True
            with contextlib.suppress(RuntimeError):  # the loop has closed by itself
                loop.call_soon_threadsafe(_cancel_all)
            thread.join(UNWIND_SECONDS)
            raise
        return outcome.result()

    def serve(self) -> None:
        """Do jobs for ever, for an event loop that another thread already runs."""
        while self._do_next_job():
            pass

    def adopt(self) -> None:
        """Have `on_main_thread` use this one, in the task that calls."""
        _compute.set(self)

    def _do_next_job(self) -> bool:
        try:
            job = self._jobs.get(timeout=POLL_SECONDS)  # a signal that lands on another thread does not end the wait
        except queue.Empty:
            return True
        if job is not None:
            job()
        return job is not None


class _Pulse:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._asked = loop, 0.0
        self._answered = threading.Event()
        self._answered.set()

    def stalled(self) -> bool:
        waited = time.monotonic() - self._asked
        if self._answered.is_set() and waited > POLL_SECONDS:
            self._answered.clear()
            self._asked, waited = time.monotonic(), 0
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._answered.set)
        return waited > STALL_SECONDS and not self._answered.is_set()


def _run_on(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, T], compute: Compute) -> T:
    compute.adopt()
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main)


def _cancel_all() -> None:
    for task in asyncio.all_tasks():
        task.cancel()


async def on_main_thread(function: Callable[..., T], *args: Any) -> T:
    """Within a run, between two of its pieces of tensor work; outside one, here and now."""
    compute = _compute.get()
    return function(*args) if compute is None else await compute(function, *args)


async def call_user(function: Callable[..., Any], *args: Any) -> Any:
    """Await a user's function. A sync one gets a daemon thread, so one that hangs cannot keep the process alive."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    future: Future[Any] = Future()
    threading.Thread(target=settle, args=(future, partial(function, *args)), daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


class Stop:
    """A request to end the run, which any thread can see."""

    def __init__(self) -> None:
        self.signal: int | None = None

    def check(self) -> None:
        if self.signal is not None:
            raise Interrupted

    async def race(self, work: Awaitable[T]) -> T:
        """The result of the work, unless a stop is requested first: that cancels it."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                self.check()
                await asyncio.wait([task], timeout=POLL_SECONDS)
            return task.result()
        finally:
            task.cancel()

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Turn Ctrl-C and SIGTERM into a request, and exit as they would have once it is met.

        A second Ctrl-C does not wait for the save.
        """

        def request(number: int, _frame: object) -> None:
            if self.signal == number == signal.SIGINT:
                raise _Abandoned
            self.signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, request) for number in numbers}
        try:
            with contextlib.suppress(Interrupted, _Abandoned):
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler if handler is not None else signal.SIG_DFL)
        if self.signal is not None:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)
