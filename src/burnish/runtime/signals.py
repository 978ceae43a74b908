"""Signals, while a user's function may hold the main thread.

Python runs a handler only on the main thread, and only when that thread runs Python or looks for signals. So a
function there is interrupted by a signal of our own, and a request to end the run is also read from a pipe.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from burnish.runtime.jobs import Abandoned

T = TypeVar("T")
ENDING = (signal.SIGINT, signal.SIGTERM)
TICK_SECONDS = 0.05  # of processor time


class Overdue(BaseException):
    """Raised inside a user's function whose result nobody waits for any more."""


class Interrupter:
    """Raises Overdue in a function that the main thread runs. It leaves SIGALRM to that function."""

    def __init__(self) -> None:
        self.installed = False
        self._running: object = None
        self._overdue: object = None
        self._sending = threading.Lock()  # Without the handler, the signal would end the process.

    @contextlib.contextmanager
    def installing(self) -> Iterator[None]:
        """Take the signal for the length of the block. Off the main thread this does nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous, self.installed = signal.signal(signal.SIGVTALRM, self._handle), True
        try:
            yield
        finally:
            with self._sending:
                self.installed = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # which discards one that is still on its way
            signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)

    def call(self, key: object, work: Callable[[], T]) -> T:
        """Do work that `interrupt(key)` can end."""
        if not self.installed:
            return work()
        try:
            self._running = key
            # A long power or regular expression keeps the interpreter's lock. Each tick runs the handler, and so lets
            # the other threads have that lock and keep the time.
            signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
            return work()
        finally:
            self._running = None
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def interrupt(self, key: object) -> None:
        """Raise Overdue in that work, if it still runs. Any thread may call this."""
        with self._sending:
            if self.installed and self._running is key:
                self._overdue = key
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    def _handle(self, _number: int, _frame: object) -> None:
        if self._overdue is not None and self._overdue is self._running:
            self._overdue = None
            raise Overdue


class Listener:
    """Hears Ctrl-C and SIGTERM in the place of their usual handlers. A second Ctrl-C raises Abandoned."""

    current: "Listener | None" = None

    def __init__(self, heard: Callable[[int], None]) -> None:
        self._heard = heard
        self._handled: list[int] = []  # by the main thread
        self._piped: list[int] = []

    def __enter__(self) -> None:
        self._outer, Listener.current = Listener.current, self
        self._pipe = os.pipe()
        for end in self._pipe:
            os.set_blocking(end, False)
        self._wakeup = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
        self._previous = {number: signal.signal(number, self._handle) for number in ENDING}

    def __exit__(self, *_: Any) -> None:
        Listener.current = self._outer
        for number, handler in self._previous.items():
            signal.signal(number, handler if handler is not None else signal.SIG_DFL)
        signal.set_wakeup_fd(self._wakeup)
        for end in self._pipe:
            os.close(end)

    def poll(self) -> None:
        """Hear the signals that a main thread which is deep in compiled code has not handled."""
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._pipe[0], 2**16):
                if number in ENDING and signal.getsignal(number) == self._handle:  # a debugger takes Ctrl-C for itself
                    self._piped.append(number)
                    self._heard(number)

    def exit_if_told(self) -> None:
        """End the process at once after SIGTERM or a second Ctrl-C. This is for a main thread that never returns."""
        self.poll()
        if signal.SIGTERM in self._piped or self._piped[1:]:
            os._exit(128 + self._piped[-1])

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in self._handled:
            raise Abandoned
        self._handled.append(number)
        self._heard(number)


_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_the_child() -> None:
    """A process that a reward forks must end when it is terminated, and that must not be taken for the run's end."""
    while Listener.current is not None:
        Listener.current.__exit__()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_the_child)
