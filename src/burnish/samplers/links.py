"""A link carries pieces of weights from one learner to one replica, in a process group of those two alone.

So the death of a process breaks only its own links. Each call blocks until the other end makes the matching one, and
must therefore run on a thread that can be abandoned.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.kernels.device import pair_group, synchronize
from burnish.parallel.pieces import Piece

PATIENCE = timedelta(minutes=10)


@dataclass(frozen=True)
class Route:
    """A Route tells both ends how to make a link. They meet through a file, so that no server has to listen."""

    rendezvous: Path
    device: torch.device  # on which the messages are put together and received
    loopback: bool


class Link:
    """A Link is one end of a route. It connects at its first use."""

    def __init__(self, route: Route, sends: bool) -> None:
        self.route, self._sends = route, sends
        self._group: Any = None

    def send(self, pieces: Sequence[Piece], tensors: Sequence[Tensor]) -> None:
        """Send tensors as one message, rounded to the type of their pieces."""
        message, parts = self._message(pieces)
        for part, tensor in zip(parts, tensors, strict=True):
            part.copy_(tensor)
        self._broadcast(message)

    def receive(self, pieces: Sequence[Piece]) -> list[Tensor]:
        message, parts = self._message(pieces)
        self._broadcast(message)
        return parts

    def abort(self) -> None:
        """Give up the link. With NCCL, that frees the device from a call that the other end will never answer."""
        if self._group is not None:
            self._group.abort()

    def _message(self, pieces: Sequence[Piece]) -> tuple[Tensor, list[Tensor]]:
        lengths = [math.prod(piece.sizes) for piece in pieces]
        message = torch.empty(sum(lengths), dtype=pieces[0].dtype, device=self.route.device)
        return message, [part.view(piece.sizes) for part, piece in zip(message.split(lengths), pieces, strict=True)]

    def _broadcast(self, message: Tensor) -> None:
        route = self.route
        if self._group is None:
            store = dist.FileStore(str(route.rendezvous), 2)
            store.set_timeout(PATIENCE)
            self._group = pair_group(store, 0 if self._sends else 1, route.device, route.loopback, PATIENCE)
        self._group.broadcast([message]).wait()
        synchronize(route.device)


class Links:
    """Links holds a process's link to each of its peers. A new route to a peer replaces the link that there was."""

    def __init__(self, sends: bool) -> None:
        self._sends, self._links = sends, dict[int, Link]()

    def to(self, peer: int, route: Route) -> Link:
        if peer not in self._links or self._links[peer].route != route:
            self.abort(peer)
            self._links[peer] = Link(route, self._sends)
        return self._links[peer]

    def abort(self, peer: int) -> None:
        if peer in self._links:
            self._links.pop(peer).abort()
