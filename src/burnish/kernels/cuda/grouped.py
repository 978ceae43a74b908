"""These grouped products never wait for the host. They are torch's if the GPU has a kernel, and otherwise Triton's."""

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # Torch's bf16 kernel takes only widths that are multiples of this.


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    # In fp32, and on any GPU but a data centre's Hopper or Blackwell, torch would loop over the groups.
    native = rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    if native and not any(width % ALIGNMENT for width in matrices.shape[1:]):
        return F.grouped_mm(rows, matrices, offs=ends)
    return triton_product(rows, matrices, ends)


def triton_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    from burnish.kernels.cuda import grouped_kernels  # Triton may be missing.

    (groups, inputs, outputs), tiling = matrices.shape, _tiling(rows)
    output = rows.new_empty(len(rows), outputs)
    # Each group may end in a tile that is not full, but no tile is empty.
    tiles = min(len(rows) // tiling["HEIGHT"] + groups, len(rows)) * -(-outputs // tiling["WIDTH"])
    grouped_kernels.grouped_product[(tiles,)](
        *(rows.contiguous(), matrices, ends, output, groups, inputs, outputs, *matrices.stride()[1:]),
        GROUPS_BLOCK=1 << (groups - 1).bit_length(),
        **tiling,
    )
    return output


def grouped_gradient_(left: Tensor, right: Tensor, ends: Tensor, total: Tensor, add: bool) -> Tensor:
    # Torch's kernel would round each micro-batch's gradient to bf16, and hold all of it beside the total.
    from burnish.kernels.cuda import grouped_kernels

    (groups, height, width), tiling = total.shape, _tiling(left)
    grid = -(-height // tiling["HEIGHT"]), -(-width // tiling["WIDTH"]), groups
    operands = left.contiguous(), right.contiguous(), ends, total, int(add), height, width
    grouped_kernels.grouped_gradient[grid](*operands, **tiling)
    return total


def _tiling(rows: Tensor) -> dict[str, int]:
    if rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device) >= (8, 0):
        return {"HEIGHT": 64, "WIDTH": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 3}
    return {"HEIGHT": 64, "WIDTH": 64, "DEPTH": 16, "num_warps": 8, "num_stages": 2}  # with no tensor cores
