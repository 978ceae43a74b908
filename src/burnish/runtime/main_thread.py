"""This module handles signals while a user's function holds the main thread, and detects one on the wrong thread.

Python runs a handler only on the main thread, and only when that thread runs Python or checks for signals. A function
on that thread is therefore interrupted with SIGVTALRM, and a request to end the run is also read from a pipe.

A grader that sets an alarm, or that shares a SQLite connection, commonly catches every error and returns 0. Its first
calls off the main thread are therefore profiled, to see those two errors as they are raised.
"""

import contextlib
import os
import signal
import sqlite3
import sys
import threading
from bdb import BdbQuit
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from burnish.core.errors import BurnishError
from burnish.runtime.jobs import Abandoned

T = TypeVar("T")
ENDING = (signal.SIGINT, signal.SIGTERM)
TICK_SECONDS = 0.05  # of processor time
WATCHED_CALLS = 64  # of each function, since watching slows Python down
ALARM = "sets an alarm, which only the main thread may do"
CONNECTION = "uses a SQLite connection that was opened on another thread"
_forking = threading.local()


class Overdue(BaseException):
    """Overdue is raised inside a user's function when nothing is waiting for its result any more."""


class Interrupter:
    """An Interrupter raises Overdue in a function that the main thread runs. It leaves SIGALRM to that function."""

    def __init__(self) -> None:
        self.installed = False
        self._running: object = None
        self._overdue: object = None
        self._sending = threading.Lock()  # Without the handler, the signal would end the process.

    @contextlib.contextmanager
    def installing(self) -> Iterator[None]:
        """Install the SIGVTALRM handler for the length of the block. Off the main thread, do nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGVTALRM, self._handle)
        self.installed = True
        try:
            yield
        finally:
            with self._sending:
                self.installed = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # This discards a signal that is still pending.
            signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)

    def call(self, key: object, work: Callable[[], T]) -> T:
        """Run `work` so that `interrupt(key)` can end it."""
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
        """Raise Overdue in the work that has this key, if it is still running. Any thread may call this."""
        with self._sending:
            if self.installed and self._running is key:
                self._overdue = key
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    def _handle(self, _number: int, _frame: object) -> None:
        if self._overdue is not None and self._overdue is self._running:
            self._overdue = None
            raise Overdue


class Listener:
    """A Listener replaces the handlers of Ctrl-C and SIGTERM with a callback. A second Ctrl-C raises Abandoned."""

    current: "Listener | None" = None

    def __init__(self, on_signal: Callable[[int], None]) -> None:
        self._on_signal = on_signal
        self._handled: list[int] = []  # the signals that the main thread has handled
        self._piped: list[int] = []  # the signals that `poll` has read from the pipe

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
        """Pass on the signals that the main thread has not handled because it is busy in compiled code."""
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._pipe[0], 2**16):
                if number in ENDING and signal.getsignal(number) == self._handle:  # a debugger takes Ctrl-C for itself
                    self._piped.append(number)
                    self._on_signal(number)

    def exit_if_told(self) -> None:
        """End the process at once after SIGTERM or a second Ctrl-C. This is for a main thread that never returns."""
        self.poll()
        if signal.SIGTERM in self._piped or self._piped[1:]:
            os._exit(128 + self._piped[-1])

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in self._handled:
            raise Abandoned
        self._handled.append(number)
        self._on_signal(number)


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_the_child() -> None:
    """Remove the listeners in a forked child, so that terminating the child ends it and does not stop the run."""
    while Listener.current is not None:
        Listener.current.__exit__()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_the_child)


class WrongThread(BurnishError):
    """WrongThread means that a function cannot work on its thread. It ends the run, and not only an episode."""


# These errors end the run when a user's function raises them. BdbQuit comes from quitting a debugger.
ENDS_THE_RUN = (WrongThread, KeyboardInterrupt, BdbQuit)


class Affinity:
    """Affinity calls users' functions, and raises WrongThread with `advice` if a call needed another thread."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._calls: Counter[str] = Counter()

    def call(self, name: str, work: Callable[[], T]) -> T:
        if threading.current_thread() is threading.main_thread():
            return _leaving_no_alarm(work)
        self._calls[name] += 1
        needs: list[str] = []
        watched = self._calls[name] <= WATCHED_CALLS and sys.getprofile() is None
        try:
            if watched:
                sys.setprofile(lambda frame, event, callee: _watch(needs, frame, event, callee))
            return work()
        except Exception as error:
            needs += _needs(error)
            raise
        finally:
            if watched:
                sys.setprofile(None)
            if needs:
                raise WrongThread(f"{name} {needs[0]}. {self._advice}")


def _leaving_no_alarm(work: Callable[[], T]) -> T:
    """Run `work`, then cancel any alarm that it left set, which would go off in the middle of other work."""
    was_set = signal.getitimer(signal.ITIMER_REAL)[0]
    try:
        return work()
    finally:
        if not was_set:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _watch(needs: list[str], frame: FrameType, event: str, callee: Any) -> None:
    if event != "c_exception":
        return
    if frame.f_code is signal.signal.__code__ and frame.f_locals["signalnum"] == signal.SIGALRM:
        needs.append(ALARM)
    owner = getattr(callee, "__self__", None)
    connection = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
    if isinstance(connection, sqlite3.Connection):
        try:  # The event does not say what was raised, so the connection is asked again.
            connection.cursor().close()
        except sqlite3.Error as error:
            needs += _needs(error)


def _needs(error: Exception) -> list[str]:
    if isinstance(error, ValueError) and str(error).startswith("signal only works in main thread"):
        return [ALARM]
    return [CONNECTION] if isinstance(error, sqlite3.ProgrammingError) and "same thread" in str(error) else []
