"""These are the collectives that move rows among ranks, under autograd. Every rank of the group must call each one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def all_to_all(
    rows: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Send each rank its run of the rows, and return the runs that arrive. Unless sizes are given, runs are equal."""
    return _AllToAll.apply(rows, group, sent, received)


def deal_rows(rows: Tensor, group: ProcessGroup) -> Tensor:
    """Return every nth of some rows that all n ranks have, from this rank's number on. n must divide their count."""
    return _Deal.apply(rows, group)


def gather_rows(rows: Tensor, group: ProcessGroup) -> Tensor:
    """Undo `deal_rows`. All ranks must do the same with the result, since each keeps its own rows' gradient."""
    return _Gather.apply(rows, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ProcessGroup, sent: Any, received: Any) -> Tensor:
        ctx.way_back = group, received, sent
        arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(grad, *ctx.way_back), None, None, None


class _Deal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return rows[group.rank() :: group.size()].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return gather_rows(grad, ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group, parts = group, [rows.new_empty(rows.shape) for _ in range(group.size())]
        dist.all_gather(parts, rows.contiguous(), group=group)
        return torch.stack(parts, 1).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return deal_rows(grad, ctx.group), None
