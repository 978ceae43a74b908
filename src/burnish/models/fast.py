"""The fast tier: one attention function, steered by a layout keyword that reaches every layer."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from burnish.core.tree import Tree
from burnish.kernels.attention import PAGE, Layout, RoundedLayout, Rule, TreeLayout
from burnish.kernels.device import device_of
from burnish.kernels.linear import Linear
from burnish.models.decoder import PagedDecoder
from burnish.models.tuned import tune
from burnish.models.vision import Rows, Sight
from burnish.models.vision_encoder import has_encoder


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    token_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("a layer makes an attention mask of its own")
    rule = Rule(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    return token_layout.attend(module, by_row(query), by_row(key), by_row(value), rule)[None], None


AttentionInterface.register("burnish", _attention)


def by_row(heads: Tensor) -> Tensor:
    return heads.squeeze(0).transpose(0, 1)


class FastTier:
    name = "fast"
    shares_prefixes = True

    def __init__(self, network: Any, *, tuned: bool, dtype: torch.dtype = torch.float32) -> None:
        """`tuned` adds the fused layers of the families that have them."""
        # An encoder keeps the stock attention.
        (network.get_decoder() if has_encoder(network.config) else network).set_attn_implementation("burnish")
        self._device, self._sight = network.device, Sight(network)
        self.cache_dtype = device_of(network.device).activation_dtype(dtype)
        if tuned:
            Linear.adopt(network, dtype)
            tune(network, self.cache_dtype)

    def hidden(self, tree: Tree) -> Tensor:
        return self._run(self._sight.rows(tree), TreeLayout(tree, self._device))

    def decoder(self) -> PagedDecoder:
        return PagedDecoder(self._run, self._sight, self._device)

    def cache_needed(self, context: Sequence[int]) -> tuple[set[int], int]:
        pages = (hash(tuple(context[start : start + PAGE])) for start in range(0, len(context), PAGE))
        return set(itertools.accumulate(pages, lambda before, page: hash((before, page)))), 0

    def _run(self, rows: Rows, layout: Layout) -> Tensor:
        if self.cache_dtype != torch.float32:
            layout = RoundedLayout(layout, self.cache_dtype)
        return self._sight.read(rows, use_cache=False, token_layout=layout).last_hidden_state.squeeze(0)
