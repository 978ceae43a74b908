"""What a reward may need to know beyond its arguments. Each asyncio task inherits these from the one that made it."""

from collections.abc import Callable
from contextvars import ContextVar

from burnish.core.records import Episode

progress: ContextVar[tuple[int, int]] = ContextVar("progress", default=(0, 1))  # steps taken, and steps in all
logs: ContextVar[dict[str, float]] = ContextVar("logs")  # of the episode in hand
so_far: ContextVar[Callable[[], Episode]] = ContextVar("so_far")  # gives that episode, with its messages until now
