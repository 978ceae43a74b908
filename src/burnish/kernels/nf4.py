"""This module holds frozen weights in four bits, as NormalFloat (Dettmers et al. 2023), and multiplies by them.

The format is that of bitsandbytes. A weight is flattened and cut into blocks. Each block has an fp32 scale, and each
number a code, with the earlier of two in the upper half of their byte. A number is LEVELS[code] * scale, in fp32.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from burnish.kernels.matmul import grouped_product, project
from burnish.kernels.seam import Kernel

BLOCK = 64
CHUNK = 2**22  # the numbers that plain torch converts at once, since it needs several times their memory
LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
aten = torch.ops.aten


class NF4(Tensor):
    """An NF4 is a read-only weight in four bits that looks like an fp32 tensor, so it keeps its name and shape.

    The products in `kernels` read its codes. Any other operator is given its numbers, widened for that one call.
    """

    codes: Tensor  # [blocks, BLOCK / 2], uint8
    scales: Tensor  # [blocks]
    transposed: bool  # whether the codes are those of its transpose, so that blocks lie along a layer's inputs
    with_neighbours: "NF4 | None" = None  # the matrix that `joined` made of it and the weights after it

    def __new__(cls, codes: Tensor, scales: Tensor, shape: Sequence[int], transposed: bool = False) -> "NF4":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=codes.device)
        weight.codes, weight.scales, weight.transposed = codes, scales, transposed
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"NF4({list(self.shape)}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator in (aten.detach.default, aten.alias.default):
            return args[0].on(args[0].device)
        if operator in (aten.cat.default, aten.stack.default) and (whole := _concatenated(operator, *args)) is not None:
            return whole
        if operator._schema.is_mutable and isinstance(args[0], NF4):
            raise TypeError(f"{operator} cannot change a weight that is held in nf4")
        # It claims to be contiguous even if its codes are transposed, and a view of it relies on that.
        args, kwargs = tree_map_only(NF4, lambda each: widened(each).contiguous(), (args, kwargs or {}))
        return operator(*args, **kwargs)

    @property
    def has_whole_blocks(self) -> bool:
        """Return whether each row is made of whole blocks, which the tuned products need."""
        return not self.transposed and self.shape[-1] % BLOCK == 0

    def on(self, device: torch.device) -> "NF4":
        return NF4(self.codes.to(device), self.scales.to(device), self.shape, self.transposed)

    def swapped(self) -> "NF4":
        """Return the same codes as a weight whose last two axes have changed places."""
        *outer, rows, columns = self.shape
        return NF4(self.codes, self.scales, (*outer, columns, rows), not self.transposed)

    def rows(self, start: int, stop: int) -> "NF4":
        """Return a slice of the first axis of a weight that has whole blocks."""
        each, stop = len(self.scales) // len(self), min(stop, len(self))
        blocks = slice(start * each, stop * each)
        return NF4(self.codes[blocks], self.scales[blocks], (stop - start, *self.shape[1:]))

    def matrix(self, index: int) -> "NF4":
        """Return one matrix of a stack that has whole blocks."""
        own = self.rows(index, index + 1)
        return NF4(own.codes, own.scales, self.shape[1:])


def _concatenated(operator: Any, weights: Sequence[Tensor], dim: int = 0) -> NF4 | None:
    """Join or stack weights by their codes, as transformers does to experts. Return None if that would cut a block."""
    parts = [each for each in weights if isinstance(each, NF4) and each.has_whole_blocks]
    if len(parts) < len(weights) or not 0 <= dim < parts[0].ndim - 1:
        return None
    codes = operator([each.codes.view(*each.shape[:-1], -1) for each in parts], dim)
    scales = operator([each.scales.view(*each.shape[:-1], -1) for each in parts], dim)
    return NF4(codes.view(-1, BLOCK // 2), scales.flatten(), (*codes.shape[:-1], parts[0].shape[-1]))


def joined(weights: Sequence[Any]) -> NF4:
    """Return weights that share an input, and have whole blocks, as one matrix. They become views of its codes."""
    first = weights[0]
    if len(weights) > 1 and first.with_neighbours is None:
        first.with_neighbours = whole = _concatenated(torch.cat, weights)
        assert whole is not None
        sizes = [len(each.scales) for each in weights]
        for weight, codes, scales in zip(weights, whole.codes.split(sizes), whole.scales.split(sizes), strict=True):
            weight.codes, weight.scales = codes, scales
    return first.with_neighbours if len(weights) > 1 else first


@functools.cache
def levels_on(device: torch.device) -> Tensor:
    """Return LEVELS on a device. Their address never changes, so a CUDA graph may read them."""
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


def has_nf4(weights: Iterable[Tensor]) -> bool:
    return NF4 in map(type, weights)


def nf4_bytes(count: int) -> int:
    """Return the size of the codes and scales of this many numbers."""
    return -(-count // BLOCK) * (BLOCK // 2 + 4)


def empty(shape: Sequence[int], device: torch.device) -> NF4:
    blocks = -(-torch.Size(shape).numel() // BLOCK)
    codes = torch.empty(blocks, BLOCK // 2, dtype=torch.uint8, device=device)
    return NF4(codes, torch.empty(blocks, dtype=torch.float32, device=device), shape)


def quantise(weight: Tensor, device: torch.device | None = None) -> NF4:
    """Return a weight in nf4, on its own device or another. It is moved there a chunk at a time."""
    result, start = empty(weight.shape, device or weight.device), 0
    for chunk in weight.detach().reshape(-1).split(CHUNK):
        chunk = chunk.to(result.device, torch.float32)
        blocks = (F.pad(chunk, (0, -len(chunk) % BLOCK)) if len(chunk) % BLOCK else chunk).view(-1, BLOCK)
        own = slice(start, start := start + len(blocks))
        encode_(blocks, result.codes[own], result.scales[own])
    return result


@Kernel
def encode_(blocks: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Write each block's largest magnitude as its scale, and the code of the level that is nearest to each number."""
    levels = levels_on(blocks.device)
    scales.copy_(blocks.abs().amax(1))
    scaled = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
    nearest = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    codes.copy_(nearest[:, ::2] * 16 + nearest[:, 1::2])


@Kernel
def decode(weight: NF4, dtype: torch.dtype) -> Tensor:
    """Return the numbers of a weight's blocks, [blocks, BLOCK], rounded to `dtype`."""
    output, levels = torch.empty(len(weight.scales), BLOCK, dtype=dtype, device=weight.device), levels_on(weight.device)
    chunks = (each.split(CHUNK // BLOCK) for each in (weight.codes, weight.scales, output))
    for codes, scales, own in zip(*chunks, strict=True):
        numbers = levels.index_select(0, torch.stack([codes >> 4, codes & 15], 2).flatten().int())
        own.copy_(numbers.view(-1, BLOCK) * scales[:, None])
    return output


def widened(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an nf4 weight as a plain tensor in `dtype`, and any other weight as it is."""
    if not isinstance(weight, NF4):
        return weight
    if weight.transposed:
        return widened(weight.swapped(), dtype).mT
    return decode(weight, dtype).flatten()[: weight.numel()].view(weight.shape)


def first_numbers(weight: Tensor, count: int) -> Tensor:
    """Return the first numbers that a weight stores. Of one in nf4, only their blocks are widened."""
    if isinstance(weight, NF4):
        codes, scales = (each[: -(-count // BLOCK)] for each in (weight.codes, weight.scales))
        weight = widened(NF4(codes, scales, (min(count, weight.numel()),)))
    return weight.flatten()[:count]


@Kernel
def nf4_product(rows: Tensor, weight: NF4, start: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return rows @ weight.T in `dtype`, added to any `start` in place. The weight is rounded to the rows' type."""
    product = rows.float() @ widened(weight, rows.dtype).float().T
    return product.to(dtype) if start is None else start.copy_(start + product)


@Kernel
def grouped_nf4_product(rows: Tensor, stack: NF4, ends: Tensor) -> Tensor:
    """Multiply each group of rows by its own one of a stack [groups, outputs, inputs] that has whole blocks."""
    groups = enumerate(itertools.pairwise([0, *ends.tolist()]))
    used = [(rows[start:stop].float(), stack.matrix(index)) for index, (start, stop) in groups if stop > start]
    return torch.cat([project(own, [matrix], rows.dtype) for own, matrix in used]).to(rows.dtype)


def grouped_nf4_linear(rows: Tensor, stack: NF4, ends: Tensor) -> Tensor:
    """Apply a stack of experts, as `grouped_linear` does. Nothing that is widened is kept for the backward pass."""
    return _GroupedLinear.apply(rows, stack.swapped() if stack.transposed else stack, ends)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: NF4, ends: Tensor) -> Tensor:
        ctx.save_for_backward(ends)
        ctx.stack = stack
        if stack.has_whole_blocks:
            return grouped_nf4_product(rows, stack, ends)
        return grouped_product(rows, widened(stack, rows.dtype).mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grouped_product(grad.contiguous(), widened(ctx.stack, grad.dtype), *ctx.saved_tensors), None, None
