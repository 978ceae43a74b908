"""This module reads sharded tensors, and makes the all-reduces of a tensor-parallel linear layer."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, which shares the tensor's memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def first_index(tensor: Tensor) -> int:
    """Return the index that the first element of this rank's shard has in the whole tensor, flattened."""
    if not isinstance(tensor, DTensor):
        return 0
    (chunk,) = tensor.__create_chunk_list__()  # A checkpoint places it by this too.
    return sum(offset * tensor.shape[axis + 1 :].numel() for axis, offset in enumerate(chunk.offsets))


def shard_like(sharded: Tensor, full: Tensor) -> Tensor:
    """Return the part of a whole tensor that this rank holds of another, of the same shape."""
    if not isinstance(sharded, DTensor):
        return full
    return distribute_tensor(full, sharded.device_mesh, sharded.placements, src_data_rank=None).to_local()


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor from all ranks. This is a collective, so every rank must call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()  # It may have been offloaded.


@dataclass(frozen=True)
class Split:
    """A Split shards a linear layer among a group's ranks: by outputs (column-parallel) or inputs (row-parallel)."""

    group: dist.ProcessGroup
    by_outputs: bool

    def before(self, rows: Tensor) -> Tensor:
        return _Sum.apply(rows, self.group, False) if self.by_outputs else rows

    def after(self, output: Tensor) -> Tensor:
        return output if self.by_outputs else _Sum.apply(output, self.group, True)


class _Sum(torch.autograd.Function):
    """_Sum all-reduces in the forward pass if `in_forward`, and otherwise in the backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, in_forward: bool) -> Tensor:
        ctx.group, ctx.in_forward = group, in_forward
        return _summed(tensor, group) if in_forward else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.in_forward else _summed(grad, ctx.group), None, None


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
