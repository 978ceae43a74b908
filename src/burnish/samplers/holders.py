"""Weights are sent by the processes that hold them. This module says how the main process calls on those."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from burnish.core.protocols import Weights
from burnish.runtime.jobs import in_thread
from burnish.runtime.threads import Compute


class Holders(Protocol):
    """Holders are the processes that hold some weights. Each has a `Sender`, whose methods are called by name."""

    async def each(self, method: str, *args: Any) -> list[Any]:
        """Call a plain method in every process at once, with that process's weights first. Return all the results."""

    async def one(self, rank: int, method: str, *args: Any) -> Any:
        """Call an async method in one process. The call may be abandoned, and holds up no other."""


class OnRanks(Mapping[str, Tensor]):
    """These weights are spread over ranks, which are their `Holders`. Reading one brings it to this process."""

    @abstractmethod
    def call_each(self, method: str, *args: Any) -> list[Any]:
        """Do as `each` does, blocking this thread."""

    @abstractmethod
    async def one(self, rank: int, method: str, *args: Any) -> Any: ...

    async def each(self, method: str, *args: Any) -> list[Any]:
        return await in_thread(self.call_each, method, *args)


@dataclass(frozen=True)
class _Here:
    weights: Weights
    sender: Any
    compute: Compute

    async def each(self, method: str, *args: Any) -> list[Any]:
        return [await self.compute(getattr(self.sender, method), self.weights, *args)]

    async def one(self, rank: int, method: str, *args: Any) -> Any:
        return await getattr(self.sender, method)(*args)


def holders_of(weights: Weights, sender: Any, compute: Compute) -> Holders:
    """Return the ranks that hold the weights, or else this process, whose `Sender` is given."""
    return weights if isinstance(weights, OnRanks) else _Here(weights, sender, compute)
