"""These Triton kernels decode one token through a Gated DeltaNet layer.

They find each row's source and target state by addresses that they read on the device, and skip the address 0. So a
state is read once and written once, wherever it lies, and a CUDA graph depends on nothing but its number of rows.
"""

import triton
import triton.language as tl


@triton.jit
def _state(address: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a pointer to the state at an address, and whether there is one."""
    value = tl.load(address)
    return tl.multiple_of(value.to(tl.pointer_type(tl.float32)), 16), value != 0


@triton.jit
def step_conv(
    inputs: tl.tensor, input_row: tl.tensor, weight: tl.tensor, addresses: tl.tensor, offset: tl.tensor, qkv: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve a block of one row's channels, and move the state's last inputs, at `offset`, on by one token."""
    row, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, reads = _state(addresses + 2 * row)
    target, writes = _state(addresses + 2 * row + 1)
    real, total = channels < CHANNELS, tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        if tap < TAPS - 1:
            x = tl.load(source + offset + tap * CHANNELS + channels, real & reads, 0.0)
        else:
            x = tl.load(inputs + row * input_row + channels, real, 0.0).to(tl.float32)
        total += x * tl.load(weight + channels * TAPS + tap, real, 0.0)
        if tap > 0:
            tl.debug_barrier()  # The target may be the source, which another thread may not have read yet.
            tl.store(target + offset + (tap - 1) * CHANNELS + channels, x, real & writes)
    tl.store(qkv + row * CHANNELS + channels, (total * tl.sigmoid(total)).to(qkv.dtype.element_ty), real)


@triton.jit
def step_delta(
    qkv: tl.tensor, log_decay: tl.tensor, beta: tl.tensor, addresses: tl.tensor, offset: tl.tensor, output: tl.tensor,
    scale: tl.tensor, eps: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Decay, correct and read a block of the columns of one head's matrix."""
    row, head = tl.program_id(0), tl.program_id(1)
    dims, columns = tl.arange(0, KEY_BLOCK), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    source, reads = _state(addresses + 2 * row)
    target, writes = _state(addresses + 2 * row + 1)
    own = qkv + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    queries = own + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    query = tl.load(queries, dims < KEY_DIM, 0.0).to(tl.float32)
    key = tl.load(queries + KEY_HEADS * KEY_DIM, dims < KEY_DIM, 0.0).to(tl.float32)
    value = tl.load(own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)
    query = query * (scale / tl.sqrt(tl.sum(query * query, 0) + eps))
    key = key / tl.sqrt(tl.sum(key * key, 0) + eps)
    places = offset + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns
    real, line = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM), row * HEADS + head
    matrix = tl.load(source + places, real & reads, 0.0) * tl.exp(tl.load(log_decay + line))
    correction = tl.load(beta + line) * (value.to(tl.float32) - tl.sum(matrix * key[:, None], 0))
    matrix += key[:, None] * correction
    tl.store(target + places, matrix, real & writes)
    read = tl.sum(matrix * query[:, None], 0).to(value.dtype)
    tl.store(output + line * VALUE_DIM + columns, read, columns < VALUE_DIM)
