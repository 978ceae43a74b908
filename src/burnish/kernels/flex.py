"""Tree attention by FlexAttention, for CUDA."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from burnish.core.tree import Tree
from burnish.kernels.attention import TreeLayout
from burnish.kernels.layout import Rule

BLOCK = 128
MOST_COMPILES = 256  # past its own limit of 8, torch falls back on a form that takes rows times rows of memory


class FlexTreeLayout(TreeLayout):
    """Its block mask comes straight from the tree, so no mask of rows times rows is ever made."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(tree, device)
        self._dtype = dtype
        # Whole blocks, and at least two: any other size is another kernel to compile.
        self._spare = max(-len(tree.ids) % BLOCK, 2 * BLOCK - len(tree.ids))
        self._masks: dict[int, BlockMask] = {}

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if rule.sinks is not None or min(query.shape[2], value.shape[2]) < 16:  # beyond its kernels
            return super().attend(layer, query, key, value, rule)
        if rule.reach not in self._masks:
            self._masks[rule.reach] = self._mask(rule.reach)
        cap = rule.softcap
        attention = _attention(query.is_cuda)
        with torch._dynamo.config.patch(recompile_limit=MOST_COMPILES):
            output = attention(
                *(F.pad(x.to(self._dtype).transpose(0, 1), (0, 0, 0, self._spare))[None] for x in (query, key, value)),
                score_mod=None
                if cap is None
                else lambda score, _batch, _head, _row, _key: torch.tanh(score / cap) * cap,
                block_mask=self._masks[rule.reach],
                scale=rule.scale,
                enable_gqa=True,
            )
        assert isinstance(output, Tensor)
        return output[0, :, : len(query)].transpose(0, 1).float()

    def _mask(self, window: int) -> BlockMask:
        rows, device = len(self._tree.ids) + self._spare, self._end.device
        ends = np.concatenate([self._tree.end, np.arange(len(self._tree.ids), rows) + 1])  # a spare row sees itself
        end, depth = torch.as_tensor(ends, device=device), F.pad(self._depth, (0, self._spare))
        reach = torch.tensor(window, device=device)
        starts = np.arange(0, rows, BLOCK)
        seen = (starts <= starts[:, None]) & (np.maximum.reduceat(ends, starts) > starts[:, None])
        counts, blocks = seen.sum(1), np.argsort(~seen, axis=1, kind="stable")
        table = functools.partial(torch.as_tensor, dtype=torch.int32, device=end.device)
        return BlockMask.from_kv_blocks(
            table(counts)[None, None],
            table(blocks)[None, None],
            BLOCK_SIZE=BLOCK,
            mask_mod=lambda _, __, row, key: (key <= row) & (row < end[key]) & (depth[row] - depth[key] < reach),
            seq_lengths=(rows, rows),
        )


@functools.cache
def _attention(compiled: bool) -> Any:
    return torch.compile(flex_attention, dynamic=True) if compiled else flex_attention
