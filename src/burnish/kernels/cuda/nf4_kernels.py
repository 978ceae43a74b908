"""These Triton kernels read weights in nf4. A block is 64 numbers, in 32 bytes, and has one scale."""

import triton
import triton.language as tl


@triton.jit
def _numbers(codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, blocks: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Return the numbers of some blocks [n] in fp32, as [n, 32, 2]. They are 0 for a block that is not `inside`."""
    pairs = tl.load(codes + blocks[:, None] * 32 + tl.arange(0, 32), inside[:, None], 0).to(tl.int32)
    scale = tl.load(scales + blocks, inside, 0.0)[:, None]
    return tl.join(tl.load(levels + (pairs >> 4)) * scale, tl.load(levels + (pairs & 15)) * scale)


@triton.jit(do_not_specialize=["count"])
def nf4_decode(
    codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, output: tl.tensor, count: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """Widen BLOCKS blocks."""
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    numbers = tl.reshape(_numbers(codes, scales, levels, blocks, blocks < count), [BLOCKS, 64])
    place = output + blocks[:, None] * 64 + tl.arange(0, 64)
    tl.store(place, numbers.to(output.dtype.element_ty), blocks[:, None] < count)


@triton.jit(do_not_specialize=["count"])
def nf4_product(
    rows: tl.tensor, codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, ends: tl.tensor, output: tl.tensor,
    count: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ADD: tl.constexpr, GROUPS_BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Make one tile of rows @ weight.T, decoding the weight on the chip. With ADD, it is added to the output.

    With GROUPS_BLOCK 0 there is one weight, and `count` rows. Otherwise there are `count` groups of rows, each with a
    weight and an entry in `ends`. Each group begins a new row of tiles, and programs beyond the last do nothing.
    """
    tile = tl.program_id(0)
    if GROUPS_BLOCK:
        numbers = tl.arange(0, GROUPS_BLOCK)
        stops = tl.load(ends + numbers, numbers < count, 0)
        starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < count), 0)
        tiles = tl.cdiv(stops - starts, HEIGHT)
        before = tl.cumsum(tiles, 0) - tiles
        mine = (before <= tile) & (tile < before + tiles)
        start = tl.sum(tl.where(mine, starts + (tile - before) * HEIGHT, 0), 0)
        stop, group = tl.sum(tl.where(mine, stops, 0), 0), tl.sum(tl.where(mine, numbers, 0), 0)
    else:
        start, stop, group = tile * HEIGHT, count, tile * 0
    if stop > 0:
        lines, left = (start + tl.arange(0, HEIGHT)).to(tl.int64)[:, None], tl.program_id(1) * WIDTH
        # The weight's tile is read as a list of blocks, of which each output has DEPTH / 64.
        listed = tl.arange(0, WIDTH * DEPTH // 64)
        owners, offsets = left + listed // (DEPTH // 64), listed % (DEPTH // 64)
        blocks = (group.to(tl.int64) * OUTPUTS + owners) * (INPUTS // 64) + offsets
        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for first in range(0, INPUTS, DEPTH):
            inner = first + tl.arange(0, DEPTH)
            x = tl.load(rows + lines * INPUTS + inner, (lines < stop) & (inner < INPUTS), 0.0)
            inside = (owners < OUTPUTS) & (first + offsets * 64 < INPUTS)
            weight = tl.reshape(_numbers(codes, scales, levels, blocks + first // 64, inside), [WIDTH, DEPTH])
            total = tl.dot(x, tl.trans(weight.to(rows.dtype.element_ty)), total, input_precision="ieee")
        columns = left + tl.arange(0, WIDTH)
        place, wanted = output + lines * OUTPUTS + columns, (lines < stop) & (columns < OUTPUTS)
        if ADD:
            total += tl.load(place, wanted, 0.0).to(tl.float32)
        tl.store(place, total.to(output.dtype.element_ty), wanted)
