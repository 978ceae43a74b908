"""Keeping Python's garbage collector out of work that makes many objects, and next to no garbage."""

import contextlib
import gc
import threading
from collections.abc import Iterator

YOUNG_OBJECTS = 100_000  # that may be made between two collections, in place of several hundred
_lock = threading.Lock()
_thresholds: list[tuple[int, ...]] = []  # those found by each block that is running, in any thread


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """At its usual rate, the collector walks through every context's ids again and again, for a fifth of the time."""
    with _lock:
        _thresholds.append(gc.get_threshold())
        young, *older = _thresholds[0]
        gc.set_threshold(young and max(young, YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        with _lock:
            usual = _thresholds.pop()
            if not _thresholds:
                gc.set_threshold(*usual)
