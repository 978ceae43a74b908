"""What a layer asks of attention, and what answers it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

PAGE = 32  # keys that are stored, and skipped, together
NO_WINDOW = 2**30


@dataclass(frozen=True)
class Rule:
    """How one layer turns dot products into attention weights."""

    scale: float
    window: int | None = None  # a key is visible while query position - key position < window
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], a logit that takes weight and gives nothing

    @property
    def reach(self) -> int:
        """The window as a number, even if there is none."""
        return self.window or NO_WINDOW


class Layout(Protocol):
    """Says which tokens see which. One is passed to the model's forward call, and reaches every layer."""

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """query [rows, heads, dim], key and value [rows, kv_heads, dim] -> [rows, heads, dim]."""


@dataclass(frozen=True)
class RoundedLayout:
    """Has another layout attend in a narrower type, which is then also the type of the cache."""

    inner: Layout
    dtype: torch.dtype

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        output = self.inner.attend(layer, query.to(self.dtype), key.to(self.dtype), value.to(self.dtype), rule)
        return output.to(query.dtype)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
