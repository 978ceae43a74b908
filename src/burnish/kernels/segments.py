"""This module cuts a pass's rows into segments, along which a recurrent layer carries its state.

A segment is a run of adjacent rows with no branch inside it. It continues one state, and ends in another. States are
numbered: first come those that are given, of which number 0 is the empty one, and then the end of each segment in turn.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.core.targets import Array
from burnish.core.tree import Tree

CHUNK = 64  # the most rows in a segment of `Segments.chunked`
SHORT_CHUNK = 32  # the same for `Segments.finely_chunked`, which is the CHUNK of the C kernels


class Windows(NamedTuple):
    """Windows say what a causal convolution reads. They index the given states' last inputs, and then the rows."""

    rows: Tensor  # for each segment in turn, the taps - 1 inputs before it and then its own
    first: Tensor  # [rows]: where each row's window begins in `rows`
    kept: Tensor  # [kept states, taps - 1]: the last inputs of each state that is kept


@dataclass(frozen=True)
class Level:
    """A Level holds the segments that have equally many ancestors, and so can be computed together."""

    lengths: list[int]
    parents: Tensor  # each segment's parent, as a place in the level before or among the given states
    kept: dict[int, int]  # the place in this level of each state that is kept, by its number

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return where each segment begins and the last one ends, on the device and on the host."""
        bounds = torch.tensor([0, *self.lengths]).cumsum(0)
        return bounds.to(self.parents.device), bounds

    @cached_property
    def padded(self) -> list[Tensor]:
        """Return the level's rows with each segment padded by the row after the last, and where the real ones are."""
        real = (np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]).ravel()
        rows = np.where(real, real.cumsum() - 1, real.sum())
        return [torch.as_tensor(column, device=self.parents.device) for column in (rows, np.flatnonzero(real))]


@dataclass(frozen=True)
class Segments:
    """Segments cover a pass's rows in order. What kernels derive from them is made once for all layers."""

    lengths: list[int]
    parents: list[int]  # the number of the state that each segment continues, which is less than that of its end
    taps: int
    device: torch.device
    given: int = 1
    kept: tuple[int, ...] = ()  # the numbers of the states that are wanted after the pass

    @classmethod
    def of_tree(cls, tree: Tree, taps: int, device: torch.device) -> "Segments":
        """Cut a tree at its branches. A row goes on with the row before it if it is that row's only child."""
        starts = np.flatnonzero(np.diff(tree.end, prepend=-1)).tolist()
        parents, ancestors = [], [(0, len(tree.end))]  # each one's state, and the end of its subtree
        for number, start in enumerate(starts, 1):
            while ancestors[-1][1] <= start:
                ancestors.pop()
            parents.append(ancestors[-1][0])
            ancestors.append((number, tree.end[start]))
        return cls(np.diff([*starts, len(tree.end)]).tolist(), parents, taps, device)

    @cached_property
    def chunked(self) -> "Segments":
        """Return the same rows, cut further so that no segment is longer than CHUNK."""
        return self._cut(CHUNK)

    @cached_property
    def finely_chunked(self) -> "Segments":
        """Return the same rows, cut further so that no segment is longer than SHORT_CHUNK."""
        return self._cut(SHORT_CHUNK)

    def _cut(self, most: int) -> "Segments":
        lengths, parents, numbers = [], [], list(range(self.given))
        for length, parent in zip(self.lengths, self.parents, strict=True):
            state = numbers[parent]
            for start in range(0, length, most):
                lengths.append(min(most, length - start))
                parents.append(state)
                state = self.given + len(lengths) - 1
            numbers.append(state)
        return replace(self, lengths=lengths, parents=parents, kept=tuple(numbers[each] for each in self.kept))

    @cached_property
    def table(self) -> list[Tensor]:
        """Return each segment's first row and one past the last row, and `parents` and `kept`, as tensors."""
        return [self._tensor(column) for column in (np.cumsum([0, *self.lengths]), self.parents, self.kept)]

    @cached_property
    def windows(self) -> Windows:
        reach = self.taps - 1
        last, lines = list(np.arange(self.given * reach).reshape(self.given, reach)), []
        for rows, parent in zip(self._rows, self.parents, strict=True):
            lines.append(np.concatenate([last[parent], self.given * reach + rows]))
            last.append(lines[-1][len(rows) :])
        first = np.concatenate([rows + number * reach for number, rows in enumerate(self._rows)])
        return Windows(*map(self._tensor, (np.concatenate(lines), first, [last[each] for each in self.kept])))

    @cached_property
    def levels(self) -> list[Level]:
        levels, places = [], {number: number for number in range(self.given)}
        for members in self._members:
            parents = self._tensor([places[self.parents[each]] for each in members])
            places = {self.given + each: place for place, each in enumerate(members)}
            kept = {number: places[number] for number in self.kept if number in places}
            levels.append(Level([self.lengths[each] for each in members], parents, kept))
        return levels

    @cached_property
    def level_order(self) -> tuple[Tensor, Tensor]:
        """Return the rows of each level in turn, and the permutation that puts them back."""
        order = np.concatenate([self._rows[each] for members in self._members for each in members])
        return self._tensor(order), self._tensor(order.argsort())

    @cached_property
    def _members(self) -> list[list[int]]:
        """Return the segments of each level."""
        depths, members = [0] * self.given, dict[int, list[int]]()
        for segment, parent in enumerate(self.parents):
            depths.append(depths[parent] + 1)
            members.setdefault(depths[-1], []).append(segment)
        return list(members.values())

    @cached_property
    def _rows(self) -> list[Array]:
        return np.split(np.arange(sum(self.lengths)), np.cumsum(self.lengths)[:-1])

    def _tensor(self, column: object) -> Tensor:
        return torch.as_tensor(np.array(column, dtype=np.int64), device=self.device)
