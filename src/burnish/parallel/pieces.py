"""This module describes a model's weights as pieces of bounded size, each of which one rank owns.

A rank offers whatever it holds: shards on any mesh, whole tensors, and only some of the model's names. A piece that
several ranks hold is given to one of them. Nothing else about the layout is known to those who move the weights.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from burnish.core.protocols import Weights
from burnish.kernels.shards import local
from burnish.parallel.mesh import Mesh

PIECE_NUMBERS = 2**24  # the most numbers in a piece
MESSAGE_BYTES = 2**26


@dataclass(frozen=True)
class Piece:
    """A Piece is a block of the tensor `name`, whose whole shape is `shape`."""

    name: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    def of(self, whole: Tensor) -> Tensor:
        """Return this piece of the whole tensor, as a view."""
        return whole[tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))]


def held_pieces(weights: Weights) -> dict[Piece, Tensor]:
    """Return the pieces that this process holds, as views of its tensors."""
    pieces: dict[Piece, Tensor] = {}
    for name, weight in weights.items():
        part, offsets = local(weight.detach()), (0,) * weight.ndim
        if part.numel():
            if isinstance(weight, DTensor):  # This is how a distributed checkpoint learns where a shard lies.
                offsets = tuple(weight.__create_chunk_list__()[0].offsets)
            pieces.update(_cut(Piece(name, tuple(weight.shape), offsets, tuple(part.shape), part.dtype), part))
    return pieces


def _cut(piece: Piece, tensor: Tensor, axis: int = 0) -> Iterator[tuple[Piece, Tensor]]:
    if tensor.numel() <= PIECE_NUMBERS:
        yield piece, tensor
        return
    step = max(PIECE_NUMBERS // (tensor.numel() // tensor.shape[axis]), 1)
    for number, part in enumerate(tensor.split(step, axis)):
        offsets = tuple(start + number * step * (at == axis) for at, start in enumerate(piece.offsets))
        yield from _cut(replace(piece, offsets=offsets, sizes=tuple(part.shape)), part, axis + 1)


def deal(held: Sequence[Sequence[Piece]]) -> list[list[Piece]]:
    """Give each piece to one of the ranks that hold it: the one that has the fewest bytes so far."""
    holders: dict[Piece, list[int]] = {}
    for rank, pieces in enumerate(held):
        for piece in pieces:
            holders.setdefault(piece, []).append(rank)
    owned: list[list[Piece]] = [[] for _ in held]
    loads, numbers = [0] * len(held), Counter[str]()
    for piece, ranks in holders.items():
        owner = min(ranks, key=loads.__getitem__)
        owned[owner].append(piece)
        loads[owner] += piece.nbytes
        numbers[piece.name] += math.prod(piece.sizes)
    if wrong := {piece.name for piece in holders if numbers[piece.name] != math.prod(piece.shape)}:
        raise ValueError(f"the ranks' pieces of {min(wrong)} overlap, or leave a part of it out")
    return owned


def messages(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Group pieces, in order, into lists that each have one type and at most MESSAGE_BYTES."""
    for _, alike in itertools.groupby(pieces, lambda piece: piece.dtype):
        message, size = list[Piece](), 0
        for piece in alike:
            if message and size + piece.nbytes > MESSAGE_BYTES:
                yield message
                message, size = [], 0
            message.append(piece)
            size += piece.nbytes
        yield message


class Ownership:
    """An Ownership says which rank owns each piece of some weights. Every rank must make it at the same point."""

    def __init__(self, weights: Weights, mesh: Mesh) -> None:
        self.held = list(held_pieces(weights))  # by this rank, whether it owns them or not
        held = mesh.all_gather(self.held)
        self.rank, self.owned = dist.get_rank() if mesh.sharded else 0, deal(held)
        # These are all of the ranks' weights, on the meta device.
        self.outline = outline_of(itertools.chain(*held))

    def own(self, weights: Weights) -> dict[Piece, Tensor]:
        """Return this rank's own pieces of those weights that are given."""
        held = held_pieces(weights)
        return {piece: held[piece] for piece in self.owned[self.rank] if piece in held}

    def assemble(
        self,
        weights: Weights,
        wanted: Sequence[Collection[str]],
        type_of: Callable[[torch.dtype], torch.dtype],
        device: torch.device,
    ) -> dict[str, Tensor]:
        """Put together on each rank n the tensors that `wanted[n]` names. Every rank must call this."""
        taker = {name: rank for rank, names in enumerate(wanted) for name in names}
        own = self.own({name: weights[name] for name in taker if name in weights})
        like = {name: self.outline[name] for name, rank in taker.items() if rank == self.rank}
        whole = {name: torch.empty(x.shape, dtype=type_of(x.dtype), device=device) for name, x in like.items()}
        transfers, copies = [], []
        for owner, pieces in enumerate(self.owned):
            for tag, piece in enumerate(pieces):
                if piece.name in whole:
                    place = piece.of(whole[piece.name])
                    if owner == self.rank:
                        place.copy_(own[piece])
                        continue
                    if not place.is_contiguous():
                        copies.append((place, place.new_empty(piece.sizes)))
                        place = copies[-1][1]
                    transfers.append(dist.P2POp(dist.irecv, place, owner, tag=tag))
                elif piece.name in taker and owner == self.rank:
                    part = own[piece].to(device, type_of(piece.dtype)).contiguous()
                    transfers.append(dist.P2POp(dist.isend, part, taker[piece.name], tag=tag))
        if len(self.owned) > 1:  # NCCL needs every rank for a group's first call, and some may have no transfer.
            dist.all_reduce(torch.zeros(1, device=device))
        for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
            transfer.wait()
        for place, received in copies:
            place.copy_(received)
        return whole


def outline_of(pieces: Iterable[Piece]) -> Mapping[str, Tensor]:
    """Return, on the meta device, the whole tensors to which some pieces belong."""
    one_of_each = {piece.name: piece for piece in pieces}
    return {name: torch.empty(piece.shape, dtype=piece.dtype, device="meta") for name, piece in one_of_each.items()}
