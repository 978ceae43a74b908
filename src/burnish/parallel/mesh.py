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

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from burnish.core.errors import BurnishError
from burnish.core.settings import ClusterSettings
from burnish.kernels.device import join_ranks
from burnish.kernels.shards import local
from burnish.parallel.cut import UNCUT, Cut

T = TypeVar("T")
NEVER = timedelta(days=7)  # The ranks' caller watches for a stall instead, and can say who waits for whom.


class Stranded(BurnishError):
    """One rank left a pass that the others are still in, so none can go on. Other BurnishErrors are raised on all."""


class Mesh:
    """This Mesh is a single process, whose collective calls do nothing. `DistributedMesh` has several."""

    sharded = False
    dp_size, dp_rank = 1, 0  # the length of the "data" axis, along which a batch is dealt, and this rank's place on it
    context_size = 1  # the number of ranks among which a micro-batch's rows are dealt
    cut = UNCUT  # the part of each model that this rank holds
    splits_passes = False  # whether a rank runs only some of a pass's layers, or some of its rows
    deals_experts = False
    neighbours = 1  # the number of ranks on this machine

    def all_gather(self, value: T) -> list[T]:
        """Return the value that each rank gave."""
        return [value]

    def all_gather_dp(self, value: T) -> list[T]:
        """Return one value for each place on the "data" axis. The last stage's ranks at a place must give the same."""
        return [value]

    def agreed(self, work: Callable[[], T]) -> T:
        """Do work that involves no other rank. If it raises a BurnishError on one rank, raise that on all."""
        return work()

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Sum the gradients of parameters that every rank holds whole. Tensor-parallel ranks have the same ones."""

    def norm(self, grads: Sequence[Tensor]) -> float:
        """Return the norm of a whole gradient, given this rank's parts of it."""
        return float(nn.utils.get_total_norm(grads))


SINGLE_PROCESS = Mesh()


class DistributedMesh(Mesh):
    """A DistributedMesh lays out all ranks of the default process group as a grid, by the settings' `mesh_shape`.

    Ranks are neighbours along the last axis, which communicates most. `tick` is called to show that this rank is alive.
    Each of these holds the ranks of this rank's own stage, in another arrangement:

    Attributes:
        device_mesh: By "data", over which a layer is sharded and which includes the context axis, and by "tensor".
        world: All in a row.
        experts: By "rest", over which a rank's experts are sharded, and by "experts". It is None if none are dealt.
    """

    sharded = True

    def __init__(self, device: str, settings: ClusterSettings, tick: Callable[[], None]) -> None:
        self.size, self.tick, self._device, shape = dist.get_world_size(), tick, device, settings.mesh_shape
        stages, self.dp_size, self.context_size, tensor = shape.values()
        stage, self.dp_rank, *_ = map(int, np.unravel_index(dist.get_rank(), tuple(shape.values())))
        self.cut, ways = Cut(stages, settings.pipeline_chunks, stage), settings.expert_parallel or 1
        self.splits_passes, self.deals_experts = stages * self.context_size > 1, ways > 1
        self._stage_size = self.size // stages
        self.device_mesh = self._of_stage({"data": self._stage_size // tensor, "tensor": tensor})
        self.world = self._of_stage({"world": self._stage_size})
        self.experts = self._of_stage({"rest": self._stage_size // ways, "experts": ways}) if ways > 1 else None
        self.context = _own_group(axis_groups(shape, "context")) if self.context_size > 1 else None
        self.pipeline = self._ends = None
        self._unlike = self.device_mesh.get_group("data")  # the ranks that compute different parts of a gradient
        if stages > 1:
            self.pipeline = _own_group(axis_groups(shape, "pipeline"))
            self._ends = _own_group([[ranks[0], ranks[-1]] for ranks in axis_groups(shape, "pipeline")])
            self._unlike = _own_group(axis_groups({"unlike": self.size // tensor, "tensor": tensor}, "unlike"))
        self._one_for_each_dp_rank = axis_groups(shape, "data")[-1]  # on the last stage, which has the scores
        self._stages_holding: dict[Tensor, int] = {}  # for each parameter that more than one stage holds
        self.neighbours = self.all_gather(socket.gethostname()).count(socket.gethostname())

    def _of_stage(self, shape: Mapping[str, int]) -> DeviceMesh:
        """Arrange the ranks of this rank's stage along some axes. Every rank must call this."""
        grid = torch.arange(self.size).view(self.cut.stages, *shape.values())[self.cut.stage]
        groups = [_own_group(axis_groups({"pipeline": self.cut.stages, **shape}, axis)) for axis in shape]
        return DeviceMesh.from_group(
            groups if groups[1:] else groups[0], self._device, grid, mesh_dim_names=tuple(shape)
        )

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
            dist.all_reduce(parameter.grad, group=self._unlike)
            self._stages_holding[parameter] = self.cut.stages

    def sum_tied(self, parameters: Iterable[nn.Parameter]) -> None:
        """Sum the gradients of parameters that the first and the last stage both hold. Only those two may have any."""
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(local(parameter.grad), group=self._ends)
            self._stages_holding[parameter] = 2

    def norm(self, grads: Sequence[Tensor]) -> float:
        stages = {id(parameter.grad): count for parameter, count in self._stages_holding.items()}
        by_copies: dict[int, list[Tensor]] = {}  # by the number of copies that all ranks together hold
        for grad in grads:
            holders = grad.device_mesh.size() if isinstance(grad, DTensor) else 1
            by_copies.setdefault(stages.get(id(grad), 1) * self._stage_size // holders, []).append(local(grad))
        squares = sum(SINGLE_PROCESS.norm(parts) ** 2 / copies for copies, parts in by_copies.items())
        return sum(self.all_gather(squares)) ** 0.5


def _own_group(groups: list[list[int]]) -> Any:
    """Make process groups, and return this rank's. A DeviceMesh would give its own ones torch's time limits."""
    return dist.new_subgroups_by_enumeration(groups, timeout=NEVER)[0]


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
