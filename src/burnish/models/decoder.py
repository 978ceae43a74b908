"""The fast tier's decoder: the passes that fill the cache with contexts and replies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.records import Call, shared_length
from burnish.core.tree import Tree, build_tree
from burnish.kernels.cache import Pool, PrefillLayout, Prompt
from burnish.kernels.decode import DecodeLayout, Seat, Seating
from burnish.kernels.extend import ExtendLayout, Extension, JoinedLayout
from burnish.kernels.graphs import Graphs, graph_size
from burnish.kernels.layout import Layout
from burnish.models.prefixes import Prefixes
from burnish.models.vision import Rows, Sight

PREFILL_TOKENS = {"cpu": 2048, "cuda": 16384}
LONGEST_BURST = 16


class PagedDecoder:
    def __init__(
        self,
        run: Callable[[Rows, Layout], Tensor],
        layout: Callable[[Tree], Layout],
        sight: Sight,
        device: torch.device,
        graphs: bool,
        cache_tokens: int,
    ) -> None:
        self._run, self._layout, self._sight, self._device = run, layout, sight, device
        self._pool = pool = Pool()
        self._prefixes = Prefixes(pool, cache_tokens)
        self._last_hidden: WeakKeyDictionary[Prompt, Tensor] = WeakKeyDictionary()
        self._calls: Sequence[Call] = ()
        self._burst: tuple[Seating, Tensor] | None = None
        self._shifts: WeakKeyDictionary[Prompt, int] = WeakKeyDictionary()  # of a reply's positions, by its pictures

        def decode(ids: Tensor, shifts: Tensor, *tables: Tensor) -> Tensor:  # a method's cycle would keep the pool
            layout = DecodeLayout(pool, Seating(*tables), whole=not graphs)
            return run(Rows(ids, (layout.positions + shifts).expand(sight.axes, -1)), layout)

        self._plain, self._graphs = decode, Graphs(decode) if graphs else None

    def continues(self, context: Sequence[int]) -> bool:
        return self._prefixes.continues(tuple(context))

    def expect_returns(self) -> None:
        self._prefixes.grows = True

    def leave(self, call: Call, finished: bool) -> None:
        self._prefixes.leave(call, keep=finished)

    def step(self, calls: Sequence[Call]) -> Tensor:
        self._calls, self._burst, live = calls, None, self._prefixes.live
        going_on, arrivals = [call for call in calls if call in live], [call for call in calls if call not in live]
        if not arrivals:
            return self._decode(*self._next_tokens(calls))
        before = self._pool.pages
        passes = list(self._passes(self._prefixes.seat(arrivals)))
        for call in arrivals:
            if live[call].prompt not in self._shifts:
                self._shifts[live[call].prompt] = self._sight.shift(call.media)
        if self._graphs and self._pool.pages != before:
            self._graphs.drop()
        hidden: dict[Call, Tensor] = {}
        if going_on:
            joined = passes and not self._graphs
            decoded = self._prefill(passes.pop(0), going_on) if joined else self._decode(*self._next_tokens(going_on))
            hidden.update(zip(going_on, decoded, strict=True))
        for extensions in passes:
            self._prefill(extensions, [])
        hidden.update((call, self._last_hidden[live[call].prompt]) for call in arrivals)
        return torch.stack([hidden[call] for call in calls])

    def advance(self, ids: Tensor) -> Tensor:
        seating, shifts = self._burst or self._seating(self._calls, back=0, ahead=LONGEST_BURST)
        self._burst = replace(seating, written=seating.written + 1), shifts
        return self._decode(ids, seating, shifts)

    def _next_tokens(self, calls: Sequence[Call]) -> tuple[Tensor, Seating, Tensor]:
        ids = torch.tensor([call.sampled_ids[-1] for call in calls], device=self._device)
        return ids, *self._seating(calls, back=1, ahead=1)

    def _seating(self, calls: Sequence[Call], back: int, ahead: int) -> tuple[Seating, Tensor]:
        live = self._prefixes.live
        seats = [Seat(live[call].prompt, live[call].pages, len(call.sampled_ids) - back) for call in calls]
        shifts = torch.tensor([self._shifts[seat.prompt] for seat in seats], device=self._device)
        return Seating.of(seats, ahead, self._device, graph_size if self._graphs else int), shifts

    def _decode(self, ids: Tensor, seating: Seating, shifts: Tensor) -> Tensor:
        if self._graphs is None:
            return self._plain(ids, shifts, *seating.tensors())
        spare = 0, len(seating.written) - len(ids)
        return self._graphs([F.pad(ids, spare), F.pad(shifts, spare), *seating.tensors()])[: len(ids)]

    def _passes(self, extensions: list[Extension]) -> Iterator[list[Extension]]:
        first = tokens = 0
        for index, each in enumerate(extensions):
            tokens += (added := len(each.ids) - each.start)
            if tokens > PREFILL_TOKENS[self._device.type] and index > first:
                yield extensions[first:index]
                first, tokens = index, added
        if extensions:
            yield extensions[first:]

    def _prefill(self, extensions: list[Extension], going_on: Sequence[Call]) -> Tensor:
        """Fill some prompts' pages. The same pass gives the next hidden states of the calls that are going on."""
        parts = [self._sight.rows(build_tree([list(each.ids)]), each.start) for each in extensions]
        lengths, rows = [len(part.ids) for part in parts], len(going_on)
        layout = self._prefill_layout(extensions)
        if going_on:
            tokens, seating, shifts = self._next_tokens(going_on)
            decoding = DecodeLayout(self._pool, seating)
            parts.insert(0, Rows(tokens, (decoding.positions + shifts).expand(self._sight.axes, -1)))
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
        return PrefillLayout(self._layout(tree), tree, pages, self._pool, self._device)
