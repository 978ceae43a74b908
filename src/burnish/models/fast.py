"""The fast tier: one attention function, steered by a layout keyword that reaches every layer."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from burnish.core.records import Call, Sampling
from burnish.core.tree import Tree
from burnish.kernels.attention import TreeLayout
from burnish.kernels.graphs import HostReads
from burnish.kernels.layout import PAGE, Layout, Rule, pages_for
from burnish.kernels.linear import Linear
from burnish.models.decoder import PagedDecoder
from burnish.models.tier import body_of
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

    def __init__(self, network: Any, *, tuned: bool, plain: bool = False, dtype: torch.dtype = torch.float32) -> None:
        """`tuned` adds fused layers and, on CUDA unless `plain`, FlexAttention and graphs."""
        # An encoder keeps the stock attention.
        (network.get_decoder() if has_encoder(network.config) else network).set_attn_implementation("burnish")
        decodes = tuned and not Linear.adopt(network, dtype).sharded  # a sharded model is never sampled from
        if tuned:
            tune(network)
        self._body, self._device, self._dtype = body_of(network), network.device, dtype
        self._sight = Sight(network)
        self.flex = tuned and not plain and network.device.type == "cuda"
        self.graphs = False
        self.graphs = self.flex and decodes and self.can_be_recorded()

    @torch.no_grad()
    def can_be_recorded(self) -> bool:
        """Not if a layer waits for the device, as dynamic rotations do; nor for experts, which a capture would copy."""
        decoder, ids = self.decoder(), torch.ones(1, dtype=torch.int64, device=self._device)
        decoder.step([Call([1], Sampling(4))])
        decoder.advance(ids)
        with HostReads() as reads:
            decoder.advance(ids)
        return not reads.seen and not any("experts" in name for name, _ in self._body.named_modules())

    def hidden(self, tree: Tree) -> Tensor:
        return self._run(self._sight.rows(tree), self._layout(tree))

    def decoder(self, cache_tokens: int = sys.maxsize) -> PagedDecoder:
        return PagedDecoder(self._run, self._layout, self._sight, self._device, self.graphs, cache_tokens)

    def cache_needed(self, context: Sequence[int], reply: int) -> tuple[set[int], int]:
        pages = (hash(tuple(context[start : start + PAGE])) for start in range(0, len(context), PAGE))
        return set(itertools.accumulate(pages, lambda before, page: hash((before, page)))), PAGE * pages_for(reply)

    def _run(self, rows: Rows, layout: Layout) -> Tensor:
        return self._sight.read(rows, use_cache=False, token_layout=layout).last_hidden_state.squeeze(0)

    def _layout(self, tree: Tree) -> Layout:
        if not self.flex:
            return TreeLayout(tree, self._device)
        from burnish.kernels.flex import FlexTreeLayout  # it brings torch's compiler with it

        return FlexTreeLayout(tree, self._device, self._dtype)
