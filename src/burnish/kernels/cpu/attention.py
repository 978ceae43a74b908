"""These are the C forms of attention, which skip every page of keys that a block of queries cannot see."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.core.tree import Tree
from burnish.kernels import attention, paged
from burnish.kernels.attention import PAGE, AttentionParams, TreeLayout, pages_for
from burnish.kernels.cpu import native

BLOCK_QUERIES = 48  # the queries in a block: its rows times the heads that share a key head
MOST_SPLITS = 8  # the most tasks that share a key head's backward pass; each takes memory for its own gradient
EXTENDED_ROWS = 16  # the rows in a block of `extend_attention`


def tree_attention(query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams, layout: TreeLayout) -> Tensor:
    if not _fits(query, value, rule):
        return attention.tree_attention.twin(query, key, value, rule, layout)
    if NativeTree not in layout.prepared:
        layout.prepared[NativeTree] = NativeTree(layout.tree)
    return _Attention.apply(*map(native.packed_rows, (query, key, value)), layout.prepared[NativeTree], rule)


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams, layout: paged.DecodeLayout, layer: object
) -> Tensor:
    if not _fits(query, value, rule):
        return paged.decode_attention.twin(query, key, value, rule, layout, layer)
    query, key, value = map(native.packed_rows, (query, key, value))
    tables, (_, heads, dim), kv_heads = layout.tables, query.shape, key.shape[1]
    prompt_width, reply_width, repeats = tables.prompt_pages.shape[1], tables.reply_pages.shape[1], heads // kv_heads
    floats = tables.groups.shape[1] * repeats * PAGE * (2 * pages_for(dim) + prompt_width + reply_width)
    scratch, output = query.new_empty(torch.get_num_threads(), floats), query.new_empty(query.shape)
    native.call(
        "decode_attention",
        *(query, query.stride(0), key, key.stride(0), value, value.stride(0), *layout.pool.layer(layer, key, value)),
        *(tables.groups, *tables.groups.shape, tables.prompt_pages, prompt_width, tables.reply_pages, reply_width),
        *(tables.lengths, tables.written, kv_heads, repeats, dim, rule.reach, rule.scale),
        *(scratch, floats, output),
    )
    return output


def extend_attention(
    query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams, layout: paged.ExtendLayout, layer: object
) -> Tensor:
    if not _fits(query, value, rule):
        return paged.extend_attention.twin(query, key, value, rule, layout, layer)
    (_, heads, dim), kv_heads, width = query.shape, key.shape[1], layout.tables.shape[1]
    query, floats = native.packed_rows(query), EXTENDED_ROWS * heads // kv_heads * PAGE * (2 * pages_for(dim) + width)
    scratch, output = query.new_empty(torch.get_num_threads(), floats), query.new_empty(query.shape)
    blocks = layout.blocks(EXTENDED_ROWS)
    native.call(
        "extend_attention",
        *(query, query.stride(0), *layout.pool.layer(layer, key, value), blocks, len(blocks), layout.tables, width),
        *(kv_heads, heads // kv_heads, dim, rule.reach, rule.scale, scratch, floats, output),
    )
    return output


def _fits(query: Tensor, value: Tensor, rule: AttentionParams) -> bool:
    return rule.softcap is None and rule.sinks is None and query.shape[2] == value.shape[2]


class NativeTree:
    """A NativeTree holds a tree's `end` and `depth` as the C kernels read them: in int32, padded to whole pages."""

    def __init__(self, tree: Tree) -> None:
        filled = (np.pad(column, (0, -len(column) % PAGE)) for column in (tree.end, tree.depth))
        self.end, self.depth = (torch.as_tensor(column, dtype=torch.int32) for column in filled)

    def arguments(
        self, query: Tensor, key: Tensor, rule: AttentionParams, floats_per_query: int
    ) -> tuple[Tensor | float, ...]:
        """Return the arguments that the forward and backward kernels share, with scratch memory for each thread."""
        (rows, heads, dim), kv_heads = query.shape, key.shape[1]
        block = max(BLOCK_QUERIES * kv_heads // heads, 4)
        scratch = query.new_empty(torch.get_num_threads(), block * heads // kv_heads * floats_per_query)
        shape = rows, kv_heads, heads // kv_heads, dim
        return self.end, self.depth, *shape, rule.reach, rule.scale, block, scratch, scratch.stride(0)


def _pages(x: Tensor, by_dim: bool) -> Tensor:
    rows, heads, dim = x.shape
    pages = x.new_empty(heads, pages_for(rows), PAGE * (dim if by_dim else PAGE * pages_for(dim)))
    native.call("paginate", x, x.stride(0), rows, heads, dim, *(pages, None) if by_dim else (None, pages))
    return pages


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: NativeTree, rule: AttentionParams) -> Tensor:
        output, log_sums = query.new_empty(query.shape), query.new_empty(query.shape[:2])
        arguments = tree.arguments(query, key, rule, 2 * PAGE * pages_for(query.shape[2]) + len(tree.end))
        pages = _pages(key, by_dim=True), _pages(value, by_dim=False)
        native.call("tree_attention", query, query.stride(0), *pages, *arguments, output, log_sums)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.tree, ctx.rule = tree, rule
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        (rows, kv_heads, dim), threads = key.shape, torch.get_num_threads()
        wide, splits = PAGE * pages_for(dim), min(threads // math.gcd(threads, kv_heads), MOST_SPLITS)
        query_grad, sums = torch.empty_like(output), query.new_zeros(splits, kv_heads, 2, len(ctx.tree.end), wide)
        arguments = ctx.tree.arguments(query, key, ctx.rule, 3 * wide + 2 * PAGE + 16)
        pages = _pages(key, by_dim=True), _pages(key, by_dim=False), _pages(value, by_dim=True)
        results = output, log_sums, output_grad.contiguous(), splits, query_grad, sums
        native.call("tree_attention_backward", query, query.stride(0), *pages, *arguments, *results)
        key_grad, value_grad = sums.sum(0)[:, :, :rows, :dim].permute(1, 2, 0, 3)
        return query_grad, key_grad, value_grad, None, None
