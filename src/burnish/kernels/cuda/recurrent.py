"""These are the GPU's forms of Gated DeltaNet's convolution and recurrence.

flash-linear-attention reads trees and prompts. Its decoding kernel wants the batch's states in one tensor, which would
take a copy of each state in and out for every token, so decoding has kernels of its own.
"""

from functools import partial

import torch
from torch import Tensor

from burnish.core.errors import need
from burnish.kernels import recurrent
from burnish.kernels.cuda import pointwise
from burnish.kernels.recurrent import EPS, DeltaShape, StepLayout, over_levels, over_windows
from burnish.kernels.segments import Level, Segments

CONV_BLOCK = 1024  # the channels in one program of the convolution
COLUMNS = 32  # the columns of a matrix in one program of the recurrence

segment_conv = partial(over_windows, pointwise.sliding_conv)


def delta_scan(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, given: Tensor, shape: DeltaShape, segments: Segments
) -> tuple[Tensor, Tensor]:
    if qkv.dtype == torch.float32:  # The library would multiply in TF32, which is less than a run in fp32 asks for.
        return recurrent.delta_scan.twin(qkv, log_decay, beta, given, shape, segments)
    return over_levels(_scan_level, qkv, log_decay, beta, given, shape, segments)


def _scan_level(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, matrices: Tensor, level: Level
) -> tuple[Tensor, Tensor]:
    library = need("fla.ops.gated_delta_rule", "hybrid", "It")
    output, matrices = library.chunk_gated_delta_rule(
        *(x[None] for x in (query, key, value, log_decay, beta)),
        initial_state=matrices,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=level.bounds[0],
        cu_seqlens_cpu=level.bounds[1],
    )
    return output[0], matrices


def delta_step(
    inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor, layout: StepLayout, layer: int
) -> Tensor:
    from burnish.kernels.cuda.recurrent_kernels import step_conv, step_delta  # Triton may be missing.

    shape, rows, offset = layout.shape, len(inputs), layer * layout.shape.size
    inputs = inputs if inputs.stride(1) == 1 else inputs.contiguous()
    qkv, output = inputs.new_empty(inputs.shape), inputs.new_empty(rows, shape.value_heads, shape.value_dim)
    step_conv[rows, -(-shape.channels // CONV_BLOCK)](
        *(inputs, inputs.stride(0), weight.contiguous(), layout.addresses, offset + shape.matrix_size, qkv),
        CHANNELS=shape.channels,
        TAPS=shape.taps,
        BLOCK=CONV_BLOCK,
    )
    step_delta[rows, shape.value_heads, -(-shape.value_dim // COLUMNS)](
        *(qkv, log_decay.contiguous(), beta.contiguous(), layout.addresses, offset, output, shape.key_dim**-0.5, EPS),
        KEY_HEADS=shape.key_heads,
        HEADS=shape.value_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        KEY_BLOCK=1 << (shape.key_dim - 1).bit_length(),
        BLOCK=COLUMNS,
    )
    return output
