"""An object in another process."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, Protocol

from burnish.core.errors import BurnishError
from burnish.runtime.threads import Compute

Role = Literal["learner", "sampler", "environment worker"]
Factory = Callable[[Compute, ExitStack], Any]
"""Makes the object, in its process and on the thread that serves the Compute. The stack ends with the process."""


class Died(BurnishError):
    """A process ended without being told to."""


class LearnerDied(Died):
    """The run can go on only from a checkpoint."""


class Remote(Protocol):
    """It can be sent to other processes.

    The object's plain methods run on that one thread, in the order of each caller's calls, and its async ones on an
    event loop. A call raises what the method or the factory raised, or Died.
    """

    name: str  # such as "learner 1"

    async def call(self, method: str, *args: Any) -> Any:
        """Cancelling this cancels an async method too."""

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        """For a thread with no event loop: start a call, and give a function that blocks for its result."""


class Spawn(Protocol):
    def __call__(self, role: Role, index: int, factory: Factory) -> Remote:
        """Start a process in its place, without waiting for it. On CUDA it sees its own GPU as cuda:0."""
