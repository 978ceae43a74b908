"""This module detects a user's function that is tied to one thread and has been called on another.

A grader that sets an alarm, or that shares a SQLite connection, commonly catches every error and returns 0. Its first
calls off the main thread are therefore profiled, to see those two errors as they are raised.
"""

import signal
import sqlite3
import sys
import threading
from bdb import BdbQuit
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from burnish.core.errors import BurnishError

T = TypeVar("T")
WATCHED_CALLS = 64  # of each function, since watching slows Python down
ALARM = "sets an alarm, which only the main thread may do"
CONNECTION = "uses a SQLite connection that was opened on another thread"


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
