"""These are the GPU's forms of the operations on nf4 weights, with their trials. They take any 16-bit type, or fp32."""

from collections.abc import Hashable

import torch
from torch import Tensor

from burnish.kernels import nf4
from burnish.kernels.cuda.checked import Checked, Form
from burnish.kernels.cuda.compiling import has_tensor_cores
from burnish.kernels.cuda.trials import Random, Results
from burnish.kernels.nf4 import BLOCK, NF4, levels_on, quantise

BLOCKS = 64  # that one program widens
FEW = 16  # rows, up to which a product takes its flattest tile


def checked_kernels() -> list[Checked]:
    grouped = nf4.grouped_nf4_product
    return [
        Checked("the fused widening of nf4", nf4.decode, [decode], _try_decode, lambda _, dtype: dtype),
        Checked("the nf4 product", nf4.nf4_product, [product], _try_product, _product_variant),
        Checked("the experts' nf4 product", grouped, [grouped_product], _try_grouped, _grouped_variant),
    ]


def decode(weight: NF4, dtype: torch.dtype) -> Tensor:
    from burnish.kernels.cuda import nf4_kernels  # Triton may be missing.

    output = weight.scales.new_empty(count := len(weight.scales), BLOCK, dtype=dtype)
    nf4_kernels.nf4_decode[(-(-count // BLOCKS),)](*_parts(weight), output, count, BLOCKS)
    return output


def product(rows: Tensor, weight: NF4, start: Tensor | None, dtype: torch.dtype) -> Tensor:
    from burnish.kernels.cuda import nf4_kernels

    (outputs, inputs), tiling = weight.shape, _tiling(rows, len(rows) <= FEW)
    output = rows.new_empty(len(rows), outputs, dtype=dtype) if start is None else start
    grid = -(-len(rows) // tiling["HEIGHT"]), -(-outputs // tiling["WIDTH"])
    operands = rows.contiguous(), *_parts(weight), None, output, len(rows)
    nf4_kernels.nf4_product[grid](*operands, inputs, outputs, ADD=start is not None, GROUPS_BLOCK=0, **tiling)
    return output


def grouped_product(rows: Tensor, stack: NF4, ends: Tensor) -> Tensor:
    from burnish.kernels.cuda import nf4_kernels

    (groups, outputs, inputs), tiling = stack.shape, _tiling(rows, _has_few_for_each(rows, stack))
    output = rows.new_empty(len(rows), outputs)
    # Each group may end in a tile that is not full, but no tile is empty.
    grid = min(len(rows) // tiling["HEIGHT"] + groups, len(rows)), -(-outputs // tiling["WIDTH"])
    operands = rows.contiguous(), *_parts(stack), ends, output, groups, inputs, outputs
    nf4_kernels.nf4_product[grid](*operands, ADD=False, GROUPS_BLOCK=1 << (groups - 1).bit_length(), **tiling)
    return output


def _parts(weight: NF4) -> tuple[Tensor, Tensor, Tensor]:
    return weight.codes, weight.scales, levels_on(weight.device)


def _has_few_for_each(rows: Tensor, stack: NF4) -> bool:
    return len(rows) <= FEW * len(stack)


def _tiling(rows: Tensor, few: bool) -> dict[str, int]:
    """Return a tile's sizes. Few rows get a narrow and deep one, so that every multiprocessor has codes to read."""
    if not has_tensor_cores(rows):
        return {"HEIGHT": 16, "WIDTH": 32, "DEPTH": 64, "num_warps": 4, "num_stages": 2}
    if few:
        return {"HEIGHT": 16, "WIDTH": 32, "DEPTH": 256, "num_warps": 4, "num_stages": 2}
    return {"HEIGHT": 64, "WIDTH": 64, "DEPTH": 64, "num_warps": 4, "num_stages": 2}


def _product_variant(rows: Tensor, weight: NF4, start: Tensor | None, dtype: torch.dtype) -> Hashable:
    return rows.dtype, weight.shape, start is None, dtype, len(rows) <= FEW


def _grouped_variant(rows: Tensor, stack: NF4, ends: Tensor) -> Hashable:
    return rows.dtype, stack.shape, _has_few_for_each(rows, stack)


def _try_decode(form: Form, weight: NF4, dtype: torch.dtype) -> Results:
    return [form(quantise(Random(weight)(BLOCKS + 3, BLOCK)), dtype)]


def _try_product(form: Form, rows: Tensor, weight: NF4, start: Tensor | None, dtype: torch.dtype) -> Results:
    """Run a product by the call's own weight, since the kernel is built for its shape."""
    random, count = Random(rows), 3 if len(rows) <= FEW else 67
    start = None if start is None else random(count, len(weight), dtype=dtype)
    return [form(random(count, rows.shape[1]), weight, start, dtype)]


def _try_grouped(form: Form, rows: Tensor, stack: NF4, ends: Tensor) -> Results:
    """Run a product by the call's own stack, with as many rows as choose the same tile."""
    sizes = torch.tensor([(FEW + 1, 0, 3)[group % 3] for group in range(len(stack))])
    sizes = sizes.clamp(max=FEW * len(stack)) if _has_few_for_each(rows, stack) else sizes + 3 * FEW * (sizes > 0)
    return [form(Random(rows)(int(sizes.sum()), rows.shape[1]), stack, sizes.cumsum(0).to(ends.device, torch.int32))]
