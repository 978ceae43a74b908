"""This module launches the paged attention kernels, for decoding and for extending a cached prefix."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels.attention import AttentionParams
from burnish.kernels.cuda.compiling import has_tensor_cores
from burnish.kernels.paged import DecodeLayout, ExtendLayout

SMALLEST_BLOCK = 16  # the smallest side that a tensor core multiplies
MOST_PARTS = 16  # the most parts into which a row's keys are split
PROGRAMS = 8  # A small batch has its keys split until each multiprocessor has this many programs.


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams, layout: DecodeLayout, layer: object, small: bool
) -> Tensor:
    """Run paged attention for decoding. `small` asks for the tiles that need the least shared memory."""
    from burnish.kernels.cuda.paged_kernels import paged_decode, paged_finish  # Triton may be missing.

    query, key, value = map(_adjacent_heads, (query, key, value))
    (rows, heads, _), kv_heads, tables = query.shape, key.shape[1], layout.block_table
    sizes, pool = _sizes(query, value, layout.pool.layer(layer, key, value)[1], rule), layout.pool.addresses(layer)
    wanted = PROGRAMS * torch.cuda.get_device_properties(query.device).multi_processor_count
    parts = min(-(-wanted // (rows * kv_heads)), MOST_PARTS)
    widths = 1, 1, sizes["VALUE_BLOCK"]
    peaks, masses, sums = (query.new_empty(rows, heads, parts, width, dtype=torch.float32) for width in widths)
    output, scaling = query.new_empty(rows, heads, value.shape[2]), (float(rule.scale), float(rule.softcap or 0))
    paged_decode[rows, kv_heads, parts](
        *(query, query.stride(0), pool, tables.lengths, tables.written, tables.prompt_tables, tables.reply_tables),
        *(peaks, masses, sums, *scaling, rule.reach),
        BLOCK=_block(sizes["GROUP"]),
        **sizes,
        **_tiling(query, small),
    )
    paged_finish[rows, heads](
        *(query, query.stride(0), key, key.stride(0), value, value.stride(0), pool),
        *(tables.written, tables.reply_tables, peaks, masses, sums, parts, rule.sinks, output, *scaling),
        MOST_PARTS=MOST_PARTS,
        num_warps=1,
        **sizes,
    )
    return output


def extend_attention(
    query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams, layout: ExtendLayout, layer: object, small: bool
) -> Tensor:
    from burnish.kernels.cuda.paged_kernels import paged_extend

    query, tiling = _adjacent_heads(query), _tiling(query, small)
    sizes = _sizes(query, value, layout.pool.layer(layer, key, value)[1], rule)
    block = max(tiling["TILE"], _block(sizes["GROUP"]))  # queries: some rows, times the heads that share a key head
    blocks, output = layout.blocks(block // sizes["GROUP"]), query.new_empty(*query.shape[:2], value.shape[2])
    paged_extend[len(blocks), key.shape[1]](
        *(query, query.stride(0), layout.pool.addresses(layer), blocks, layout.tables, layout.tables.stride(0)),
        *(rule.sinks, output, float(rule.scale), float(rule.softcap or 0), rule.reach),
        BLOCK=block,
        **sizes,
        **tiling,
    )
    return output


def _adjacent_heads(heads: Tensor) -> Tensor:
    return heads if heads[0].is_contiguous() else heads.contiguous()


def _block(size: int) -> int:
    """Round a size up to one that Triton can multiply."""
    return max(1 << (size - 1).bit_length(), SMALLEST_BLOCK)


def _sizes(query: Tensor, value: Tensor, stored_values: Tensor, rule: AttentionParams) -> dict[str, Any]:
    (_, heads, dim), (_, kv_heads, value_dim) = query.shape, value.shape
    widths = {"DIM": dim, "VALUE_DIM": value_dim, "VALUE_ROW": stored_values.shape[3]}
    blocks = {"DIM_BLOCK": _block(dim), "VALUE_BLOCK": _block(value_dim)}
    return {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, **widths, **blocks, "CAPPED": rule.softcap is not None}


def _tiling(query: Tensor, small: bool) -> dict[str, int]:
    """Choose how many keys are read at once. Without tensor cores, any but the smallest tile spills registers."""
    if small or not has_tensor_cores(query):
        return {"TILE": SMALLEST_BLOCK, "num_warps": 8, "num_stages": 1}
    # A key's address is itself loaded, so it takes three stages for the next tile to arrive while this one is used.
    return {"TILE": 64 if query.shape[2] <= 128 else 32, "num_warps": 4, "num_stages": 3}
