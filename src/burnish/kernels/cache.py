"""A paged key-value cache, and the layout that fills it with prompts."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burnish.core.targets import Array
from burnish.core.tree import Tree
from burnish.kernels.layout import PAGE, Layout, Rule, pages_for

SPARE_PAGE = 0  # never handed out: tables are filled up with it


@dataclass(frozen=True, eq=False)
class Prompt:
    length: int
    pages: list[int]


class Pool:
    """For each layer, keys [pages, kv_heads, dim, PAGE] and values [pages, kv_heads, PAGE, dim rounded up to PAGE].

    A layer's tensors are made when it first asks, so nothing here needs to know the model's shapes.
    """

    def __init__(self) -> None:
        self._layers: dict[object, list[Tensor]] = {}
        self._free: list[int] = []
        self._holders = [1]  # how many hold each page that was ever handed out
        self.pages = 1  # that the tensors have room for

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free) - 1

    def reserve(self, count: int = 0, most: int = sys.maxsize) -> None:
        """Make room for every page taken, and `count` more. That copies the pool, so it overshoots, up to `most`."""
        needed = max(len(self._holders), 1 + self.used + count)
        if needed <= self.pages:
            return
        added = max(needed, min(self.pages + self.pages // 4, 1 + most)) - self.pages
        self.pages += added
        for pair in self._layers.values():
            for index, stored in enumerate(pair):
                pair[index] = torch.cat([stored, stored.new_zeros(added, *stored.shape[1:])])

    def take(self, tokens: int) -> list[int]:
        """They may lie beyond the tensors until the next `reserve`."""
        count = pages_for(tokens)
        missing = max(count - len(self._free), 0)
        self._free[:0] = reversed(range(len(self._holders), len(self._holders) + missing))
        self._holders += [0] * missing
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        """A page is free again once it has been given back for each time that it was taken or shared."""
        for page in pages:
            self._holders[page] += 1
        return pages

    def give_back(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)

    def layer(self, layer: object, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer not in self._layers:
            # Zeros, because the twin multiplies a hidden value by its weight of 0.
            keys = key.new_zeros(self.pages, *key.shape[1:], PAGE)
            self._layers[layer] = [keys, value.new_zeros(*keys.shape[:2], PAGE, PAGE * pages_for(value.shape[2]))]
        return self._layers[layer]

    def write(self, layer: object, key: Tensor, value: Tensor, page: Tensor, place: Tensor) -> list[Tensor]:
        keys, values = pair = self.layer(layer, key, value)
        keys[page, :, :, place] = key
        values[page, :, place, : value.shape[2]] = value
        return pair

    def copy(self, layer: object, source: list[Tensor], target: list[Tensor]) -> None:
        """From some places to others. All are read before any is written."""
        (keys, values), (page, place) = self._layers[layer], source
        self.write(layer, keys[page, :, :, place], values[page, :, place], *target)

    def copy_all_layers(self, sources: dict[int, int]) -> None:
        """Fill each slot from its source."""
        if sources:
            device = next(iter(self._layers.values()))[0].device
            source, target = (places(list(slots), device) for slots in (sources.values(), sources))
            for layer in self._layers:
                self.copy(layer, source, target)


def slots_of(pages: Sequence[int]) -> Array:
    """Where each token of these pages is: its page times PAGE, plus its place."""
    return (PAGE * np.array(pages, dtype=np.int64)[:, None] + np.arange(PAGE)).ravel()


def places(slots: Array | list[int], device: torch.device) -> list[Tensor]:
    """The page and the place of each slot."""
    return [torch.as_tensor(column, dtype=torch.int64, device=device) for column in np.divmod(slots, PAGE)]


def table(rows: Sequence[Sequence[int]], height: int, width: int, filler: int) -> np.ndarray:
    filled = np.full((height, width), filler, dtype=np.int64)
    for index, row in enumerate(rows):
        filled[index, : len(row)] = row[:width]
    return filled


def gathered(keys: Tensor, values: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
    """For pages [tables, width]: keys [tables, kv_heads, dim, tokens] and values [tables, kv_heads, tokens, dim]."""
    return keys[pages].permute(0, 2, 3, 1, 4).flatten(3), values[pages].transpose(1, 2).flatten(2, 3)


class PrefillLayout:
    """Reads a tree of prompts, and stores each of its paths in that prompt's pages."""

    def __init__(self, inner: Layout, tree: Tree, pages: Sequence[list[int]], pool: Pool, device: torch.device) -> None:
        self._inner, self._pool = inner, pool
        rows = np.concatenate(tree.paths)
        page = np.concatenate([np.repeat(own, PAGE)[: len(path)] for own, path in zip(pages, tree.paths, strict=True)])
        self._rows, self._page, self._place = (
            torch.as_tensor(column, device=device) for column in (rows, page, tree.depth[rows] % PAGE)
        )

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        self._pool.write(layer, key[self._rows], value[self._rows], self._page, self._place)
        return self._inner.attend(layer, query, key, value, rule)
