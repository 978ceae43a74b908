"""Pictures, and where they stand among a context's ids."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from burnish.core.extras import need

_ID_BITS = 32


class Picture:
    """The bytes of an image file, which never change. Two are equal if their digests are."""

    def __init__(self, data: bytes) -> None:
        self._data, self.digest = data, hashlib.sha256(data).hexdigest()

    @property
    def data(self) -> bytes:
        return self._data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Picture({self.digest[:12]})"

    def __deepcopy__(self, _: object) -> Picture:
        return self

    def image(self) -> Any:
        """A new PIL image in RGB, upright, and on white where the file is transparent."""
        images, operations = (need(f"PIL.{name}", "vision", "A picture") for name in ("Image", "ImageOps"))
        with images.open(io.BytesIO(self.data)) as file:
            image = operations.exif_transpose(file)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = image.convert("I").point(lambda level: level / 257)
        if image.has_transparency_data:
            image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@dataclass(frozen=True)
class Placed:
    """A picture whose `Expansion.ids` stand at [start, end) of a context."""

    start: int
    end: int
    picture: Picture


@dataclass(frozen=True)
class Expansion:
    """What a processor writes in place of one placeholder: `text`, which is `before`, then `ids`, then `after`.

    The ids begin and end with a special token. The text around them is encoded with its neighbours.
    """

    text: str
    before: str
    ids: tuple[int, ...]
    after: str


class Processor(Protocol):
    """What a conversation needs to know of a model that sees."""

    @property
    def placeholder(self) -> str:
        """What the chat template writes for one picture."""

    @property
    def reserved_ids(self) -> frozenset[int]:
        """The placeholder, and the ids that a picture's features replace. Outside a `Placed` they are plain tokens."""

    def expand(self, picture: Picture) -> Expansion:
        """Raises BurnishError if the picture cannot be read, or the processor refuses it."""


class Mark(int):
    """Stands for the first id of a picture's span, and equals no id and no other picture's mark.

    So whatever shares a prefix of keys, be it rows or pages of cache, shares the pictures in it too.
    """

    picture: Picture
    length: int


def keyed(ids: list[int], media: Iterable[Placed]) -> list[int]:
    """The ids as keys: with a `Mark` at the start of each picture."""
    keys = list(ids)
    for placed in media:
        if placed.start < len(ids):
            mark = keys[placed.start] = Mark(int(placed.picture.digest, 16) << _ID_BITS | ids[placed.start])
            mark.picture, mark.length = placed.picture, placed.end - placed.start
    return keys


def unkeyed(keys: Sequence[int]) -> tuple[list[int], tuple[Placed, ...]]:
    """The ids and pictures that `keyed` was given."""
    ids, media = list(keys), []
    for start, key in enumerate(keys) if max(keys, default=0) >> _ID_BITS else ():
        if isinstance(key, Mark):
            ids[start] = key % 2**_ID_BITS
            media.append(Placed(start, start + key.length, key.picture))
    return ids, tuple(media)
