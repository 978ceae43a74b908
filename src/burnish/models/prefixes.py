"""Which pages of the cache hold which tokens, so that a context finds the longest prefix that is there already."""

import bisect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from burnish.core.records import Call, shared_length
from burnish.kernels.attention import PAGE, pages_for
from burnish.kernels.cache import Pool, Prompt, slots_of
from burnish.kernels.extend import Extension

_IDS = attrgetter("ids")


@dataclass(eq=False)
class Entry:
    """One call's hold on the cache. Its reply starts on a page of its own, because replies share their prompt."""

    ids: tuple[int, ...]  # the keys that others may reuse: the context and, once the call has finished, the reply
    prompt: Prompt
    pages: list[int] = field(default_factory=list)  # of the reply


class Prefixes:
    """A call in flight is given pages as its reply grows. A finished one keeps its own until they are needed."""

    def __init__(self, pool: Pool, tokens: int = sys.maxsize, growth: int = sys.maxsize) -> None:
        """The pool grows to at most `growth` times what is in use."""
        self._pool, self.most_pages, self._growth = pool, tokens // PAGE, growth
        self.live: dict[Call, Entry] = {}
        self._finished: dict[Entry, None] = {}  # least recently used first
        self._sorted: list[Entry] = []  # all that may be reused; a context shares most with one of its neighbours
        self.grows = False  # whether the pool may grow for the sake of finished calls

    def continues(self, ids: tuple[int, ...]) -> bool:
        return any(len(ids) > entry.prompt.length <= shared_length(entry.ids, ids) for entry in self._neighbours(ids))

    def seat(self, calls: Sequence[Call], burst: int = 1) -> list[Extension]:
        """Give each call the pages for its context and its next `burst` tokens, the last of which is only drawn.

        Return how to fill the contexts that are new. That must be done in order.
        """
        contexts = {call: tuple(call.context_keys) for call in calls if call not in self.live}
        for ids in contexts.values():  # so that making room for one spares what another will read
            source, _ = self._longest(ids)
            if source in self._finished:
                self._finished[source] = self._finished.pop(source)
        extensions: dict[Prompt, Extension] = {}
        copied: dict[int, int] = {}  # at once, so that a source may give way to the very prompt that reads it
        waiting: dict[int, int] = {}  # copies of what is yet to be computed; a copy of one goes to the original
        for call, ids in sorted(contexts.items(), key=lambda pair: pair[1]):
            source, shared = self._longest(ids)
            if source and shared == len(ids) == source.prompt.length:
                prompt = source.prompt
                self._pool.share(prompt.pages)
            else:
                start = min(shared, len(ids) - 1)
                prompt, sources = self._branch(ids, source, start)
                if source and source.prompt in extensions:
                    sources = {slot: waiting.get(origin, origin) for slot, origin in sources.items()}
                    waiting |= sources
                else:
                    copied |= sources
                    sources = {}
                extensions[prompt] = Extension(ids, prompt, start, sources)
            self.live[call] = Entry(ids, prompt)
            bisect.insort(self._sorted, self.live[call], key=_IDS)
        for call in calls:
            pages = self.live[call].pages
            if (missing := len(call.sampled_ids) + burst - 1 - PAGE * len(pages)) > 0:
                pages += self._take(missing)
        if self._pool.overflows:
            self._pool.reserve(self._pages_to_come(), self.most_pages)
        self._pool.copy_all_layers(copied)
        return list(extensions.values())

    def leave(self, call: Call, keep: bool) -> None:
        entry = self.live.pop(call)
        if not keep or entry not in self._sorted:
            return self._drop(entry)
        reply = call.sampled_ids[:-1]  # the last token has not been through the model
        self._pool.give_back(entry.pages[pages_for(len(reply)) :])
        self._sorted.remove(entry)
        entry.ids, entry.pages = (*entry.ids, *reply), entry.pages[: pages_for(len(reply))]
        bisect.insort(self._sorted, entry, key=_IDS)
        self._finished[entry] = None

    def _pages_to_come(self) -> int:
        """Return how many more pages the replies in flight may take. Growing the pool copies it, so it grows seldom."""
        most = sum(pages_for(call.sampling.max_tokens) - len(entry.pages) for call, entry in self.live.items())
        return min(most, (self._growth - 1) * self._pool.used)

    def _neighbours(self, ids: tuple[int, ...]) -> list[Entry]:
        place = bisect.bisect_left(self._sorted, ids, key=_IDS)
        return self._sorted[max(place - 1, 0) : place + 1]

    def _longest(self, ids: tuple[int, ...]) -> tuple[Entry | None, int]:
        """Of two that share as much, the one with more of it in its prompt, whose pages need no copying."""
        shared = {entry: length for entry in self._neighbours(ids) if (length := shared_length(entry.ids, ids))}
        best = max(shared, key=lambda entry: (shared[entry], entry.prompt.length), default=None)
        return best, shared[best] if best else 0

    def _branch(self, ids: tuple[int, ...], source: Entry | None, start: int) -> tuple[Prompt, dict[int, int]]:
        """A prompt that shares the source's whole pages, and the slot to copy into each of its others up to `start`."""
        pages, copied = [], []
        if source:
            length = source.prompt.length
            pages = self._pool.share(source.prompt.pages[: min(start, length) // PAGE])
            slots = np.concatenate([slots_of(source.prompt.pages)[:length], slots_of(source.pages)])
            copied = slots[PAGE * len(pages) : start].tolist()
        for entry in self._neighbours(ids):
            if entry in self._finished and entry.ids == ids[: len(entry.ids)]:  # the new prompt holds all of it
                self._drop(entry)
        own = self._take(len(ids) - PAGE * len(pages))
        return Prompt(len(ids), pages + own), dict(zip(slots_of(own).tolist(), copied, strict=False))

    def _take(self, tokens: int) -> list[int]:
        room = self.most_pages if self.grows else min(self.most_pages, self._pool.pages - 1)
        while self._finished and self._pool.used + pages_for(tokens) > room:
            self._drop(next(iter(self._finished)))
        return self._pool.take(tokens)

    def _drop(self, entry: Entry) -> None:
        self._finished.pop(entry, None)
        if entry in self._sorted:
            self._sorted.remove(entry)
        self._pool.give_back(entry.prompt.pages + entry.pages)
