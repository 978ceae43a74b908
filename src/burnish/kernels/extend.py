"""This module attends for contexts whose prefix is in the KV cache already."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from burnish.core.targets import Array
from burnish.kernels.attention import BLOCK_ROWS, PAGE, AttentionParams, Layout, attention_weights, hide, pages_for
from burnish.kernels.cache import SPARE_PAGE, Pool, Prompt, gathered_keys, gathered_values, places, slots_of, table
from burnish.kernels.seam import Kernel

GATHERED_KEYS = 2**14  # how many keys the twin gathers at once


@dataclass(frozen=True)
class Extension:
    """An Extension says how to fill a prompt's pages: tokens before `start` are reused, and the rest computed."""

    ids: tuple[int, ...]
    prompt: Prompt
    start: int
    copied: dict[int, int]  # the source of each cache slot that is copied once another extension has computed it


class ExtendLayout:
    """An ExtendLayout's rows are each extension's new tokens in turn. A row sees its prompt up to itself."""

    def __init__(self, pool: Pool, extensions: Sequence[Extension], device: torch.device) -> None:
        self.pool, self._extensions, self._device = pool, extensions, device
        written = [slots_of(each.prompt.pages)[each.start : len(each.ids)] for each in extensions]
        self._written = places(np.concatenate(written), device)
        copied = {slot: source for each in extensions for slot, source in each.copied.items()}
        self._copied = [places(list(slots), device) for slots in (copied.values(), copied) if slots]
        pages = [each.prompt.pages for each in extensions]
        self.tables = torch.as_tensor(table(pages, len(pages), max(map(len, pages)), SPARE_PAGE), device=device)
        self._uploaded: dict[int, Tensor] = {}

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        self.pool.write(layer, key, value, *self._written)
        if self._copied:
            self.pool.copy(layer, *self._copied)
        return extend_attention(query, key, value, rule, self, layer)

    def blocks(self, size: int) -> Tensor:
        """Return the blocks of at most `size` rows, on the device."""
        if size not in self._uploaded:
            self._uploaded[size] = torch.as_tensor(self._blocks(size), device=self._device)
        return self._uploaded[size]

    def _blocks(self, size: int) -> Array:
        """Return [blocks, 4]: each block's first row, number of rows, first position and extension."""
        blocks, row = [], 0
        for number, each in enumerate(self._extensions):
            for position in range(each.start, len(each.ids), size):
                blocks.append((row, min(size, len(each.ids) - position), position, number))
                row += blocks[-1][1]
        return np.array(blocks, dtype=np.int64)

    @cached_property
    def batches(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Return the twin's batches of padded blocks: their rows, which rows are real, their positions and pages."""
        blocks, batches = self._blocks(BLOCK_ROWS), []
        at_once = max(GATHERED_KEYS // (PAGE * self.tables.shape[1]), 1)
        for first in range(0, len(blocks), at_once):
            row, count, position, number = blocks[first : first + at_once].T[:, :, None]
            steps = np.arange(count.max())
            offset = np.minimum(steps, count - 1)
            columns = row + offset, np.flatnonzero(steps < count), position + offset, number[:, 0]
            rows, real, positions, numbers = (torch.as_tensor(column, device=self._device) for column in columns)
            batches.append((rows, real, positions, self.tables[numbers, : pages_for((position + count).max())]))
        return batches


@Kernel
def extend_attention(
    query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams, layout: ExtendLayout, layer: object
) -> Tensor:
    """Attend over the pool, which holds these rows' own keys and values already."""
    keys, values = layout.pool.layer(layer, key, value)
    parts = [
        _attend(query[rows].float(), gathered_keys(keys, pages), gathered_values(values, pages), positions, rule)[real]
        for rows, real, positions, pages in layout.batches
    ]
    return torch.cat(parts)[..., : value.shape[2]].to(query.dtype)


def _attend(query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, rule: AttentionParams) -> Tensor:
    """Turn query [blocks, rows, heads, dim] into [blocks * rows, heads, dim rounded up to PAGE]."""
    (blocks, rows, heads, dim), kv_heads = query.shape, keys.shape[1]
    query = (query * rule.scale).transpose(1, 2).reshape(blocks, kv_heads, -1, dim)
    scores = query @ keys
    distance = positions[:, None, :, None] - torch.arange(scores.shape[3], device=scores.device)
    bias = hide((distance >= 0) & (distance < rule.reach))
    sinks = None if rule.sinks is None else rule.sinks[:, None, None]
    weights = attention_weights(scores.view(blocks, heads, rows, -1), bias, rule.softcap, sinks)
    mixed = weights.reshape(scores.shape) @ values
    return mixed.view(blocks, heads, rows, -1).transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True)
class JoinedLayout:
    """A JoinedLayout runs two layouts in one pass, so weights are read once. `first` gets the first `rows` rows."""

    first: Layout
    rows: int
    second: Layout

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        parts = (self.first, slice(self.rows)), (self.second, slice(self.rows, None))
        return torch.cat([layout.attend(layer, query[rows], key[rows], value[rows], rule) for layout, rows in parts])
