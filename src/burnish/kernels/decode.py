"""Attention for one new token of each reply. Replies to one prompt sit in parties, and a party reads it once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.core.targets import Array
from burnish.kernels.attention import PAGE, Rule, attention_weights, hide, pages_for
from burnish.kernels.cache import SPARE_PAGE, Pool, Prompt, gathered_keys, gathered_values, table
from burnish.kernels.seam import Kernel

LARGEST_PARTY = 8
GATHERED_KEYS = 2**16  # by the twin at once


@dataclass(frozen=True)
class Slot:
    """One reply, with how many of its tokens are in the cache."""

    prompt: Prompt
    pages: list[int]
    written: int


class AddressedBlockTable(NamedTuple):
    """The part of a seating whose shapes depend only on the number of rows."""

    lengths: Tensor
    written: Tensor
    prompt_tables: Tensor
    reply_tables: Tensor


class BlockTable(NamedTuple):
    """Where each row's keys are. Rows and parties that only fill up the shape use the spare page."""

    lengths: Tensor  # [rows], of the prompt
    written: Tensor  # [rows]
    prompt_tables: Tensor  # [rows]: the address of each row's line of `prompt_pages`
    reply_tables: Tensor  # [rows]: and of `reply_pages`
    seats: Tensor  # [rows]: each row's place in the flattened `parties`
    parties: Tensor  # [parties, size]: rows, filled up with -1
    prompt_pages: Tensor  # [parties, pages]
    reply_pages: Tensor  # [rows, pages]

    @classmethod
    def of(
        cls, seats: Sequence[Slot], ahead: int, device: torch.device, rounded: Callable[[int], int] = int
    ) -> "BlockTable":
        """For `ahead` tokens of each reply. Every size is `rounded`, so that a CUDA graph can serve many batches."""
        by_prompt = defaultdict(list)
        for row, seat in enumerate(seats):
            by_prompt[seat.prompt].append(row)
        size = rounded(min(max(map(len, by_prompt.values())), LARGEST_PARTY))
        parties = [rows[start : start + size] for rows in by_prompt.values() for start in range(0, len(rows), size)]
        party_count, row_count = rounded(len(parties)), rounded(len(seats))
        prompt_width = rounded(max(len(prompt.pages) for prompt in by_prompt))
        reply_width = rounded(pages_for(max(seat.written for seat in seats) + ahead))
        place = {row: number * size + index for number, rows in enumerate(parties) for index, row in enumerate(rows)}
        by_row = [(seat.prompt.length, seat.written, place[row]) for row, seat in enumerate(seats)]
        lengths, written, places = np.ascontiguousarray(table(by_row, row_count, 3, 0).T)
        upload = partial(torch.as_tensor, device=device)
        prompts = upload(
            table([seats[rows[0]].prompt.pages for rows in parties], party_count, prompt_width, SPARE_PAGE)
        )
        replies = upload(table([seat.pages for seat in seats], row_count, reply_width, SPARE_PAGE))
        addresses = _lines(prompts)[places // size], _lines(replies)
        columns = lengths, written, *addresses, places, table(parties, party_count, size, -1)
        return cls._make([*map(upload, columns), prompts, replies])

    def addressed(self) -> AddressedBlockTable:
        """Return what the paged kernel reads. It is valid for as long as this seating's tables are kept."""
        return AddressedBlockTable(self.lengths, self.written, self.prompt_tables, self.reply_tables)


def _lines(pages: Tensor) -> Array:
    """Return the address of each line of a table."""
    return pages.data_ptr() + pages.shape[1] * pages.element_size() * np.arange(len(pages))


class DecodeLayout:
    """For one forward pass. Each row sees its prompt, and then its own tokens."""

    def __init__(self, pool: Pool, block_table: BlockTable | AddressedBlockTable) -> None:
        self.pool, self.block_table = pool, block_table
        self.positions = block_table.lengths + block_table.written
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        return decode_attention(query, key, value, rule, self, layer)

    @property
    def tables(self) -> BlockTable:
        assert isinstance(self.block_table, BlockTable), "only a kernel that follows addresses can read this seating"
        return self.block_table

    def bias(self, window: int | None) -> Tensor:
        """Return what hides the keys that a row does not see, as [rows, 1, 1, prompt keys + reply keys]."""
        if window not in self._biases:
            at, positions = self.tables, self.positions[:, None]
            in_prompt = torch.arange(PAGE * at.prompt_pages.shape[1], device=positions.device).expand(
                len(positions), -1
            )
            in_reply = torch.arange(PAGE * at.reply_pages.shape[1], device=positions.device) + at.lengths[:, None]
            visible = torch.cat([in_prompt < at.lengths[:, None], in_reply <= positions], 1)
            if window is not None:
                visible &= positions - torch.cat([in_prompt, in_reply], 1) < window
            self._biases[window] = hide(visible)[:, None, None]
        return self._biases[window]


@Kernel
def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, rule: Rule, layout: DecodeLayout, layer: object
) -> Tensor:
    """Store each row's key and value in the pool, and attend over all that the row has there."""
    at, (rows, heads, dim), kv_heads = layout.tables, query.shape, key.shape[1]
    page = at.reply_pages.gather(1, at.written[:, None] // PAGE)[:, 0]
    keys, values = layout.pool.write(layer, key, value, page, at.written % PAGE)

    def with_prompts(by_row: Tensor, stored: Tensor, gather: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        seated = by_row[at.parties].transpose(1, 2)  # an empty seat computes the last row, and is not read
        product = _times_pages(seated.flatten(2, 3), stored, at.prompt_pages, gather)
        return product.unflatten(2, seated.shape[2:4]).transpose(1, 2).flatten(0, 1).index_select(0, at.seats)

    scaled = (query.float() * rule.scale).reshape(rows, kv_heads, -1, dim)
    scores = [with_prompts(scaled, keys, gathered_keys), _times_pages(scaled, keys, at.reply_pages, gathered_keys)]
    sinks = None if rule.sinks is None else rule.sinks.view(kv_heads, -1, 1)
    weights = attention_weights(torch.cat(scores, -1), layout.bias(rule.window), rule.softcap, sinks)
    on_prompt, on_own = weights.split([part.shape[-1] for part in scores], -1)
    mixed = with_prompts(on_prompt, values, gathered_values)
    mixed = mixed + _times_pages(on_own, values, at.reply_pages, gathered_values)
    return mixed.view(rows, heads, -1)[..., : value.shape[2]].to(query.dtype)


def _times_pages(left: Tensor, stored: Tensor, pages: Tensor, gather: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Multiply each of left [tables, kv_heads, r, a] by what its table of pages holds, a few tables at a time."""
    count = max(GATHERED_KEYS // (PAGE * pages.shape[1]), 1)
    parts = [part @ gather(stored, own) for part, own in zip(left.split(count), pages.split(count), strict=True)]
    return torch.cat(parts) if parts[1:] else parts[0]
