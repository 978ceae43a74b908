"""The processes that train one model. All are given the whole batch, and make the same calls here in the same order.

Each call blocks until every rank has made it. Only the end of the process releases one whose peer never comes.
"""

import logging
import socket
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from burnish.core.errors import BurnishError
from burnish.kernels.device import join_ranks
from burnish.kernels.shards import local

T = TypeVar("T")
NEVER = timedelta(days=7)  # whoever calls the ranks watches for a stall, and can say who waits for whom


class Stranded(BurnishError):
    """One rank left a pass that the others are still in, so none can go on. Other BurnishErrors are on all."""


class Mesh:
    """One process, alone."""

    sharded = False
    dp_size, dp_rank = 1, 0  # how many parts a batch is dealt into, and which is this rank's
    neighbours = 1  # ranks on this machine

    def all_gather(self, value: T) -> list[T]:
        """What each process gave."""
        return [value]

    def all_gather_dp(self, value: T) -> list[T]:
        """What one process gave for each share of the batch."""
        return [value]

    def agreed(self, work: Callable[[], T]) -> T:
        """Do work that involves no other rank. If it raises a BurnishError on one, it does on all."""
        return work()

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Of parameters that every rank holds whole."""

    def norm(self, grads: Sequence[Tensor]) -> float:
        return float(nn.utils.get_total_norm(grads))


SINGLE_PROCESS = Mesh()


class DistributedMesh(Mesh):
    """All of the default process group. Each `tensor_parallel` ranks in a row take the same share of a batch."""

    sharded = True

    def __init__(self, device: str, tensor_parallel: int, tick: Callable[[], None]) -> None:
        self.size, self.tick, self._peers = dist.get_world_size(), tick, tensor_parallel
        self.dp_size, self.dp_rank = self.size // tensor_parallel, dist.get_rank() // tensor_parallel
        grid = torch.arange(self.size).view(self.dp_size, tensor_parallel)
        # A mesh that made its own groups would give them torch's time limits.
        groups = [dist.new_subgroups_by_enumeration(lines.tolist(), timeout=NEVER)[0] for lines in (grid.T, grid)]
        self.device_mesh = DeviceMesh.from_group(groups, device, grid, mesh_dim_names=("data", "tensor"))
        self.world = DeviceMesh.from_group(dist.new_group(timeout=NEVER), device, mesh_dim_names=("world",))
        self.neighbours = self.all_gather(socket.gethostname()).count(socket.gethostname())

    def all_gather(self, value: T) -> list[T]:
        self.tick()
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_gather_dp(self, value: T) -> list[T]:
        return self.all_gather(value)[:: self._peers]

    def agreed(self, work: Callable[[], T]) -> T:
        try:
            result = work()
        except BurnishError as error:
            self.all_gather(str(error))
            raise
        for message in filter(None, self.all_gather("")):
            raise BurnishError(message)
        return result

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad, group=self.device_mesh.get_group("data"))

    def norm(self, grads: Sequence[Tensor]) -> float:
        by_holders: dict[int, list[Tensor]] = {}  # how many ranks make up one copy of it
        for grad in grads:
            by_holders.setdefault(grad.device_mesh.size() if isinstance(grad, DTensor) else 1, []).append(local(grad))
        squares = sum(SINGLE_PROCESS.norm(parts) ** 2 * holders / self.size for holders, parts in by_holders.items())
        return sum(self.all_gather(squares)) ** 0.5


def join(rendezvous: Path, rank: int, size: int, device: str) -> None:
    """Through a file, since torch's server for this listens on every interface."""
    # It would advise the user against gathering a split weight in two steps, which is the only way.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    store = dist.FileStore(str(rendezvous), size)
    store.set_timeout(NEVER)
    join_ranks(store, rank, size, device, NEVER)


def is_cut_off(error: BaseException | None) -> bool:
    """Whether it comes from a call to other ranks that failed. gloo's errors have no type of their own."""
    failed = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())
    return failed or (error is not None and is_cut_off(error.__cause__))
