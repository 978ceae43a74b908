"""The scheduler decides which replies the embedded engine decodes together.

A reply takes room in the key-value cache only as it grows. When the cache is full, the youngest reply is preempted: it
keeps its tokens, and is prefilled again once there is room. The oldest reply always goes on, so every reply ends.

A hybrid's recurrent states get half of the cache, and its pages the other half, since pages that have been allocated
are never given back. Half of the states are those of the replies in flight, which bounds the batch.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from burnish.core.records import Call, Request, Sampling
from burnish.core.targets import Array
from burnish.kernels.attention import PAGE, pages_for

# A preempted reply resumes only if each reply then has room for this many more tokens. With no margin it would soon
# be preempted again: in a simulation, twice as many tokens were prefilled again.
SPARE_TOKENS = 2 * PAGE
CacheNeeded = Callable[[Sequence[int]], tuple[set[int], int]]  # gives a context's shared pages and unshared tokens


def tokens_for_states(rows: int, state_tokens: int) -> int:
    """Return the smallest cache, in tokens, whose states let a hybrid decode this many replies together."""
    return 4 * rows * state_tokens


@dataclass(frozen=True)
class Running:
    call: Call
    piece: Call  # The decoder sees this call: `call` itself, or after a preemption a call for the remaining tokens.
    distribution: Sampling
    shared_pages: set[int]  # the pages of the context that other replies may share
    own_tokens: int  # the tokens of the context that no other reply shares
    uniform: Array  # [max_tokens]: the random number that draws each token

    def tokens(self, burst: int) -> int:
        """Return the unshared cache, in tokens, that this reply needs in order to draw `burst` more tokens."""
        longest = min(len(self.piece.sampled_ids) + burst, self.piece.sampling.max_tokens)
        return self.own_tokens + PAGE * pages_for(longest)


class Scheduler:
    """A Scheduler admits requests in order of arrival. Finished calls can be evicted, so they count as no cache."""

    def __init__(self, cache_needed: CacheNeeded, max_batch: int, cache_tokens: int, state_tokens: int = 0) -> None:
        self._cache_needed, self._state_tokens = cache_needed, state_tokens
        self.most_rows, self.most_tokens = max_batch, cache_tokens  # the limits as configured
        self.running: dict[Request, Running] = {}  # oldest first
        self.waiting: deque[Request] = deque()
        self._begun: dict[Request, Call] = {}  # the calls of the preempted requests
        self._pages: Counter[int] = Counter()  # how many running replies hold each shared page
        self.lowered: tuple[int, int] | None = None  # the limits that hold since memory ran out
        self._finished = 0  # the replies that have ended since the lowered limits last changed

    @property
    def limits(self) -> tuple[int, int]:
        """Return the current limits: the most replies in the batch, and the most tokens in the cache's pages."""
        return self.lowered or self._full_limits

    @property
    def _full_limits(self) -> tuple[int, int]:
        if not self._state_tokens:
            return self.most_rows, self.most_tokens
        rows = max(self.most_tokens // tokens_for_states(1, self._state_tokens), 1)
        return min(rows, self.most_rows), self.most_tokens // 2

    def schedule(self, burst: int) -> list[Running]:
        """Fit the batch to the cache for the next `burst` tokens, and return the replies that had to leave it."""
        tokens, preempted = sum(state.tokens(burst) for state in self.running.values()), []
        while len(self.running) > 1 and tokens + PAGE * len(self._pages) > self.limits[1]:
            preempted.append(self._preempt_youngest())
            tokens -= preempted[-1].tokens(burst)
        if preempted or not self.waiting:
            return preempted
        later = sum(state.tokens(burst + SPARE_TOKENS) for state in self.running.values())
        while self.waiting and len(self.running) < self.limits[0]:
            state = self._state(self.waiting[0])
            tokens, later = tokens + state.tokens(burst), later + state.tokens(burst + SPARE_TOKENS)
            pages = len(self._pages) + sum(page not in self._pages for page in state.shared_pages)
            if self.running and (tokens if state.piece is state.call else later) + PAGE * pages > self.limits[1]:
                break
            self._begun.pop(self.waiting[0], None)
            self.running[self.waiting.popleft()] = state
            self._pages.update(state.shared_pages)
        return []

    def finish(self, request: Request) -> Running:
        """Take a reply that has ended out of the batch. Lowered limits double once a batch of replies has ended."""
        self._finished += 1
        if self.lowered is not None and self._finished >= self.lowered[0]:
            rows, tokens = self._full_limits
            doubled = min(2 * self.lowered[0], rows), min(2 * self.lowered[1], tokens)
            self.lowered = None if doubled == (rows, tokens) else doubled
            self._finished = 0
        return self._remove(request)

    def cancel(self, requests: Collection[Request]) -> list[Running]:
        """Forget these requests, and return the state of each that was in the batch."""
        self.waiting = deque(request for request in self.waiting if request not in requests)
        self._begun = {request: call for request, call in self._begun.items() if request not in requests}
        return [self._remove(request) for request in list(self.running) if request in requests]

    def pause_all(self) -> None:
        """Preempt every reply, and put the limits back to their settings."""
        while self.running:
            self._preempt_youngest()
        self.lowered = None

    def halve(self) -> bool:
        """Preempt every reply and halve the limits, after memory has run out. Return False if nothing can shrink."""
        states, shared = self.running.values(), PAGE * len(self._pages)
        if len(states) <= 1 and self.limits[1] <= max(shared + sum(state.tokens(0) for state in states), 1):
            return False  # There is one reply, and no more cache than it has filled.
        longest = shared + sum(state.tokens(state.piece.sampling.max_tokens) for state in states)
        halved = max(len(states) // 2, 1), max(min(self.limits[1], longest) // 2, 1)
        self.pause_all()
        self.lowered, self._finished = halved, 0
        return True

    def _state(self, request: Request) -> Running:
        call = piece = self._begun.get(request) or Call(request.context_ids, request.sampling, media=request.media)
        if call.sampled_ids:
            left = replace(request.sampling, max_tokens=request.sampling.max_tokens - len(call.sampled_ids))
            piece = Call(request.context_ids + call.sampled_ids, left, media=request.media)
        distribution = replace(request.sampling, max_tokens=0, stop=())
        uniform = np.random.default_rng(request.seed).random(request.sampling.max_tokens)
        return Running(call, piece, distribution, *self._cache_needed(piece.context_keys), uniform)

    def _preempt_youngest(self) -> Running:
        request = next(reversed(self.running))
        self._begun[request] = self.running[request].call
        self.waiting.appendleft(request)
        return self._remove(request)

    def _remove(self, request: Request) -> Running:
        state = self.running.pop(request)
        for page in state.shared_pages:
            self._pages[page] -= 1
            if not self._pages[page]:
                del self._pages[page]
        return state
