"""Routes say which experts of a mixture the sampler chose for each token, so that the learner can use the same ones.

They are the largest part of a call, so they are held as small integers, in pieces that calls share, and not stored.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

BLOCK = 256  # the most tokens in a piece that `Routes.deduplicated` returns
_blocks: WeakValueDictionary[bytes, NDArray[Any]] = WeakValueDictionary()  # those that this process holds, by digest


@dataclass(frozen=True, eq=False)
class Routes:
    """Routes hold the experts of a sequence's tokens from position `start` on. A piece is [tokens, routers, chosen]."""

    pieces: tuple[NDArray[Any], ...] = ()
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + sum(map(len, self.pieces))

    def placed(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield each piece after the position of its first token."""
        position = self.start
        for piece in self.pieces:
            yield position, piece
            position += len(piece)

    def cut(self, start: int, stop: int) -> Routes:
        """Return the routes of the positions from `start` up to `stop`. A piece that is kept whole stays shared."""
        pieces = []
        for position, piece in self.placed():
            low, high = max(start - position, 0), min(stop - position, len(piece))
            if low < high:
                pieces.append(piece if high - low == len(piece) else piece[low:high])
        return Routes(tuple(pieces), max(start, self.start))

    def then(self, later: Routes) -> Routes:
        """Return these routes, and then those of `later` that lie beyond them. After a gap, only `later` is left."""
        if not self.pieces or later.start > self.stop:
            return later
        return Routes(self.pieces + later.cut(self.stop, later.stop).pieces, self.start)

    def deduplicated(self) -> Routes:
        """Return the same routes, in blocks that are held only once in this process, as a group's prompt then is."""
        blocks = (piece[start : start + BLOCK] for piece in self.pieces for start in range(0, len(piece), BLOCK))
        return Routes(tuple(map(_held_once, blocks)), self.start)


def _held_once(block: NDArray[Any]) -> NDArray[Any]:
    block = block.copy()
    return _blocks.setdefault(hashlib.sha256(f"{block.shape}".encode() + block.tobytes()).digest(), block)


class TreeRoutes(NamedTuple):
    """TreeRoutes hold the experts to replay for each row of a token tree."""

    experts: NDArray[Any]  # [rows, routers, chosen]
    known: NDArray[Any]  # [rows]; a row that no sampler reported routes for itself


class BatchRoutes:
    """BatchRoutes give one routing to each row of a whole batch's token tree, so no split of the batch changes it.

    Calls that share a row may disagree on it, if the sampler read it twice. A call that drew a token from the row's
    output wins over one that only had the row in its context, and otherwise the earlier call of the batch wins.
    """

    def __init__(self, paths: list[NDArray[Any]], numbers: list[int], reports: Sequence[tuple[Routes, int]]) -> None:
        """Take the tree's paths and, for each call, the number of its path, its routes and its context's length."""
        self._paths, self._numbers = paths, numbers
        self._pieces: list[NDArray[Any]] = []
        # For each row, these say which piece has its routing, and where in it.
        self._piece, self._offset = np.full((2, 1 + max(path.max() for path in paths)), -1, np.int32)
        for only_replies in (True, False):
            seen: set[tuple[int, int]] = set()
            for number, (routes, context_length) in zip(numbers, reports, strict=True):
                for position, piece in routes.placed():
                    first = max(context_length - 1 - position, 0) if only_replies else 0
                    rows = paths[number][position + first : position + len(piece)]
                    if len(rows) and (key := (id(piece), int(rows[-1]))) not in seen:
                        seen.update(() if first else [key])
                        free = np.flatnonzero(self._piece[rows] < 0)
                        self._piece[rows[free]], self._offset[rows[free]] = len(self._pieces), first + free
                        self._pieces.append(piece)

    def of_tree(self, rows: int, paths: Sequence[NDArray[Any]], calls: Sequence[int]) -> TreeRoutes:
        """Return the routes of a tree of some of the batch's calls, given each one's path in it and its number."""
        in_batch = np.empty(rows, np.int64)
        for path, call in zip(paths, calls, strict=True):
            in_batch[path] = self._paths[self._numbers[call]][: len(path)]
        piece, offset = self._piece[in_batch], self._offset[in_batch]
        experts = np.zeros((rows, *self._pieces[0].shape[1:]), self._pieces[0].dtype)
        order = np.argsort(piece, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(piece[order])) + 1):
            if piece[own[0]] >= 0:
                experts[own] = self._pieces[piece[own[0]]][offset[own]]
        return TreeRoutes(experts, piece >= 0)
