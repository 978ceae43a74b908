"""Process-wide matters: child processes, the cache folder and the garbage collector."""

import atexit
import contextlib
import gc
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_alive: set[subprocess.Popen[bytes]] = set()
YOUNG_OBJECTS = 100_000  # that may be made between two collections, in place of several hundred
_lock = threading.Lock()
_thresholds: list[tuple[int, ...]] = []  # those found by each block that is running, in any thread


os.register_at_fork(after_in_child=_alive.clear)


def start(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(command, start_new_session=True, **options)
    _alive.add(child)
    return child


def kill(child: subprocess.Popen[bytes]) -> None:
    """With everything else in its group."""
    if child in _alive:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def end(child: subprocess.Popen[bytes]) -> int:
    kill(child)
    _alive.discard(child)
    return child.wait()


@atexit.register
def _end_all() -> None:
    for child in list(_alive):
        end(child)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "burnish")  # noqa: PTH111 (no home)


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
