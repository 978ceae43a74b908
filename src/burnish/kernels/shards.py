"""Tensors of which each rank holds a part, and the two sums that join a layer which is split among ranks."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which shares the tensor's memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for it."""
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()  # it may have been offloaded


@dataclass(frozen=True)
class Split:
    """Among the ranks of a group, each makes some of a linear layer's outputs, or else takes some of its inputs."""

    group: dist.ProcessGroup
    by_outputs: bool

    def before(self, rows: Tensor) -> Tensor:
        return _Sum.apply(rows, self.group, False) if self.by_outputs else rows

    def after(self, output: Tensor) -> Tensor:
        return output if self.by_outputs else _Sum.apply(output, self.group, True)


class _Sum(torch.autograd.Function):
    """Sums over the ranks in one direction, and changes nothing in the other."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, now: bool) -> Tensor:
        ctx.group, ctx.now = group, now
        return _summed(tensor, group) if now else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.now else _summed(grad, ctx.group), None, None


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
