"""Time limits that stand still while their work waits behind the work of others."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar

Pause = Callable[[], contextlib.AbstractContextManager[None]]
_clocks: ContextVar[tuple[Pause, ...]] = ContextVar("clocks", default=())


def add_clock(pause: Pause) -> None:
    """Have `queueing` pause one more clock, in this task and in those that it starts."""
    _clocks.set((*_clocks.get(), pause))


def is_timed() -> bool:
    """Return whether any clock runs for this task."""
    return bool(_clocks.get())


@contextlib.contextmanager
def queueing() -> Iterator[None]:
    """Pause every clock of this task, for a wait that is not of its making."""
    with contextlib.ExitStack() as stack:
        for pause in _clocks.get():
            stack.enter_context(pause())
        yield


@contextlib.asynccontextmanager
async def time_limit(seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
    """Do as `asyncio.timeout` does, but leave out the time that is spent `queueing`."""
    loop, waits, left, ended = asyncio.get_running_loop(), 0, 0.0, False

    @contextlib.contextmanager
    def pause() -> Iterator[None]:
        nonlocal waits, left
        if not (waits or ended or timer.expired()):
            left = (timer.when() or 0.0) - loop.time()
            timer.reschedule(None)
        waits += 1
        try:
            yield
        finally:
            waits -= 1
            if not (waits or ended or timer.expired()):
                timer.reschedule(loop.time() + left)

    async with asyncio.timeout(seconds) as timer:
        before = _clocks.get()
        if seconds is not None:
            add_clock(pause)
        try:
            yield timer
        finally:
            ended = True  # A task that was started within the block may outlive it.
            _clocks.set(before)
