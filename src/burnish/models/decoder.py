"""The fast tier's decoder: the passes that fill the cache with contexts and replies."""

import bisect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.records import Call, shared_length
from burnish.core.tree import build_tree
from burnish.kernels import seam
from burnish.kernels.attention import PAGE, Layout, TreeLayout, pages_for
from burnish.kernels.cache import Pool, PrefillLayout, Prompt, slots_of
from burnish.kernels.decode import AddressedBlockTable, BlockTable, DecodeLayout, Slot, decode_attention
from burnish.kernels.device import device_of
from burnish.kernels.extend import ExtendLayout, Extension, JoinedLayout
from burnish.models.vision import Rows, VisionInputs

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


def graph_size(size: int) -> int:
    """Round up to 2^n or 1.5 * 2^n, and to 2 at least, so that few graphs serve every batch."""
    step = 1 << max(size.bit_length() - 2, 0)
    return max(-(-size // step) * step, 2)


class PagedDecoder:
    """Where the device records graphs, it keeps one for each rounded number of rows, for as long as it lives."""

    def __init__(
        self, run: Callable[[Rows, Layout], Tensor], vision_inputs: VisionInputs, device: torch.device
    ) -> None:
        self._run, self._vision_inputs, self._device = run, vision_inputs, device
        self._pool = pool = Pool()
        self._last_hidden: WeakKeyDictionary[Prompt, Tensor] = WeakKeyDictionary()
        self._shifts: WeakKeyDictionary[Prompt, int] = WeakKeyDictionary()  # of a reply's positions, by its pictures
        # Others can use the host's memory. A card's would lie idle, so there the pool grows only once.
        self._growth = 4 if device_of(device).in_host_memory else sys.maxsize
        self.clear()

        def decode(ids: Tensor, shifts: Tensor, *columns: Tensor) -> Tensor:  # a method's cycle would keep the pool
            addressed = len(columns) == len(AddressedBlockTable._fields)
            layout = DecodeLayout(pool, AddressedBlockTable(*columns) if addressed else BlockTable(*columns))
            return run(Rows(ids, (layout.positions + shifts).expand(vision_inputs.axes, -1)), layout)

        self._plain, self._graphs = decode, seam.replayed(decode, device)
        self._recorded_at: int | None = None  # the pool's count of moves, at the last pass

    def continues(self, context: Sequence[int]) -> bool:
        return self._prefixes.continues(tuple(context))

    def limit(self, cache_tokens: int, expects_returns: bool) -> None:
        self._prefixes.most_pages, self._prefixes.grows = cache_tokens // PAGE, expects_returns

    def clear(self) -> None:
        self._pool.clear()
        self._prefixes = Prefixes(self._pool, growth=self._growth)
        self._calls: Sequence[Call] = ()
        self._burst = 1
        self._next: tuple[BlockTable, Tensor] | None = None  # for the burst's next token

    def leave(self, call: Call, finished: bool) -> None:
        self._prefixes.leave(call, keep=finished)

    def step(self, calls: Sequence[Call], burst: int = 1) -> Tensor:
        self._calls, self._burst, self._next, live = calls, burst, None, self._prefixes.live
        going_on, arrivals = [call for call in calls if call in live], [call for call in calls if call not in live]
        passes = list(self._passes(self._prefixes.seat(calls, burst)))
        if not arrivals:
            self._next = self._block_table(calls, back=1)
            return self.advance(self._newest_ids(calls))
        for call in arrivals:
            if live[call].prompt not in self._shifts:
                self._shifts[live[call].prompt] = self._vision_inputs.shift(call.media)
        hidden: dict[Call, Tensor] = {}
        if going_on and passes and not self._graphs:
            hidden.update(zip(going_on, self._prefill(passes.pop(0), going_on), strict=True))
        elif going_on:
            decoded = self._decode(self._newest_ids(going_on), *self._block_table(going_on, back=1))
            hidden.update(zip(going_on, decoded, strict=True))
        for extensions in passes:
            self._prefill(extensions, [])
        hidden.update((call, self._last_hidden[live[call].prompt]) for call in arrivals)
        return torch.stack([hidden[call] for call in calls])

    def advance(self, ids: Tensor) -> Tensor:
        block_table, shifts = self._next or self._block_table(self._calls, back=0)
        self._next = block_table._replace(written=block_table.written + 1), shifts
        return self._decode(ids, block_table, shifts)

    def _newest_ids(self, calls: Sequence[Call]) -> Tensor:
        return torch.tensor([call.sampled_ids[-1] for call in calls], device=self._device)

    def _block_table(self, calls: Sequence[Call], back: int) -> tuple[BlockTable, Tensor]:
        """Seat some calls for the rest of the burst. Their last `back` tokens are not in the cache yet."""
        live = self._prefixes.live
        seats = [Slot(live[call].prompt, live[call].pages, len(call.sampled_ids) - back) for call in calls]
        block_table = BlockTable.of(seats, self._burst, self._device, graph_size if self._graphs else int)
        shifts = [self._shifts[seat.prompt] for seat in seats] + [0] * (len(block_table.written) - len(seats))
        return block_table, torch.tensor(shifts, device=self._device)

    def _decode(self, ids: Tensor, block_table: BlockTable, shifts: Tensor) -> Tensor:
        if self._graphs is None:
            return self._plain(ids, shifts, *block_table)
        padded = F.pad(ids, (0, len(shifts) - len(ids)))
        moves, self._recorded_at = self._recorded_at, self._pool.moves
        if moves is None:  # The first pass shows whether the paged kernel works on this card.
            return self._plain(padded, shifts, *block_table)[: len(ids)]
        if decode_attention.is_tuned:
            return self._graphs([padded, shifts, *block_table.addressed()])[: len(ids)]
        if moves != self._pool.moves:  # The twin reads the pool and the tables themselves.
            self._graphs.drop()
        return self._graphs([padded, shifts, *block_table])[: len(ids)]

    def _passes(self, extensions: list[Extension]) -> Iterator[list[Extension]]:
        first = tokens = 0
        for index, each in enumerate(extensions):
            tokens += (added := len(each.ids) - each.start)
            if tokens > device_of(self._device).prefill_tokens and index > first:
                yield extensions[first:index]
                first, tokens = index, added
        if extensions:
            yield extensions[first:]

    def _prefill(self, extensions: list[Extension], going_on: Sequence[Call]) -> Tensor:
        """Fill some prompts' pages. The same pass gives the next hidden states of the calls that are going on."""
        parts = [self._vision_inputs.rows(build_tree([list(each.ids)]), each.start) for each in extensions]
        lengths, rows = [len(part.ids) for part in parts], len(going_on)
        layout = self._prefill_layout(extensions)
        if going_on:
            tokens, (block_table, shifts) = self._newest_ids(going_on), self._block_table(going_on, back=1)
            decoding = DecodeLayout(self._pool, block_table)
            parts.insert(0, Rows(tokens, (decoding.positions + shifts).expand(self._vision_inputs.axes, -1)))
            layout = JoinedLayout(decoding, rows, layout)
        hidden = self._run(Rows.join(parts), layout)
        last = hidden[(rows - 1 + np.cumsum(lengths)).tolist()]
        self._last_hidden.update((each.prompt, state.clone()) for each, state in zip(extensions, last, strict=True))
        return hidden[:rows]

    def _prefill_layout(self, extensions: list[Extension]) -> Layout:
        """Contexts that owe nothing to the cache are a tree, whose rows are theirs because they are sorted."""
        earlier = [(), *(each.ids for each in extensions[:-1])]
        if any(each.start != shared_length(ids, each.ids) for ids, each in zip(earlier, extensions, strict=True)):
            return ExtendLayout(self._pool, extensions, self._device)
        tree, pages = build_tree([list(each.ids) for each in extensions]), [each.prompt.pages for each in extensions]
        return PrefillLayout(TreeLayout(tree, self._device), tree, pages, self._pool, self._device)
