"""This module caches and forks a hybrid's recurrent states, beside the pages of its keys and values.

Keys and values can be cut back to any token, but a state cannot. So a context resumes from the latest state that was
kept on its path, and reads again whatever lies between. These states are kept, while there is room:

- the end of each prompt, which its replies fork from, and each place where a prompt leaves an earlier one;
- MARGIN tokens before a prompt's end, since a template that drops reasoning also drops the tag that opened it;
- the end of each reply, unless a burst has taken the state past it;
- two more in each reply, MARGIN or more tokens apart, for after a burst and for a template that trims the reply.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.records import Call, shared_length
from burnish.kernels.attention import Layout
from burnish.kernels.cache import Pool
from burnish.kernels.paged import BlockTable, Extension, decode_attention
from burnish.kernels.recurrent import JoinedStateLayout, ScanLayout, StateLayout, StepLayout, delta_step
from burnish.kernels.segments import Segments
from burnish.models.decoder import PagedDecoder, PrefixCache
from burnish.models.hybrid import delta_shape, recurrent_layers
from burnish.models.vision import Rows, VisionInputs

MARGIN = 16
STATES_OF_A_CALL = 5  # the most that a call with a prompt of its own leaves, not counting branches


@dataclass(eq=False)
class State:
    """A State is what the recurrent layers hold after the first `length` tokens of `ids`."""

    make: Callable[[], Tensor]
    length: int
    ids: tuple[int, ...] = ()  # empty while a reply is in flight, when no other call may use its states

    @cached_property
    def values(self) -> Tensor:
        """Return the state's tensor. It takes memory only from the pass that writes it."""
        return self.make()

    def begins(self, ids: tuple[int, ...]) -> bool:
        """Return whether this is the state of a prefix of `ids`. The last token rules out most states at once."""
        last = slice(self.length - 1, self.length)
        return self.ids[last] == ids[last] and self.ids[: self.length] == ids[: self.length]


@dataclass
class Reading:
    """A Reading says which state a new prompt resumes from, and which states to write on the way to its end."""

    source: State | None
    # A state that is evicted before it is written, and that no call is waiting for, is never made.
    targets: WeakValueDictionary[int, State] = field(default_factory=WeakValueDictionary)

    @property
    def start(self) -> int:
        return self.source.length if self.source else 0


@dataclass
class Reply:
    """A Reply holds the state of a call in flight."""

    state: State  # its prompt's, until it decodes a token
    forked_at: int | None = None  # the length at which it last moved to a new state
    earlier: WeakValueDictionary[int, State] = field(default_factory=WeakValueDictionary)  # those it left, by length


class HybridCache(PrefixCache):
    """A HybridCache is a PrefixCache that reuses a prefix only as far as it has a state for it."""

    def __init__(self, pool: Pool, make: Callable[[], Tensor], growth: int = sys.maxsize) -> None:
        super().__init__(pool, growth=growth)
        self._make, self.most_states = make, sys.maxsize
        self._kept: dict[State, None] = {}  # least recently used first
        self._replies: dict[Call, Reply] = {}
        self._most_live = 0
        self._ends: dict[tuple[int, ...], State] = {}  # of the contexts that are being allocated
        self.readings: dict[tuple[int, ...], Reading] = {}  # of the prompts that are yet to be filled, in order

    def allocate(self, calls: Sequence[Call], burst: int = 1) -> list[Extension]:
        extensions = super().allocate(calls, burst)
        for call in calls:
            if call not in self._replies:
                self._replies[call] = Reply(self._keep(self._ends[self.live[call].ids]))
        self._ends.clear()
        self._evict()
        return extensions

    def leave(self, call: Call, keep: bool) -> None:
        entry, reply = self.live[call], self._replies.pop(call)
        super().leave(call, keep)
        if reply.forked_at is not None:
            for state in (*reply.earlier.values(), reply.state):
                self._kept.pop(state, None)
                if keep and state.length <= len(entry.ids):  # A burst may have gone on past the reply's end.
                    self._keep(state).ids = entry.ids

    def move_on(self, calls: Sequence[Call]) -> tuple[list[State], list[State]]:
        """Return the state that each call's next token reads, and the one that it and the rest of a burst write.

        Where the two differ the first stays as it is, so forking or keeping a state costs no copy.
        """
        replies = [self._replies[call] for call in calls]
        sources = [reply.state for reply in replies]
        for reply in replies:
            if reply.forked_at is None or reply.state.length >= reply.forked_at + MARGIN:
                self._fork(reply)
        self._evict()
        return sources, [reply.state for reply in replies]

    def _fork(self, reply: Reply) -> None:
        """Move a reply to a new state. If it has left two behind already, the older one gives up its tensor."""
        left, reply.state = reply.state, State(self._make, reply.state.length)
        if len(reply.earlier) == 2:
            oldest = reply.earlier.pop(min(reply.earlier))
            self._kept.pop(oldest, None)
            reply.state.values = oldest.values
        if reply.forked_at is not None:
            reply.earlier[left.length] = self._keep(left)
        reply.forked_at = left.length

    def _reusable(self, ids: tuple[int, ...], most: int) -> int:
        source = self._latest_state(ids, most)
        reading = Reading(source and self._keep(source))
        if source and source.length == len(ids):
            self._ends[ids] = source
            return len(ids)
        for length in sorted({most, len(ids) - MARGIN, len(ids)}):
            if length > reading.start:
                reading.targets[length] = self._keep(State(self._make, length, ids))
        self._ends[ids], self.readings[ids] = reading.targets[len(ids)], reading
        return reading.start

    def _latest_state(self, ids: tuple[int, ...], most: int) -> State | None:
        """Return the latest state within `most` tokens of `ids`: one that is kept, or one that a new prompt passes."""
        latest, length = None, 0
        for state in self._kept:
            if length < state.length <= most and state.ids and state.begins(ids):
                latest, length = state, state.length
        for other, reading in reversed(self.readings.items()):  # These are sorted, so each shares less than the last.
            if (most := min(most, shared_length(other, ids))) <= length:
                break
            if most > reading.start:
                return reading.targets.setdefault(most, State(self._make, most, ids))
        return latest

    def _keep(self, state: State) -> State:
        """Keep a state, as the most recently used."""
        self._kept[state] = self._kept.pop(state, None)
        return state

    def _evict(self) -> None:
        """Make room for a state for each call in flight. Unless later turns are expected, keep only one batch's."""
        self._most_live = max(self._most_live, len(self.live))
        room = self.most_states if self.grows else min(self.most_states, STATES_OF_A_CALL * self._most_live)
        while self._kept and len(self._kept) + len(self.live) > room:
            del self._kept[next(iter(self._kept))]


@dataclass
class _Pass:
    """A _Pass holds the StateLayout of the pass that is about to run."""

    layout: StateLayout | None = None


class HybridDecoder(PagedDecoder):
    """A HybridDecoder is a PagedDecoder that also gives each pass a StateLayout."""

    _prefix_cache: HybridCache

    def __init__(self, run: Callable[..., Tensor], vision_inputs: VisionInputs, text: Any, state_tokens: int) -> None:
        """Decode a model whose text config is `text`, and whose state is as large as `state_tokens` tokens' cache."""
        self._shape, self._state_tokens = delta_shape(text), state_tokens
        size = recurrent_layers(text), self._shape.size
        self._make = partial(torch.empty, size, dtype=torch.float32, device=vision_inputs.device)
        self._addresses: dict[int, Tensor] = {}  # where the graph for each number of rows reads its states' addresses
        self._pass = current = _Pass()

        # This is not a method, for the same reason as the base class's `decode`.
        def run_with_states(rows: Rows, layout: Layout) -> Tensor:
            return run(rows, layout, state_layout=current.layout)

        super().__init__(run_with_states, vision_inputs)

    def limit(self, cache_tokens: int, expects_returns: bool) -> None:
        """Bound the pages to `cache_tokens`, and the states to as much memory again."""
        super().limit(cache_tokens, expects_returns)
        self._prefix_cache.most_states = cache_tokens // self._state_tokens

    def clear(self) -> None:
        super().clear()
        self._prefix_cache = HybridCache(self._pool, self._make, self._growth)
        self._batch: Sequence[Call] = ()  # the calls of the last block table
        self._step: tuple[StepLayout, list[State]] | None = None  # the layout of their last token, and their states
        self._pass.layout = None

    def _block_table(self, calls: Sequence[Call], back: int) -> tuple[BlockTable, Tensor]:
        self._batch, self._step = calls, None
        return super()._block_table(calls, back)

    def _step_layout(self, calls: Sequence[Call], rows: int) -> StepLayout:
        """Return the layout of the calls' next token, and count that token as read."""
        self._pass.layout = None  # The last pass's may hold states that have been evicted.
        if self._step:
            layout, targets = self._step[0].following(), self._step[1]
        else:
            sources, targets = self._prefix_cache.move_on(calls)
            layout = StepLayout.of(
                self._shape, [each.values for each in sources], [each.values for each in targets], rows
            )
        for state in targets:
            state.length += 1
        self._step = layout, targets
        return layout

    def _decode(self, ids: Tensor, block_table: BlockTable, shifts: Tensor) -> Tensor:
        rows = len(shifts)
        layout, padded = self._step_layout(self._batch, rows), F.pad(ids, (0, rows - len(ids)))
        if self._graphs and rows not in self._addresses:
            self._record(layout.read_only(), padded, block_table, shifts)
        if self._graphs is None:
            self._pass.layout = layout
            return self._plain(padded, shifts, *block_table)[: len(ids)]
        self._pass.layout = replace(layout, addresses=self._addresses[rows].copy_(layout.addresses))
        return self._graphs([padded, shifts, *block_table.addressed()])[: len(ids)]

    def _record(self, layout: StepLayout, ids: Tensor, block_table: BlockTable, shifts: Tensor) -> None:
        """Record a graph, or give graphs up. Recording runs the pass several times, so `layout` must write no state."""
        self._pass.layout = layout
        if not self._addresses:
            self._plain(ids, shifts, *block_table)  # This shows whether the kernels work on this GPU.
        if self._graphs and decode_attention.is_tuned and delta_step.is_tuned:
            self._graphs([ids, shifts, *block_table.addressed()])
            self._addresses[len(ids)] = layout.addresses
        else:  # A graph of a twin would hold the address of every state.
            self._graphs = None

    def _prefill(self, extensions: list[Extension], running: Sequence[Call]) -> Tensor:
        self._step, self._pass.layout = None, None
        layout: StateLayout = self._scan_layout(extensions)
        if running:
            layout = JoinedStateLayout(self._step_layout(running, len(running)), len(running), layout)
        self._pass.layout = layout
        return super()._prefill(extensions, running)

    def _scan_layout(self, extensions: list[Extension]) -> ScanLayout:
        """Cut the extensions' rows into segments, at each state that is to be written."""
        readings = [self._prefix_cache.readings.pop(each.ids) for each in extensions]
        by_reading = [[each.targets[length] for length in sorted(each.targets)] for each in readings]
        targets = [state for states in by_reading for state in states]
        sources = [state for state in dict.fromkeys(each.source for each in readings) if state and state not in targets]
        numbers = {state: number for number, state in enumerate([None, *sources, *targets])}
        before = [state for each, own in zip(readings, by_reading, strict=True) for state in (each.source, *own[:-1])]
        lengths = [end.length - (start.length if start else 0) for start, end in zip(before, targets, strict=True)]
        parents, kept = [numbers[state] for state in before], tuple(numbers[state] for state in targets)
        segments = Segments(lengths, parents, self._shape.taps, self._device, 1 + len(sources), kept)
        return ScanLayout(self._shape, segments, [each.values for each in sources], [each.values for each in targets])
