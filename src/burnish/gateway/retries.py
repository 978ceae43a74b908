"""A marked retry is not a second sample. It gets the answer of the first attempt, which outlives its connection."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any

from burnish.gateway.tenant import Recent, Rejected


@dataclass(frozen=True)
class Payload:
    body: bytes
    content_type: str


@dataclass(eq=False)
class Attempt:
    digest: str
    task: asyncio.Task[Payload]
    dropped: bool = False  # its client hung up, and no retry has taken it over

    @property
    def failed(self) -> bool:
        return self.task.done() and (self.task.cancelled() or self.task.exception() is not None)

    @property
    def size(self) -> int:
        return len(self.task.result().body) if self.task.done() and not self.failed else 0


async def once(
    attempts: Recent[list[Attempt]],
    content: bytes,
    headers: Mapping[str, str],
    work: Callable[[], Coroutine[Any, Any, Payload]],
) -> Payload:
    digest, named = hashlib.sha256(content).hexdigest(), headers.get("Idempotency-Key")
    key = f"named {named}" if named else digest
    earlier = [attempt for attempt in attempts.get(key) or [] if not attempt.failed]
    if earlier and earlier[0].digest != digest:
        raise Rejected(400, "This Idempotency-Key was used for another request. Give each request its own.")
    # Of several equal requests, a retry is of one that was dropped, and failing that of the latest.
    dropped = [attempt for attempt in earlier if attempt.dropped]
    if earlier and (named or headers.get("x-stainless-retry-count", "0").lstrip("0").isdigit()):
        attempt = dropped[0] if dropped else earlier[-1]
    else:
        attempt = Attempt(digest, asyncio.create_task(work()))
        attempts.put(key, [*(other for other in earlier[-64:] if other.dropped or not other.task.done()), attempt], 0)
        attempt.task.add_done_callback(lambda _: _weigh(attempts, key, attempt))
    attempt.dropped = False
    try:
        return await asyncio.shield(attempt.task)
    except asyncio.CancelledError:
        attempt.dropped = True
        raise


def _weigh(attempts: Recent[list[Attempt]], key: str, ended: Attempt) -> None:
    """A failed one is let go, since its traceback holds the whole request."""
    kept = [attempt for attempt in attempts.get(key) or [ended] if not attempt.failed]
    attempts.put(key, kept, sum(attempt.size for attempt in kept))
