"""Every process of a cluster is a `Host`: a Ray actor that holds one object and runs its methods.

The compute thread makes the object, and then blocks on the Compute's queue. Until the object is made, calls wait.
"""

import asyncio
import contextlib
import inspect
import logging
import os
import pickle
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from burnish.runtime.jobs import settle
from burnish.runtime.threads import Compute


@dataclass(frozen=True)
class Surroundings:
    """A process takes these values over from the main one, so that it finds the user's modules and files."""

    folder: str
    path: list[str]
    variables: Mapping[str, str]

    def enter(self) -> None:
        os.environ.update(self.variables)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        with contextlib.suppress(OSError):  # Another node may not have the folder.
            os.chdir(self.folder)


@dataclass
class Outcome:
    """An Outcome carries a call's result or error back to the caller, with the warnings logged meanwhile."""

    process: int
    value: Any = None
    error: BaseException | None = None
    warnings: list[str] = field(default_factory=list)


class Host(logging.Handler):
    """A Host makes an object from a pickled `Factory`, and serves calls to the object's methods."""

    def __init__(self, surroundings: Surroundings, factory: bytes) -> None:
        super().__init__(logging.WARNING)
        surroundings.enter()
        logging.getLogger("burnish").addHandler(self)
        self._compute, self._stack = Compute(), contextlib.ExitStack()
        self._made: Future[Any] = Future()
        self._warnings: list[str] = []
        self._turns: defaultdict[tuple[str, int], asyncio.Event] = defaultdict(asyncio.Event)
        threading.Thread(target=self._serve, args=(factory,), daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        """Keep a warning to send with the next result. The process that gets the result shows it."""
        self._warnings.append(self.format(record))

    async def call(self, method: str, pickled: bytes, turn: tuple[str, int] | None) -> Outcome:
        """Call a method. `turn`, a caller's name and its count of calls, restores the order, which Ray may change."""
        outcome = Outcome(os.getpid())
        try:
            try:
                function = getattr(await asyncio.shield(asyncio.wrap_future(self._made)), method)
                if turn is not None and turn[1]:
                    await self._turns[turn].wait()
                    del self._turns[turn]
            finally:
                if turn is not None:  # The next call wakes only once this one has joined the queue below.
                    self._turns[turn[0], turn[1] + 1].set()
            self._compute.adopt()
            args = pickle.loads(pickled)  # Any earlier, two threads could import torch at once, which breaks it.
            work = function(*args) if inspect.iscoroutinefunction(function) else self._compute(function, *args)
            outcome.value = await work
        except Exception as error:
            outcome.error = _portable(error)
        outcome.warnings, self._warnings = self._warnings, []
        return outcome

    async def end(self) -> None:
        """Close what the factory opened, such as an engine's process."""
        await asyncio.to_thread(self._stack.close)

    def _serve(self, factory: bytes) -> None:
        settle(self._made, lambda: pickle.loads(factory)(self._compute, self._stack))
        self._compute.serve()


def _portable(error: Exception) -> Exception:
    """Return a picklable copy of an error. Pickling loses the traceback, so that is added as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In process {os.getpid()}:\n{trace}")
    return error
