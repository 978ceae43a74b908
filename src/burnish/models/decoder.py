"""The fast tier's decoder: the passes that fill the cache with contexts and replies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.records import Call, shared_length
from burnish.core.tree import Tree, build_tree
from burnish.kernels.cache import Pool, PrefillLayout
from burnish.kernels.decode import DecodeLayout, Prompt, Seat, Seating
from burnish.kernels.extend import ExtendLayout, Extension, JoinedLayout
from burnish.kernels.graphs import Graphs, graph_size
from burnish.kernels.layout import Layout
from burnish.models.prefixes import Prefixes

PREFILL_TOKENS = {"cpu": 2048, "cuda": 16384}
LONGEST_BURST = 16


class PagedDecoder:
    def __init__(
        self,
        run: Callable[[Any, Any, Layout], Tensor],
        layout: Callable[[Tree], Layout],
        device: torch.device,
        graphs: bool,
        cache_tokens: int,
    ) -> None:
        self._run, self._layout, self._device = run, layout, device
        self._pool = pool = Pool()
        self._prefixes = Prefixes(pool, cache_tokens)
        self._last_hidden: WeakKeyDictionary[Prompt, Tensor] = WeakKeyDictionary()
        self._calls: Sequence[Call] = ()
        self._burst: Seating | None = None

        def decode(ids: Tensor, *tables: Tensor) -> Tensor:  # not a method, whose cycle would keep the pool alive
            layout = DecodeLayout(pool, Seating(*tables), whole=not graphs)
            return run(ids, layout.positions, layout)

        self._plain, self._graphs = decode, Graphs(decode) if graphs else None

    def continues(self, context: Sequence[int]) -> bool:
        return self._prefixes.continues(tuple(context))

    def expect_returns(self) -> None:
        self._prefixes.grows = True

    def leave(self, call: Call, finished: bool) -> None:
        self._prefixes.leave(call, keep=finished)

    def forget_prompts(self) -> None:
        self._prefixes.forget()
        if self._graphs:
            self._graphs.drop()

    def step(self, calls: Sequence[Call]) -> Tensor:
        self._calls, self._burst, live = calls, None, self._prefixes.live
        going_on, arrivals = [call for call in calls if call in live], [call for call in calls if call not in live]
        if not arrivals:
            return self._decode(*self._next_tokens(calls))
        before = self._pool.pages
        passes = list(self._passes(self._prefixes.seat(arrivals)))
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
        burst = self._burst or self._seating(self._calls, back=0, ahead=LONGEST_BURST)
        self._burst = replace(burst, written=burst.written + 1)
        return self._decode(ids, burst)

    def _next_tokens(self, calls: Sequence[Call]) -> tuple[Tensor, Seating]:
        ids = torch.tensor([call.sampled_ids[-1] for call in calls], device=self._device)
        return ids, self._seating(calls, back=1, ahead=1)

    def _seating(self, calls: Sequence[Call], back: int, ahead: int) -> Seating:
        live = self._prefixes.live
        seats = [Seat(live[call].prompt, live[call].pages, len(call.sampled_ids) - back) for call in calls]
        return Seating.of(seats, ahead, self._device, graph_size if self._graphs else int)

    def _decode(self, ids: Tensor, seating: Seating) -> Tensor:
        if self._graphs is None:
            return self._plain(ids, *seating.tensors())
        return self._graphs([F.pad(ids, (0, len(seating.written) - len(ids))), *seating.tensors()])[: len(ids)]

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
        ids = torch.tensor([token for each in extensions for token in each.ids[each.start :]], device=self._device)
        spans = [np.arange(each.start, len(each.ids)) for each in extensions]
        positions, rows = torch.as_tensor(np.concatenate(spans), device=self._device), len(going_on)
        layout = self._prefill_layout(extensions)
        if going_on:
            tokens, seating = self._next_tokens(going_on)
            decoding = DecodeLayout(self._pool, seating)
            ids, positions = torch.cat([tokens, ids]), torch.cat([decoding.positions, positions])
            layout = JoinedLayout(decoding, rows, layout)
        hidden = self._run(ids, positions, layout)
        last = hidden[(rows - 1 + np.cumsum(list(map(len, spans)))).tolist()]
        self._last_hidden.update((each.prompt, state.clone()) for each, state in zip(extensions, last, strict=True))
        return hidden[:rows]

    def _prefill_layout(self, extensions: list[Extension]) -> Layout:
        """Contexts that owe nothing to the cache are a tree, whose rows are theirs because they are sorted."""
        earlier = [(), *(each.ids for each in extensions[:-1])]
        if any(each.start != shared_length(ids, each.ids) for ids, each in zip(earlier, extensions, strict=True)):
            return ExtendLayout(self._pool, extensions, self._device)
        tree, pages = build_tree([list(each.ids) for each in extensions]), [each.prompt.pages for each in extensions]
        return PrefillLayout(self._layout(tree), tree, pages, self._pool, self._device)
