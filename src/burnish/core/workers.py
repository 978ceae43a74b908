"""A bound on blocking work that holds across event loops.

Each of a few threads waits for one queue to hold a job. They are daemons, so work that is under way never delays an
exit.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from burnish.core.jobs import Job

T = TypeVar("T")
IDLE_SECONDS = 60.0
_pools: weakref.WeakSet["Workers"] = weakref.WeakSet()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """A pool of at most `count` threads, which are started as they are needed.

    Threads that run a user's code are `expendable`. One whose job is cancelled midway may never return, so another
    takes its place; and one that has long been idle ends.
    """

    def __init__(self, count: int, expendable: bool = False) -> None:
        self._count, self._expendable = count, expendable
        self._reset()
        _pools.add(self)

    async def __call__(self, function: Callable[..., T], *args: Any) -> T:
        job = Job(partial(function, *args))
        self.put(job)
        return await job.outcome()

    def put(self, job: Job[Any]) -> None:
        """Queue a job for the next free thread."""
        if self._expendable:
            job.when_cancelled = partial(self._give_up, job.future)
        with self._changed:
            self._jobs.append(job)
            self._find_a_thread()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Job[Any]] = deque()
        self._running: set[object] = set()  # the futures of the jobs that hold a place
        self._threads = 0

    def _find_a_thread(self) -> None:
        self._changed.notify()
        if self._threads < min(len(self._jobs) + len(self._running), self._count):
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()

    def _give_up(self, future: object) -> None:
        with self._changed:
            if future in self._running:
                self._running.remove(future)
                self._threads -= 1
                self._find_a_thread()

    def _work(self) -> None:
        while self._do_next_job():
            pass

    def _do_next_job(self) -> bool:
        """Return whether this thread is still one of the pool's."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._jobs, IDLE_SECONDS if self._expendable else None):
                self._threads -= 1
                return False
            job = self._jobs.popleft()
            self._running.add(job.future)
        job.run()
        with self._changed:
            kept = job.future in self._running
            self._running.discard(job.future)
        return kept


def _forget_threads() -> None:
    """A forked process has none of its parent's threads."""
    for pool in _pools:
        pool._reset()


os.register_at_fork(after_in_child=_forget_threads)
