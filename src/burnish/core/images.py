"""This module loads pictures and tracks their places among a context's token ids. It never opens a connection."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np

from burnish.core.errors import BadTask, BurnishError, first_line, need

_ID_BITS = 32
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # Pillow hands none of these to another program.
MOST_REMEMBERED = 4096
REMOTE = re.compile(r"(?!file:)[a-z][a-z\d+.-]+://", re.IGNORECASE)
DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s-]{30,}\Z")  # as PNG, JPEG, GIF and WebP begin
_SOURCE_KEYS = ("bytes", "image", "image_url", "source", "base64", "data", "url", "path")
_verified: set[str] = set()  # digests of decoded pictures, since an agent sends each picture again at every turn


class Picture:
    """A Picture holds the immutable bytes of an image file. Two pictures are equal if their digests are."""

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
        """Return a new PIL image in RGB, turned upright, and with white where the file is transparent."""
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
    """Placed says that a picture's `Expansion.ids` fill the positions [start, end) of a context."""

    start: int
    end: int
    picture: Picture


@dataclass(frozen=True)
class Expansion:
    """An Expansion is what a processor writes for one placeholder: `text`, which is `before`, `ids` and then `after`.

    The ids begin and end with a special token. The text around them is encoded with its neighbours.
    """

    text: str
    before: str
    ids: tuple[int, ...]
    after: str


class Processor(Protocol):
    """A Processor tells the renderer how a vision-language model writes a picture as tokens."""

    @property
    def placeholder(self) -> str:
        """Return the text that the chat template writes for one picture."""

    @property
    def reserved_ids(self) -> frozenset[int]:
        """Return the placeholder's id and the ids that image features replace. Outside a Placed they are plain."""

    def expand(self, picture: Picture) -> Expansion:
        """Return a picture's tokens, or raise BurnishError if it cannot be read or the processor refuses it."""


class Mark(int):
    """A Mark replaces the first id of a picture's span. It equals no token id and no other picture's mark.

    Two contexts with a common prefix of keys therefore have the same pictures in it, and may share tree rows or cache.
    """

    picture: Picture
    length: int


def keyed(ids: list[int], media: Iterable[Placed]) -> list[int]:
    """Return the "keys" of a context, which are its ids with a Mark at the start of each picture."""
    keys = list(ids)
    for placed in media:
        if placed.start < len(ids):
            mark = keys[placed.start] = Mark(int(placed.picture.digest, 16) << _ID_BITS | ids[placed.start])
            mark.picture, mark.length = placed.picture, placed.end - placed.start
    return keys


def unkeyed(keys: Sequence[int]) -> tuple[list[int], tuple[Placed, ...]]:
    """Undo `keyed`: return the plain ids, and the pictures with their places."""
    ids, media = list(keys), []
    if not max(keys, default=0) >> _ID_BITS:  # No key is large enough to be a Mark.
        return ids, ()
    for start, key in enumerate(keys):
        if isinstance(key, Mark):
            ids[start] = key % 2**_ID_BITS
            media.append(Placed(start, start + key.length, key.picture))
    return ids, tuple(media)


class BadPicture(BadTask):
    """BadPicture means that an image is missing or cannot be read."""


class PictureFile(Picture):
    """A PictureFile leaves its bytes on disk until they are needed. Pickling it sends the bytes, not the path."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path, self.digest = path, digest

    @property
    def data(self) -> bytes:
        try:
            now = Picture(self.path.read_bytes())
        except OSError as error:
            raise BurnishError(f"The image {self.path} can no longer be read: {error.strerror}. Restore it.") from None
        if now.digest != self.digest:
            raise BurnishError(f"The image {self.path} has changed since it was first read. Restore it.")
        return now.data

    def __reduce__(self) -> tuple[Any, ...]:
        return Picture, (self.data,)


def is_image(value: Any) -> bool:
    """Return whether a value is a Picture or a PIL image, neither of which can mean anything but an image."""
    return isinstance(value, Picture) or (hasattr(value, "getbands") and hasattr(value, "save"))


def is_frame(value: Any) -> bool:
    """Return whether a value is an array or a tensor with the shape of a colour image."""
    shape = tuple(getattr(value, "shape", ()))
    return len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3, 4})


def source_of(value: Any) -> Any:
    """Return the image source inside a message part or a data set's cell, or None if the part is only a placeholder."""
    while isinstance(value, Mapping):
        held = (value.get(key) for key in _SOURCE_KEYS)
        value = next((each for each in held if each is not None and not (isinstance(each, str) and not each)), None)
    return value


def as_picture(value: Any, folder: Path | None = None) -> Picture:
    """Load a path, bytes, base64, a PIL image or an array. A relative path is tried in `folder`, then in the cwd."""
    source = source_of(value)
    if isinstance(source, Picture):
        return source if isinstance(source, PictureFile) else checked(source.data)
    if isinstance(source, bytes | bytearray | memoryview):
        return checked(bytes(source))
    if isinstance(source, str) and (DATA_URL.match(source) or BARE_BASE64.match(source)):
        return from_base64(source)
    if isinstance(source, str | os.PathLike):
        return _from_file(str(source).strip(), folder)
    if is_image(source) or hasattr(source, "__array__") or isinstance(source, list):
        return _encoded(source)
    raise BadPicture(f"an image is {value!r:.60}. Give a path, bytes, a data URL, a PIL image or an array.")


def from_base64(text: str) -> Picture:
    """Decode a picture from base64 text, with or without the header of a data URL."""
    letters = "".join(unquote(text.rpartition(",")[2]).split()).rstrip("=")
    try:
        data = base64.b64decode(letters + "=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise BadPicture("an image's data is not base64. Encode the bytes of its file again.") from None
    return checked(data)


def checked(data: bytes, name: str = "an image") -> Picture:
    """Return the bytes as a Picture after decoding them, since a truncated file still has a valid header."""
    picture, images = Picture(data), need("PIL.Image", "vision", "An image")
    if picture.digest in _verified:
        return picture
    try:
        with images.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > (images.MAX_IMAGE_PIXELS or np.inf):
                raise ValueError(f"it has {image.width} by {image.height} pixels, which is too many")
            image.draft(None, (64, 64))
            image.load()
    except images.UnidentifiedImageError:
        pointer = data.startswith(b"version https://git-lfs")
        cause = "is only a Git LFS pointer" if pointer else "is not PNG, JPEG, WebP, GIF, BMP or TIFF"
        raise BadPicture(f"{name} {cause if data else 'is empty'}. Fetch it again, or save it as PNG.") from None
    except Exception as error:  # each decoder has errors of its own
        raise BadPicture(f"{name} cannot be decoded: {first_line(error)}. Save it again, or leave it out.") from None
    if len(_verified) >= MOST_REMEMBERED:
        _verified.clear()
    _verified.add(picture.digest)
    return picture


def _from_file(name: str, folder: Path | None) -> Picture:
    if REMOTE.match(name):
        raise BadPicture(f"the image {name:.100} is remote, and none is ever fetched. Download it, and give its path.")
    name = unquote(name[len("file://") :]) if name.startswith("file://") else name
    name = str(Path.home() / name[2:]) if name.startswith("~/") else name
    bases = dict.fromkeys([(folder or Path()).absolute(), Path.cwd()])
    paths = (base / spelling for base in bases for spelling in (name, name.replace("\\", "/")))  # as on Windows
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        where = "" if Path(name).is_absolute() else f" in {' or '.join(map(str, bases))}"
        raise BadPicture(f"the image {name:.200} does not exist{where}. Mend the path, or leave it out.")
    try:
        return PictureFile(path, checked(path.read_bytes(), f"the image {path}").digest)
    except OSError as error:
        raise BadPicture(f"the image {path} cannot be read: {error.strerror}. Check its permissions.") from None


def _encoded(source: Any) -> Picture:
    images, operations = (need(f"PIL.{name}", "vision", "An image") for name in ("Image", "ImageOps"))
    file = io.BytesIO()
    try:
        image = operations.exif_transpose(source) if is_image(source) else images.fromarray(_levels(source))
        image = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else image.convert("RGB")
        image.save(file, "PNG", compress_level=1)
    except BadPicture:
        raise
    except Exception as error:
        raise BadPicture(f"an image cannot be read: {first_line(error)}. Make it again, or leave it out.") from None
    return Picture(file.getvalue())


def _levels(source: Any) -> np.ndarray:
    """Return an array's pixels as uint8 [height, width(, channels)]. Its channels may come first, as in torch."""
    array = np.asarray(source.detach().cpu() if hasattr(source, "detach") else source)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if not (array.size and array.dtype.kind in "buif" and (array.ndim == 2 or array.shape[2:] in ((1,), (3,), (4,)))):
        shown = f"{np.shape(source)} {array.dtype}"
        raise BadPicture(f"an image is an array of {shown}. Give it a height, a width, and 1, 3 or 4 channels.")
    top = 255 if array.dtype.kind in "ui" else 1
    if not 0 <= array.min() <= array.max() <= top:
        span = f"from {array.min():g} to {array.max():g}"
        raise BadPicture(f"an image's array runs {span}. Give whole numbers from 0 to 255, or floats from 0 to 1.")
    levels = (array if top == 255 else np.rint(array * 255.0)).astype(np.uint8)
    return levels[..., 0] if levels.shape[2:] == (1,) else levels
