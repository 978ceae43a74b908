"""A paged key-value cache, and the layout that fills it with prompts."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burnish.core.targets import Array
from burnish.core.tree import Tree
from burnish.kernels.attention import PAGE, Layout, Rule, pages_for
from burnish.kernels.device import device_of

SPARE_PAGE = 0  # never handed out: tables are filled up with it


@dataclass(frozen=True, eq=False)
class Prompt:
    length: int
    pages: list[int]


class Pool:
    """For each layer, keys [pages, kv_heads, dim, PAGE] and values [pages, kv_heads, PAGE, dim rounded up to PAGE].

    A layer's tensors are made when it first asks, so nothing here needs to know the model's shapes or type.
    """

    def __init__(self) -> None:
        self._addresses: dict[object, Tensor] = {}
        self.moves = 0  # how often the tensors have been given up for others
        self.clear()

    def clear(self) -> None:
        """Give up every page, and all of the memory."""
        self._layers: dict[object, list[Tensor]] = {}
        self._free: list[int] = []
        self._holders = [1]  # how many hold each page that was ever handed out
        self.pages = 1  # that the tensors have room for
        self.moves += 1

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free) - 1

    @property
    def overflows(self) -> bool:
        """Whether a page has been handed out that the tensors have no room for."""
        return len(self._holders) > self.pages

    def reserve(self, count: int = 0, most: int = sys.maxsize) -> None:
        """Make room for each page taken and, within `most`, for `count` more. That is a copy, so it overshoots."""
        wanted = min(max(1 + self.used + count, self.pages + self.pages // 4), 1 + most)
        self.pages, self.moves = max(len(self._holders), wanted, self.pages), self.moves + 1
        for layer, pair in self._layers.items():
            for index, stored in enumerate(pair):
                pair[index] = stored.new_empty_strided((self.pages, *stored.shape[1:]), stored.stride())
                pair[index][: len(stored)], pair[index][len(stored) :] = stored, 0
            self._note_addresses(layer)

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
            pages, dim = (self.pages, key.shape[1]), key.shape[2]
            by_token = device_of(key.device).keys_by_token
            keys = key.new_zeros(*pages, PAGE, dim).mT if by_token else key.new_zeros(*pages, dim, PAGE)
            self._layers[layer] = [keys, value.new_zeros(*pages, PAGE, PAGE * pages_for(value.shape[2]))]
            self._note_addresses(layer)
        return self._layers[layer]

    def addresses(self, layer: object) -> Tensor:
        """Return a tensor on the device that always holds the addresses of a layer's keys and values.

        A graph that finds the pool through it stays valid when the pool grows, or is cleared and made again.
        """
        if layer not in self._addresses:
            self._addresses[layer] = self._layers[layer][0].new_empty(2, dtype=torch.int64)
            self._note_addresses(layer)
        return self._addresses[layer]

    def _note_addresses(self, layer: object) -> None:
        if layer in self._addresses:
            self._addresses[layer].copy_(torch.tensor([stored.data_ptr() for stored in self._layers[layer]]))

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


def gathered_keys(keys: Tensor, pages: Tensor) -> Tensor:
    """Return the keys of pages [tables, width] as [tables, kv_heads, dim, tokens], in fp32."""
    return keys[pages].permute(0, 2, 3, 1, 4).flatten(3).float()


def gathered_values(values: Tensor, pages: Tensor) -> Tensor:
    """Return the values of pages [tables, width] as [tables, kv_heads, tokens, dim], in fp32."""
    return values[pages].transpose(1, 2).flatten(2, 3).float()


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
