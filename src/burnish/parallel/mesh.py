"""The mesh of ranks: the processes that train one model, arranged along named axes.

Every rank is given the whole batch, and makes the same calls of the mesh in the same order. Each call blocks until
every rank has made it. If a peer never does, only the end of the process releases the others.
"""

import logging
import math
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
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
NEVER = timedelta(days=7)  # The ranks' caller watches for a stall instead, and can say who waits for whom.


class Stranded(BurnishError):
    """One rank left a pass that the others are still in, so none can go on. Other BurnishErrors are raised on all."""


class Mesh:
    """This Mesh is a single process, whose collective calls do nothing. `DistributedMesh` has several."""

    sharded = False
    dp_size, dp_rank = 1, 0  # the length of the "data" axis, along which a batch is dealt, and this rank's place on it
    neighbours = 1  # the number of ranks on this machine

    def all_gather(self, value: T) -> list[T]:
        """Return the value that each rank gave."""
        return [value]

    def all_gather_dp(self, value: T) -> list[T]:
        """Return one value for each place on the "data" axis. Ranks at the same place must give the same value."""
        return [value]

    def agreed(self, work: Callable[[], T]) -> T:
        """Do work that involves no other rank. If it raises a BurnishError on one rank, raise that on all."""
        return work()

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Sum, along the "data" axis, the gradients of parameters that every rank holds whole."""

    def norm(self, grads: Sequence[Tensor]) -> float:
        """Return the norm of a whole gradient, given this rank's parts of it."""
        return float(nn.utils.get_total_norm(grads))


SINGLE_PROCESS = Mesh()


class DistributedMesh(Mesh):
    """A DistributedMesh lays out all ranks of the default process group as a grid.

    `shape` gives the length of each axis by its name, and must have one called "data". Ranks are neighbours along the
    last axis, so that should be the one that communicates most. `tick` is called to show that this rank is alive.
    """

    sharded = True

    def __init__(self, device: str, shape: Mapping[str, int], tick: Callable[[], None]) -> None:
        self.size, self.tick = dist.get_world_size(), tick
        grid = torch.arange(self.size).view(*shape.values())
        # A DeviceMesh that made its own groups would give them torch's time limits.
        groups = [dist.new_subgroups_by_enumeration(axis_groups(shape, axis), timeout=NEVER)[0] for axis in shape]
        self.device_mesh = DeviceMesh.from_group(groups, device, grid, mesh_dim_names=tuple(shape))
        self.world = DeviceMesh.from_group(dist.new_group(timeout=NEVER), device, mesh_dim_names=("world",))
        self.dp_size, self.dp_rank = shape["data"], self.device_mesh.get_local_rank("data")
        self._one_for_each_dp_rank = axis_groups(shape, "data")[0]
        self.neighbours = self.all_gather(socket.gethostname()).count(socket.gethostname())

    def all_gather(self, value: T) -> list[T]:
        self.tick()
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_gather_dp(self, value: T) -> list[T]:
        values = self.all_gather(value)
        return [values[rank] for rank in self._one_for_each_dp_rank]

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
        by_holders: dict[int, list[Tensor]] = {}  # by the number of ranks that together hold one copy
        for grad in grads:
            by_holders.setdefault(grad.device_mesh.size() if isinstance(grad, DTensor) else 1, []).append(local(grad))
        squares = sum(SINGLE_PROCESS.norm(parts) ** 2 * holders / self.size for holders, parts in by_holders.items())
        return sum(self.all_gather(squares)) ** 0.5


def axis_groups(shape: Mapping[str, int], axis: str) -> list[list[int]]:
    """Return the groups of ranks whose places in a mesh differ only along one axis."""
    grid = torch.arange(math.prod(shape.values())).view(*shape.values())
    return grid.movedim(list(shape).index(axis), -1).reshape(-1, shape[axis]).tolist()


def join(rendezvous: Path, rank: int, size: int, device: str) -> None:
    """Join the process group. The ranks meet through a file, since torch's server listens on every interface."""
    # It would advise the user against gathering a split weight in two steps, which is the only way.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    store = dist.FileStore(str(rendezvous), size)
    store.set_timeout(NEVER)
    join_ranks(store, rank, size, device, NEVER)


def is_cut_off(error: BaseException | None) -> bool:
    """Return whether an error comes from a failed call to other ranks. gloo's errors have no type of their own."""
    failed = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())
    return failed or (error is not None and is_cut_off(error.__cause__))
