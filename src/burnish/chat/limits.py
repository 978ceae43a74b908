"""An episode's limits on turns, tokens and time."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

from burnish.chat.turn import PromptTooLong
from burnish.core.settings import RolloutSettings

LONGEST_GRACE = 60.0  # seconds that an environment gets past the time limit, to give its score


class Limits:
    def __init__(self, settings: RolloutSettings, context_length: int | None) -> None:
        self._settings, self._context_length = settings, context_length
        self.window = min(context_length or math.inf, settings.max_episode_tokens or math.inf)
        self._turns = self._queueing = 0
        self.spent = 0  # tokens sampled
        self._promised = 0  # to replies in flight
        self._settled = asyncio.Event()  # set when one of those ends
        self._last_reply = self._queued_at = time.monotonic()
        self._deadline = self._last_reply + (settings.max_seconds or math.inf)

    @property
    def seconds_left(self) -> float:
        return self._deadline - (self._queued_at if self._queueing else time.monotonic())

    @property
    def sampling(self) -> bool:
        return bool(self._promised)

    @property
    def grace_left(self) -> float:
        """Until the environment counts as hung. A reply in flight is always finished first."""
        grace = min(self._settings.max_seconds or math.inf, LONGEST_GRACE)
        now = time.monotonic()
        return max(self._deadline, now if self._promised or self._queueing else self._last_reply) + grace - now

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        """The clock stands still while an episode waits behind others."""
        self._queued_at = self._queued_at if self._queueing else time.monotonic()
        self._queueing += 1
        try:
            yield
        finally:
            self._queueing -= 1
            self._deadline += 0 if self._queueing else time.monotonic() - self._queued_at

    async def allow(self, context: int, wanted: int) -> int:
        """A reply's limit. Forks wait for each other, rather than be cut short by tokens that may never be used."""
        budget = self._settings.max_episode_tokens or math.inf
        while self._promised and min(wanted, self._room(context)) > budget - self.spent - self._promised:
            self._settled.clear()
            await self._settled.wait()
        return min(wanted, self._room(context))

    @contextlib.contextmanager
    def replying(self, tokens: int) -> Iterator[None]:
        self._turns += 1
        self._promised += tokens
        try:
            # With a lag, the sampler also serves other batches, and may pause for the learner.
            with self.queueing() if self._settings.max_lag else contextlib.nullcontext():
                yield
        finally:
            self._promised -= tokens
            self._last_reply = time.monotonic()
            self._settled.set()

    def _room(self, context: int) -> int:
        """How many tokens a reply to a context of this length may have, at most."""
        settings = self._settings
        if self._turns >= (settings.max_turns or math.inf) or (self._turns and self.seconds_left <= 0):
            return 0
        window = self.window
        if context >= window and not self._turns:
            limit = "the model's context" if window == self._context_length else "rollout.max_episode_tokens"
            raise PromptTooLong(
                f"A prompt of {context} tokens leaves no room for a reply within {limit} ({window}). "
                "Shorten the prompt, or allow more."
            )
        budget = (settings.max_episode_tokens or math.inf) - self.spent
        return int(max(min(window - context, budget, 2**31), 0))
