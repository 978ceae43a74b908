"""This module runs tree attention by FlexAttention, with a block mask made from the tree and no dense mask."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from burnish.core.targets import Array
from burnish.core.tree import Tree
from burnish.kernels import attention
from burnish.kernels.attention import AttentionParams, TreeLayout
from burnish.kernels.cuda.compiling import compiled, has_tensor_cores

BLOCK = 128
NARROWEST_HEAD = 16  # the smallest head dimension that FlexAttention's kernels take
ATTEMPTS = 3


class TreeMask(NamedTuple):
    end: Tensor  # [rows], as the tree has it
    depth: Tensor  # [rows]
    window: Tensor
    # How many blocks each block of queries sees in part, and which; the same of those that it sees whole, and so needs
    # no test for each pair; and then those four for each block of keys.
    blocks: tuple[Tensor, ...]


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams, layout: TreeLayout, *, attempt: int = 0
) -> Tensor:
    """Attend over a tree. Each later `attempt` takes smaller tiles, which need less shared memory."""
    # A tree of one block would be another kernel to compile, for next to no work.
    if len(query) <= BLOCK or min(query.shape[2], value.shape[2]) < NARROWEST_HEAD:
        return attention.tree_attention.twin(query, key, value, rule, layout)
    if (TreeMask, rule.reach) not in layout.prepared:
        layout.prepared[TreeMask, rule.reach] = tree_mask(layout.tree, rule.reach, query.device)
    # Whole blocks need no test of their bounds, and the backward kernel then spills far fewer registers. The
    # copies also have one order of strides, so that every caller meets the kernel that was checked.
    parts = [torch.cat([x, x.new_zeros(-len(x) % BLOCK, *x.shape[1:])]).contiguous() for x in (query, key, value)]
    for part in parts:
        part.requires_grad_(torch.is_grad_enabled())
        torch._dynamo.mark_dynamic(part, 0)
    # Short trees would otherwise get FlexAttention's kernel for decoding.
    options = _tiling(query, attempt) | {"BACKEND": "TRITON", "IS_DIVISIBLE": True}
    mask = layout.prepared[TreeMask, rule.reach]
    return compiled(_attend)(*parts, mask, rule.scale, rule.softcap, rule.sinks, options)[: len(query)]


def _tiling(query: Tensor, attempt: int) -> dict[str, int]:
    """Choose the kernels' tiles. A failed build is slow, so torch's own are passed over where they would not fit."""
    major, minor = torch.cuda.get_device_capability(query.device)
    roomy = major in (9, 10) or (major, minor) == (8, 0)  # A data centre's cards have more shared memory.
    too_large = not roomy and query.shape[2] * (2 if has_tensor_cores(query) else 4) > 256
    step = attempt + 1 if too_large else attempt
    if step == 0:
        return {}
    queries, keys, stages = (64, 32, 2) if step == 1 else (16, 16, 1)
    forward = {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, "fwd_num_stages": stages, "fwd_num_warps": 4}
    side = keys if has_tensor_cores(query) else 16
    backward = {f"bwd_BLOCK_{name}": side for name in ("M1", "N1", "M2", "N2")}
    return forward | backward | {"bwd_num_stages": 1, "bwd_num_warps": 4}


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
    options: Any,
) -> Tensor:
    def sees(_batch: Tensor, _head: Tensor, row: Tensor, seen: Tensor) -> Tensor:
        return (seen <= row) & (row < mask.end[seen]) & (mask.depth[row] - mask.depth[seen] < mask.window)

    lists: Any = mask.blocks
    rest: Any = {"BLOCK_SIZE": (BLOCK, BLOCK), "mask_mod": sees}
    output, extras = flex_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=None if cap is None else lambda score, _batch, _head, _row, _key: torch.tanh(score / cap) * cap,
        block_mask=BlockMask((query.shape[0], key.shape[0]), *lists, **rest),
        scale=scale,
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and extras.lse is not None:  # A sink takes its share of the weight, and gives nothing.
        output = (output * torch.sigmoid(extras.lse - sinks[:, None])[..., None]).to(query.dtype)
    return output[0].transpose(0, 1)


def in_whole_blocks(tree: Tree) -> tuple[Array, Array]:
    """Return the tree's `end` and `depth`, with rows added that fill its last block and see only themselves."""
    added = np.arange(len(tree.ids), BLOCK * -(-len(tree.ids) // BLOCK))
    return np.concatenate([tree.end, added + 1]), np.concatenate([tree.depth, np.zeros_like(added)])


def visible_blocks(end: Array, depth: Array, window: int) -> tuple[Array, Array]:
    """Return two [query blocks, key blocks]: whether any query sees any key, and whether each sees them all."""
    starts = np.arange(0, len(end), BLOCK)
    first, ends, depths = starts[:, None], end.reshape(-1, BLOCK), depth.reshape(-1, BLOCK)
    deepest, shallowest = depths.max(1), depths.min(1)
    some = (starts <= first) & (ends.max(1) > first) & (shallowest[:, None] - deepest < window)
    whole = (starts < first) & (ends.min(1) >= first + BLOCK) & (deepest[:, None] - shallowest < window)
    return some, whole


def tree_mask(tree: Tree, window: int, device: torch.device) -> TreeMask:
    def upload(array: Array, *axes: int) -> Tensor:
        tensor = torch.as_tensor(np.ascontiguousarray(array), dtype=torch.int32, device=device)
        torch._dynamo.mark_dynamic(tensor, list(axes))
        return tensor

    def listed(blocks: Array) -> tuple[Tensor, Tensor]:
        order = np.argsort(~blocks, axis=1, kind="stable")
        return upload(blocks.sum(1)[None, None], 2), upload(order[None, None], 2, 3)

    end, depth = in_whole_blocks(tree)
    some, whole = visible_blocks(end, depth, window)
    blocks = (*listed(some & ~whole), *listed(whole), *listed((some & ~whole).T), *listed(whole.T))
    reach = torch.tensor(window, dtype=torch.int32, device=device)
    return TreeMask(upload(end, 0), upload(depth, 0), reach, blocks)
