"""These Triton kernels make grouped products. Each program finds its group on the device, so the host never waits."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["groups"])
def grouped_product(
    rows: tl.tensor, matrices: tl.tensor, ends: tl.tensor, output: tl.tensor, groups: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    GROUPS_BLOCK: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Make one tile of the output. Each group begins a new row of tiles, and programs beyond the last do nothing."""
    across = tl.cdiv(OUTPUTS, WIDTH)
    tile, numbers = tl.program_id(0) // across, tl.arange(0, GROUPS_BLOCK)
    stops = tl.load(ends + numbers, numbers < groups, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < groups), 0)
    tiles = tl.cdiv(stops - starts, HEIGHT)
    before = tl.cumsum(tiles, 0) - tiles
    mine = (before <= tile) & (tile < before + tiles)
    stop = tl.sum(tl.where(mine, stops, 0), 0)
    if stop > 0:
        lines = tl.sum(tl.where(mine, starts + (tile - before) * HEIGHT, 0), 0) + tl.arange(0, HEIGHT)
        lines, columns = lines.to(tl.int64)[:, None], tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
        matrix = matrices + tl.sum(tl.where(mine, numbers, 0), 0).to(tl.int64) * (INPUTS * OUTPUTS)
        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for first in range(0, INPUTS, DEPTH):
            inner = first + tl.arange(0, DEPTH)
            left = tl.load(rows + lines * INPUTS + inner, (lines < stop) & (inner < INPUTS), 0.0)
            place = inner[:, None] * INPUT_STRIDE + columns * OUTPUT_STRIDE
            right = tl.load(matrix + place, (inner[:, None] < INPUTS) & (columns < OUTPUTS), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        inside = (lines < stop) & (columns < OUTPUTS)
        tl.store(output + lines * OUTPUTS + columns, total.to(output.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["add"])
def grouped_gradient(
    left: tl.tensor, right: tl.tensor, ends: tl.tensor, totals: tl.tensor, add: tl.tensor,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sum one tile of one group's left.T @ right into its fp32 total."""
    lines = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    columns, group = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH), tl.program_id(2)
    start, stop = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for first in range(start, stop, DEPTH):
        inner = (first + tl.arange(0, DEPTH)).to(tl.int64)
        across = tl.load(left + inner * LEFT + lines, (inner < stop) & (lines < LEFT), 0.0)
        down = tl.load(right + inner[:, None] * RIGHT + columns, (inner[:, None] < stop) & (columns < RIGHT), 0.0)
        total = tl.dot(across, down, total, input_precision="ieee")
    place = totals + group.to(tl.int64) * (LEFT * RIGHT) + lines * RIGHT + columns
    inside = (lines < LEFT) & (columns < RIGHT)
    tl.store(place, total + tl.load(place, inside & (add != 0), 0.0), inside)
