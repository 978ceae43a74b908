"""A RouteLog collects the experts that the embedded sampler chose, for prompts, cached prefixes and replies alike.

Routers write into a buffer that never moves, so a CUDA graph fills it too. The decoder says whose rows each pass had,
and they all reach the host in one copy, after the burst.
"""

import contextlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from burnish.core.records import Call
from burnish.core.routes import Routes
from burnish.core.tree import input_length
from burnish.models.replay import Routing, recording

SMALLEST_BUFFER = 8  # as a power of two, in rows


@dataclass(eq=False)
class _Sequence:
    """A _Sequence has the routes of some first tokens of its `source`, and then those of its own tokens."""

    source: "tuple[_Sequence, int] | None" = None
    routes: Routes = field(default_factory=Routes)
    added: bytearray = field(default_factory=bytearray)  # rows that `routes` does not have yet


class RouteLog:
    """A RouteLog is the embedded engine's RouteRecorder. It holds an owner's routes for as long as the owner lives."""

    def __init__(self, routing: Routing, network: Any) -> None:
        self._routing, self._routers = routing, list(map(network.get_submodule, routing.names))
        self._buffers: dict[int, Tensor] = {}  # A batch that is padded for a graph has the same one as it had before.
        self._row_shape: tuple[int, ...] = ()
        self._sequences: WeakKeyDictionary[Any, _Sequence] = WeakKeyDictionary()
        self._on_device: list[tuple[Tensor, list[tuple[_Sequence | None, int]]]] = []
        # A reply has a sequence for each time that it began or resumed, under the first position that it decides.
        self._replies: WeakKeyDictionary[Call, list[tuple[int, _Sequence]]] = WeakKeyDictionary()

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which a burst is decoded. The passes of a burst that failed are forgotten."""
        self._on_device.clear()
        return recording(self._routing, self._routers, self._write)

    def fork(self, owner: Any, source: Any, length: int = sys.maxsize) -> None:
        self._sequence(owner).source = self._sequence(source), length

    def share(self, owner: Any, other: Any) -> None:
        self._sequences[owner] = self._sequence(other)

    def note(self, parts: Iterable[tuple[Any, int]]) -> None:
        owned = [(None if owner is None else self._sequence(owner), count) for owner, count in parts]
        rows = sum(count for _, count in owned)
        self._on_device.append((self._buffers[_size_for(rows)][:rows].clone(), owned))

    def end_burst(self, replies: Iterable[tuple[Call, Call]]) -> None:
        """Bring a burst's routes to the host. Give each reply's call, and the piece of it that the decoder has."""
        if self._on_device:
            rows, start = torch.cat([rows for rows, _ in self._on_device]).cpu().numpy(), 0
            for sequence, count in (part for _, owned in self._on_device for part in owned):
                if sequence is not None:
                    sequence.added += rows[start : start + count].tobytes()
                    if sequence.source is not None:  # In this order, no chain of sources grows long.
                        self._routes(sequence)
                start += count
            self._on_device.clear()
        for call, piece in replies:
            if not piece.sampled_ids:
                first = 0 if piece is call else piece.context_length - 1
                self._replies.setdefault(call, []).append((first, self._sequences[piece]))

    def of_reply(self, call: Call, start: int) -> Routes:
        """Return the routes of a call that has ended, from a position on. A token read twice keeps its first."""
        routes, stretches = Routes(), [*self._replies.pop(call), (input_length(call), _Sequence())]
        self._sequences.pop(call)
        for (first, sequence), (stop, _) in pairwise(stretches):
            routes = routes.then(self._routes(sequence).cut(max(first, start), stop))
        return routes

    def _sequence(self, owner: Any) -> _Sequence:
        return self._sequences.get(owner) or self._sequences.setdefault(owner, _Sequence())

    def _routes(self, sequence: _Sequence) -> Routes:
        if sequence.source is not None:
            (source, length), sequence.source = sequence.source, None
            sequence.routes = self._routes(source).cut(0, length)
        if sequence.added:
            piece = np.frombuffer(bytes(sequence.added), self._routing.dtype).reshape(-1, *self._row_shape)
            sequence.routes, sequence.added = Routes((*sequence.routes.pieces, piece)), bytearray()
        return sequence.routes

    def _write(self, router: int, experts: Tensor) -> None:
        if (size := _size_for(len(experts))) not in self._buffers:
            self._row_shape, dtype = (len(self._routers), experts.shape[1]), np.dtype(self._routing.dtype).name
            self._buffers[size] = experts.new_zeros(size, *self._row_shape, dtype=getattr(torch, dtype))
        self._buffers[size][: len(experts), router].copy_(experts)


def _size_for(rows: int) -> int:
    return 1 << max((rows - 1).bit_length(), SMALLEST_BUFFER)
