"""Which thread runs the event loop, the tensor work and the user's functions.

The event loop has a thread of its own, so it makes no difference whether the caller already runs one. The calling
thread waits until the loop gives it a job, or ends. There are two kinds of job, and each is done one at a time.

- A user's plain function runs on the calling thread, so signals, thread-bound objects and debuggers work as usual.
- Tensor work runs there too, which keeps it on one OpenMP team and, in a script, on the main malloc arena. Only while
  such functions have held the thread for a while does a helper thread do that work in its place.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import logging
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from burnish.core.errors import BurnishError, Interrupted
from burnish.core.records import Episode
from burnish.runtime.jobs import Abandoned, Job, Workers, settle
from burnish.runtime.main_thread import Affinity, Interrupter, Listener

progress: ContextVar[tuple[int, int]] = ContextVar("progress", default=(0, 1))  # steps taken, and steps in all
logs: ContextVar[dict[str, float]] = ContextVar("logs")  # of the episode in hand
so_far: ContextVar[Callable[[], Episode]] = ContextVar("so_far")  # gives that episode, with its messages until now
log = logging.getLogger("burnish")
T = TypeVar("T")
POLL_SECONDS = 0.1
UNWIND_SECONDS = 2.0
STALL_SECONDS = 3.0
HAND_OVER_SECONDS = 0.05  # of plain functions on end, after which tensor work no longer waits for them
INTERRUPT_SECONDS = 1.0  # that a cancelled function gets to end by itself, and then between two interruptions
INTERRUPTIONS = 30  # after which later calls no longer wait for it; off the main thread, a tenth of that
_OFF_THE_MAIN_THREAD = (
    "Call burnish from the main thread, with cluster.env_workers at 0, and see that no function runs on after its time "
    "limit. Or write the function so that it works on any thread."
)
_compute: ContextVar["Compute | None"] = ContextVar("compute", default=None)
_thread_setups: list[Callable[[], object]] = []


@contextlib.contextmanager
def on_each_tensor_thread(setup: Callable[[], object]) -> Iterator[None]:
    """Have a helper thread call this before it does tensor work, since torch keeps some settings for each thread."""
    _thread_setups.append(setup)
    try:
        yield
    finally:
        _thread_setups.remove(setup)


class _PinnedJob(Job[T]):
    """A _PinnedJob is left by the helper to the calling thread, unless a user's function holds that thread for good."""


class Compute:
    """A Compute lets coroutines hand tensor work and plain functions to the thread that called `run`."""

    def __init__(self) -> None:
        # Set this if episodes go on during an update. From the first plain function on, the helper then does all
        # tensor work, so that no function has to wait for an update to end.
        self.overlaps = False
        self._changed = threading.Condition()  # guards all that follows
        self._tensor_jobs: deque[Job[Any]] = deque()
        self._calls: deque[Job[Any]] = deque()
        self._computing = self._handed_over = self._ended = self._abandoned = False
        self._calling_since: float | None = None  # None while the calling thread has no call to make
        self._stuck: Job[Any] | None = None  # a call that holds the calling thread, and that nothing has ended
        self._helper: threading.Thread | None = None
        self._waits: defaultdict[str, float] = defaultdict(float)
        self._helped_seconds = 0.0
        self._interrupter, self._affinity = Interrupter(), Affinity(_OFF_THE_MAIN_THREAD)
        self._spare = Workers(1, expendable=True)
        self._kept: _LoopThread | None = None

    async def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """Do a piece of tensor work, after all that was asked for before it."""
        job = Job(partial(function, *args))
        self._put(self._tensor_jobs, job)
        return await job.outcome()

    async def on_calling_thread(self, function: Callable[..., T], *args: Any) -> T:
        """Do a piece of work on the calling thread, and never on the helper, at a time when no tensor work runs."""
        job = _PinnedJob(partial(function, *args))
        self._put(self._tensor_jobs, job)
        return await job.outcome()

    async def call_plain(self, work: Callable[[], T], name: str) -> T:
        """Call a user's plain function, after the calls before it. Cancelling this interrupts the function."""
        self._handed_over = self.overlaps
        job = Job(partial(self._affinity.call, name, work), name)
        job.when_cancelled = lambda: threading.Thread(target=self._end_call, args=(job,), daemon=True).start()
        self._put(self._calls, job)
        return await job.outcome()

    def take_waits(self) -> tuple[str, float]:
        """Return the function that most held up other calls, and the seconds lost so, since this was last asked."""
        with self._changed:
            waits, self._waits = self._waits, defaultdict(float)
            lost, self._helped_seconds = sum(waits.values()) - self._helped_seconds, 0.0
        return max(waits, key=waits.__getitem__, default=""), max(lost, 0.0)

    def run(self, main: Coroutine[Any, Any, T], when_stalled: Callable[[], None] = lambda: None) -> T:
        """Run a coroutine to its end on the event loop's thread, and do the jobs that it hands over meanwhile.

        A user's async function may block the loop. `when_stalled` is then polled, and may raise to give up.
        """
        if self._abandoned and self._kept:
            main.close()
            raise BurnishError("An earlier call was abandoned part way. Only save, export and close still work.")
        outcome: Future[T] = Future()
        outcome.add_done_callback(lambda _: self._end())
        thread, self._ended = self._kept or _LoopThread(self), False
        pulse = _Pulse(thread.loop)
        with self._interrupter.installing():
            try:
                thread.start(main, outcome, is_last=not self._kept)
                while not self._ended or self._computing:
                    if not self._do_next_job() and not self._computing and pulse.stalled():
                        when_stalled()
            except BaseException:
                # No job will be done any more, so whatever waits for one must unwind, and give the terminal back.
                self._abandoned = True
                self._end()
                with contextlib.suppress(RuntimeError):  # the loop has closed by itself
                    thread.loop.call_soon_threadsafe(_cancel_all)
                concurrent.futures.wait([outcome], UNWIND_SECONDS)
                raise
            finally:
                if helper := self._helper:
                    helper.join(UNWIND_SECONDS)
        return outcome.result()

    @contextlib.contextmanager
    def keeping_the_loop(self) -> Iterator[None]:
        """Have every `run` in this block use one event loop, since a client or a lock is tied to its first loop."""
        self._kept = _LoopThread(self)
        try:
            yield
        finally:
            if not self._abandoned:
                self.run(_end_other_tasks())
            self._kept.close()
            self._kept = None

    def serve(self) -> None:
        """Do jobs for ever, for an event loop that another thread already runs."""
        while True:
            self._do_next_job()

    def adopt(self) -> None:
        """Have `on_main_thread` and `call_user` use this one, in the task that calls."""
        _compute.set(self)

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            if self._abandoned or not self._kept:  # On a loop that is kept, a task may still wait for such a job.
                self._tensor_jobs.clear()
                self._calls.clear()
            self._changed.notify_all()

    def _put(self, jobs: deque[Job[Any]], job: Job[Any]) -> None:
        if self._abandoned:
            raise asyncio.CancelledError
        with self._changed:
            jobs.append(job)
            while self._stuck and self._calls:
                self._spare.put(self._calls.popleft())
            if self._helper is None and self._tensor_jobs and self._needs_help():
                self._helper = threading.Thread(target=self._help, name="tensor work", daemon=True)
                self._helper.start()
            self._changed.notify_all()

    def _needs_help(self) -> bool:
        return not self._ended and bool(self._handed_over or self._calls or self._calling_since)

    def _due_tensor_job(self) -> Job[Any] | None:
        while self._tensor_jobs and self._tensor_jobs[0].future.cancelled():
            self._tensor_jobs.popleft()
        return self._tensor_jobs[0] if self._tensor_jobs and not self._computing else None

    def _caller_may_compute(self) -> bool:
        job = self._due_tensor_job()
        return isinstance(job, _PinnedJob) or not (job is None or self._calls or self._handed_over)

    def _do_next_job(self) -> bool:
        """Do the calling thread's next job, and return whether there was one."""
        with self._changed:
            if not (self._calls or self._caller_may_compute()):
                self._changed.wait(POLL_SECONDS)  # a signal that lands on another thread does not end the wait
            if self._caller_may_compute():
                do, job, self._computing = self._do_tensor_job, self._tensor_jobs.popleft(), True
            elif self._calls:
                do, job = self._make_call, self._calls.popleft()
                self._calling_since = self._calling_since or time.monotonic()
            else:
                return False
        do(job)
        return True

    def _do_tensor_job(self, job: Job[Any]) -> None:
        try:
            job.run()
        finally:
            with self._changed:
                self._computing = False
                self._changed.notify_all()

    def _make_call(self, job: Job[Any]) -> None:
        job.work, began = partial(self._interrupter.call, job.future, job.work), time.monotonic()
        try:
            job.run()
        finally:
            with self._changed:
                self._stuck = None
                if self._calls:
                    self._waits[job.name] += time.monotonic() - began
                else:
                    self._calling_since = None

    def _help(self) -> None:
        """Do tensor work in the calling thread's place. The thread then ends, and with it its OpenMP team."""
        setups = list(_thread_setups)
        while job := self._next_job_for_the_helper():
            while setups:
                setups.pop(0)()
            began = time.monotonic()
            self._do_tensor_job(job)
            with self._changed:
                if self._calls:
                    self._helped_seconds += time.monotonic() - began

    def _next_job_for_the_helper(self) -> Job[Any] | None:
        with self._changed:
            while self._needs_help():
                held = time.monotonic() - self._calling_since if self._calling_since else 0.0
                job = self._due_tensor_job()
                free = job is not None and (self._stuck is not None or not isinstance(job, _PinnedJob))
                if free and (self._handed_over or held >= HAND_OVER_SECONDS):
                    self._computing = True
                    return self._tensor_jobs.popleft()
                self._changed.wait(HAND_OVER_SECONDS - held % HAND_OVER_SECONDS)
            self._helper = None
            return None

    def _end_call(self, job: Job[Any]) -> None:
        """Interrupt a cancelled call until it ends, or else go on without it. This runs on a thread of its own."""
        patience, since_the_end = INTERRUPTIONS if self._interrupter.installed else INTERRUPTIONS // 10, 0
        for attempt in itertools.count(1):
            if concurrent.futures.wait([job.future], INTERRUPT_SECONDS).done or self._abandoned:
                return
            self._interrupter.interrupt(job.future)
            since_the_end += self._ended
            if self._stuck is None and (attempt > patience or since_the_end > 2):
                self._go_on_without(job)
            if since_the_end > 2 and Listener.current is not None and self._interrupter.installed:
                Listener.current.exit_if_told()

    def _go_on_without(self, job: Job[Any]) -> None:
        with self._changed:
            if job.future.done():
                return
            self._stuck = job
            while self._calls:
                self._spare.put(self._calls.popleft())
            self._changed.notify_all()
        log.warning(
            "%s still runs, and cannot be interrupted. burnish returns only once it has, or at a second Ctrl-C or "
            "SIGTERM. Give it a time limit of its own, or set concurrency in its table.",
            job.name,
        )


class _Pulse:
    """A _Pulse tells whether an event loop has stopped answering."""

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


class _LoopThread:
    """A _LoopThread runs coroutines, one after another, on an event loop of its own. The loop pauses between them."""

    def __init__(self, compute: Compute) -> None:
        self.loop = asyncio.new_event_loop()
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._work.put(compute.adopt)
        threading.Thread(target=self._serve, name="event loop", daemon=True).start()

    def start(self, main: Coroutine[Any, Any, T], outcome: Future[T], is_last: bool) -> None:
        self._work.put(partial(settle, outcome, partial(self._run_and_close if is_last else self._run, main)))
        if is_last:
            self._work.put(None)

    def close(self) -> None:
        self._work.put(self.loop.close)
        self._work.put(None)

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            work()
            del work  # It holds the coroutine's result.

    def _run_and_close(self, main: Coroutine[Any, Any, T]) -> T:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            return runner.run(main)

    def _run(self, main: Coroutine[Any, Any, T]) -> T:
        before, task = asyncio.all_tasks(self.loop), self.loop.create_task(main)
        try:
            return self.loop.run_until_complete(task)
        except BaseException:
            task.cancel()
            deadline = time.monotonic() + UNWIND_SECONDS
            while (unwinding := asyncio.all_tasks(self.loop) - before) and time.monotonic() < deadline:
                with contextlib.suppress(KeyboardInterrupt, SystemExit):  # Several tasks may raise one of these.
                    self.loop.run_until_complete(asyncio.wait(unwinding, timeout=POLL_SECONDS))
            raise


async def _end_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()


def _cancel_all() -> None:
    for task in asyncio.all_tasks():
        task.cancel()


def current_compute() -> Compute | None:
    """Return the Compute of the run that this task belongs to, or None outside a run."""
    return _compute.get()


async def on_main_thread(function: Callable[..., T], *args: Any) -> T:
    """Do tensor work, in turn with the run's own. Outside a run, do it at once."""
    compute = _compute.get()
    return function(*args) if compute is None else await compute(function, *args)


class Threads:
    """A Threads calls one plain function in as many threads as its `concurrency` asks for."""

    def __init__(self, count: int) -> None:
        self._workers = Workers(count, expendable=True)
        self._affinity = Affinity("Remove concurrency from its table, so that it runs on the calling thread.")

    async def call_plain(self, work: Callable[[], T], name: str) -> T:
        return await self._workers(self._affinity.call, name, work)


async def call_user(function: Callable[..., Any], *args: Any, threads: Threads | None = None) -> Any:
    """Await a user's function. A plain one runs on the calling thread, or in `threads`; outside a run, here and now."""
    place = threads or _compute.get()
    if place is None or is_async(function):
        result = function(*args)
    else:
        result = await place.call_plain(partial(function, *args), name_of(function))
    return await result if inspect.isawaitable(result) else result


def is_async(function: Callable[..., Any]) -> bool:
    """Return whether a function, a partial of one or a callable object is defined with `async def`."""
    inner = _unbound(function)
    return inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)


def name_of(function: Callable[..., Any]) -> str:
    """Return the name of a function, of the function in a partial, or of a callable object's class."""
    inner = _unbound(function)
    return getattr(inner, "__name__", type(inner).__name__)


def _unbound(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unbound(function.func) if isinstance(function, partial) else function


class Stop:
    """A Stop holds a request to end the run, which any thread can see."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._listener: Listener | None = None

    def check(self) -> None:
        if listener := self._listener:
            listener.poll()
        if self.signal is not None:
            raise Interrupted

    async def race(self, work: Awaitable[T]) -> T:
        """Return the result of the work. If a stop is requested first, cancel the work and raise Interrupted."""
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
        on_main = threading.current_thread() is threading.main_thread()
        listener = Listener(partial(setattr, self, "signal")) if on_main else None
        with listener or contextlib.nullcontext(), contextlib.suppress(Interrupted, Abandoned):
            try:
                self._listener = listener
                yield
            finally:
                self._listener = None
        if self.signal is not None:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)
