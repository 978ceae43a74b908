"""These are the C forms of the operations on nf4 weights."""

import torch
from torch import Tensor

from burnish.kernels import nf4
from burnish.kernels.cpu import native
from burnish.kernels.nf4 import BLOCK, NF4, levels_on

SIDE = 32  # A thread decodes at most this many rows of a weight at once, and a batch is padded by at most as many.
CACHED = 2**19  # the numbers in the rows of one call, so that they stay in the processor's cache


def encode_(blocks: Tensor, codes: Tensor, scales: Tensor) -> None:
    native.call("encode_nf4", blocks.contiguous(), len(blocks), levels_on(blocks.device), codes, scales)


def decode(weight: NF4, dtype: torch.dtype) -> Tensor:
    if dtype not in (torch.float32, torch.bfloat16):
        return nf4.decode.twin(weight, dtype)
    output, levels = torch.empty(len(weight.scales), BLOCK, dtype=dtype), levels_on(weight.device)
    native.call("decode_nf4", weight.codes, weight.scales, levels, len(output), dtype == torch.bfloat16, output)
    return output


def can_project(weight: NF4) -> bool:
    return weight.is_cpu and weight.has_whole_blocks and len(weight) % SIDE == 0


def project(rows: Tensor, weight: NF4, dtype: torch.dtype) -> Tensor:
    """Multiply rows [n, inputs] in `dtype` by the codes of a weight [outputs, inputs], which is never widened whole."""
    (count, inputs), rows = rows.shape, native.packed_rows(rows)
    if weight.shape[1] != inputs:
        raise ValueError(f"A weight of shape {tuple(weight.shape)} cannot take {inputs} inputs")
    output, levels = rows.new_empty(count, len(weight)), levels_on(weight.device)
    name = "project_nf4_bf16" if dtype == torch.bfloat16 else "project_nf4"
    most = min(count, max(CACHED // inputs // SIDE, 4) * SIDE)
    scratch = [torch.empty(lines * inputs, dtype=dtype) for lines in (most + SIDE, torch.get_num_threads() * SIDE)]
    for own, result in zip(rows.split(most), output.split(most), strict=True):
        operands = own, own.stride(0), len(own), inputs, weight.codes, weight.scales, levels, len(weight)
        native.call(name, *operands, result, *scratch)
    return output
