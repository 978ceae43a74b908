"""Attention for one new token of each reply. Replies to one prompt sit in parties, and a party reads it once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from burnish.kernels import native
from burnish.kernels.attention import attention_weights, hide
from burnish.kernels.cache import SPARE_PAGE, Pool, Prompt, gathered, table
from burnish.kernels.layout import PAGE, Rule, pages_for
from burnish.kernels.native_attention import fits_native

LARGEST_PARTY = 8


@dataclass(frozen=True)
class Seat:
    """One reply, with how many of its tokens are in the cache."""

    prompt: Prompt
    pages: list[int]
    written: int


@dataclass(frozen=True)
class Seating:
    """Where each row's keys are. Rows and parties that only fill up the shape use the spare page."""

    parties: Tensor  # [parties, size]: rows, filled up with -1
    prompt_pages: Tensor  # [parties, pages]
    reply_pages: Tensor  # [rows, pages]
    lengths: Tensor  # [rows], of the prompt
    written: Tensor  # [rows]
    seats: Tensor  # [rows]: each row's place in the flattened `parties`

    @classmethod
    def of(
        cls, seats: Sequence[Seat], ahead: int, device: torch.device, rounded: Callable[[int], int] = int
    ) -> "Seating":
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
        tables = (
            table(parties, party_count, size, -1),
            table([seats[rows[0]].prompt.pages for rows in parties], party_count, prompt_width, SPARE_PAGE),
            table([seat.pages for seat in seats], row_count, reply_width, SPARE_PAGE),
            *np.ascontiguousarray(table(by_row, row_count, 3, 0).T),
        )
        return cls(*(torch.as_tensor(each, device=device) for each in tables))

    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]


class DecodeLayout:
    """For one forward pass. Each row sees its prompt, and then its own tokens."""

    def __init__(self, pool: Pool, seating: Seating, whole: bool = True) -> None:
        """`whole` says that no row or party is only a filler."""
        self._pool, self._seating, self._whole = pool, seating, whole
        self.positions = seating.lengths + seating.written
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if self._whole and fits_native(query, value, rule):
            return self._attend_natively(layer, query, key, value, rule)
        at, (rows, heads, dim), kv_heads = self._seating, query.shape, key.shape[1]
        page = at.reply_pages.gather(1, at.written[:, None] // PAGE)[:, 0]
        keys, values = self._pool.write(layer, key, value, page, at.written % PAGE)
        prompt_keys, prompt_values = gathered(keys, values, at.prompt_pages)
        own_keys, own_values = gathered(keys, values, at.reply_pages)
        query = (query * rule.scale).reshape(rows, kv_heads, -1, dim)
        scores = torch.cat([self._by_party(query, prompt_keys), query @ own_keys], -1)
        sinks = None if rule.sinks is None else rule.sinks.view(kv_heads, -1, 1)
        weights = attention_weights(scores, self._bias(rule.window), rule.softcap, sinks)
        on_prompt, on_own = weights.split([prompt_keys.shape[3], own_keys.shape[3]], -1)
        mixed = self._by_party(on_prompt, prompt_values) + on_own @ own_values
        return mixed.view(rows, heads, -1)[..., : value.shape[2]]

    def _attend_natively(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        query, key, value = map(native.packed_rows, (query, key, value))
        at, (_, heads, dim), kv_heads = self._seating, query.shape, key.shape[1]
        prompt_width, reply_width, repeats = at.prompt_pages.shape[1], at.reply_pages.shape[1], heads // kv_heads
        floats = at.parties.shape[1] * repeats * PAGE * (2 * pages_for(dim) + prompt_width + reply_width)
        scratch, output = query.new_empty(torch.get_num_threads(), floats), query.new_empty(query.shape)
        native.call(
            "decode_attention",
            *(query, query.stride(0), key, key.stride(0), value, value.stride(0), *self._pool.layer(layer, key, value)),
            *(at.parties, *at.parties.shape, at.prompt_pages, prompt_width, at.reply_pages, reply_width),
            *(at.lengths, at.written, kv_heads, repeats, dim, rule.reach, rule.scale),
            *(scratch, floats, output),
        )
        return output

    def _by_party(self, by_row: Tensor, matrices: Tensor) -> Tensor:
        """[rows, kv_heads, r, a] times its party's matrix [parties, kv_heads, a, b] -> [rows, kv_heads, r, b]."""
        seated = by_row[self._seating.parties].transpose(1, 2)  # an empty seat computes the last row, and is not read
        product = (seated.flatten(2, 3) @ matrices).unflatten(2, seated.shape[2:4]).transpose(1, 2)
        return product.flatten(0, 1).index_select(0, self._seating.seats)

    def _bias(self, window: int | None) -> Tensor:
        """[rows, 1, 1, prompt keys + reply keys]."""
        if window not in self._biases:
            at, positions = self._seating, self.positions[:, None]
            in_prompt = torch.arange(PAGE * at.prompt_pages.shape[1], device=positions.device).expand(
                len(positions), -1
            )
            in_reply = torch.arange(PAGE * at.reply_pages.shape[1], device=positions.device) + at.lengths[:, None]
            visible = torch.cat([in_prompt < at.lengths[:, None], in_reply <= positions], 1)
            if window is not None:
                visible &= positions - torch.cat([in_prompt, in_reply], 1) < window
            self._biases[window] = hide(visible)[:, None, None]
        return self._biases[window]
