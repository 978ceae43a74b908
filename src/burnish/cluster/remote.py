"""These protocols describe an object in another process, apart from how Ray provides it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, Protocol

from burnish.runtime.threads import Compute

Role = Literal["learner", "sampler", "environment worker"]
Factory = Callable[[Compute, ExitStack], Any]
"""A Factory makes the object, in its process and on the Compute's thread. The stack closes when the process ends."""


class Remote(Protocol):
    """A Remote is a handle to an object in another process. The handle can itself be sent to other processes.

    The object's plain methods run on its compute thread, in the order of each caller's calls, and its async methods
    on an event loop. A call raises what the method or the factory raised, or Died.
    """

    name: str  # such as "learner 1"

    async def call(self, method: str, *args: Any) -> Any:
        """Call a method and return its result. Cancelling this call cancels an async method too."""

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        """Start a call from a thread with no event loop, and return a function that blocks for its result."""


Spawn = Callable[[Role, int, Factory], Remote]
"""A Spawn starts the process of a role and index, without waiting. On CUDA, its reserved device is its cuda:0."""
