"""This module writes pieces of weights to a file, either whole or as the numbers that differ from their last version.

At the rates of RL, an update is too small to change most weights once they are rounded to bf16. A delta holds the new
values themselves, so applying it is exact. Each piece comes with the checksum of all that it must then contain.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.core.errors import first_line
from burnish.parallel.pieces import Piece

BLOCK = 2**16  # A place takes two bytes, since it is counted from the start of its block.


class Damaged(RuntimeError):
    """A file of pieces cannot be read, or does not give the weights that its writer had."""


def write_pieces(path: Path, pieces: Mapping[Piece, Tensor], before: Mapping[Piece, Tensor]) -> None:
    """Write pieces, which are flat and on the host. One that is in `before` is written as a delta, if that is less."""
    stored = {"checksums": torch.tensor([_checksum(tensor) for tensor in pieces.values()])}
    for number, (piece, tensor) in enumerate(pieces.items()):
        stored[f"{number}.values"] = tensor
        if piece in before:
            changed = (tensor.view(torch.int16) != before[piece].view(torch.int16)).nonzero().flatten()
            if 2 * len(changed) < len(tensor):
                stored[f"{number}.values"] = tensor[changed]
                stored[f"{number}.places"] = (changed % BLOCK - BLOCK // 2).short()
                stored[f"{number}.counts"] = torch.bincount(changed // BLOCK).int()
    save_file(stored, path)


def read_pieces(path: Path, places: Mapping[Piece, Tensor]) -> None:
    """Read a file into the views that its pieces have in a model's weights. A piece is checked before it is copied."""
    try:
        stored = load_file(path)
        for number, (piece, place) in enumerate(places.items()):
            tensor = values = stored[f"{number}.values"]
            if (counts := stored.get(f"{number}.counts")) is not None:
                changed = BLOCK * torch.repeat_interleave(counts.long()) + stored[f"{number}.places"] + BLOCK // 2
                tensor = flat_copy(place, piece.dtype)
                tensor[changed] = values
            if _checksum(tensor) != stored["checksums"][number]:
                raise Damaged(f"the checksum of {piece.name} is wrong")
            place.copy_(tensor.view(piece.sizes))
    except (OSError, SafetensorError, LookupError, RuntimeError) as error:
        raise Damaged(f"{path} did not give the learner's weights ({first_line(error)})") from error


def flat_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of a tensor on the host, in one dimension."""
    return tensor.to("cpu", dtype, copy=True).flatten()


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.view(torch.uint8).numpy().data)
