"""This module finds a row's images, and puts them where they belong in its messages."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.core import images
from burnish.core.images import BadPicture, Picture, as_picture, is_frame, is_image, source_of
from burnish.core.messages import is_image_part, joined, parts_of, pictures_in, resolved
from burnish.core.records import Message, is_text_part, text_of
from burnish.data.names import as_data, column, is_blank, keys_by_name, plain_name

Sees = Callable[[], bool]  # It returns whether the model reads images.
IMAGES = ("images", "image")
MARK = "<image>"
NOT_IMAGES = ' If the column {} holds no images for the model, set data.columns.images = "".'
_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|ppm)\Z", re.IGNORECASE)


def image_column(row: Mapping[str, Any], columns: Mapping[str, str]) -> str | None:
    """Return the column of images that data.columns names ("" means none), or else a usual one that is not blank."""
    if named := [columns[name] for name in IMAGES if name in columns]:
        return named[0] or None
    keys = keys_by_name(tuple(row))
    found = [name for name in IMAGES if name in keys and not is_blank(row[keys[name]])]
    if found[1:]:
        raise BadPicture('this row has both image and images. Choose one, as with data.columns.images = "images".')
    return found[0] if found else None


def why_unshown(row: Mapping[str, Any], columns: Mapping[str, str], sees: Sees) -> str | None:
    """Return why a column of images that no setting names cannot be shown, with the fix, or None if it can be."""
    found = [] if columns.keys() & IMAGES else [key for key in image_keys(tuple(row)) if not is_blank(row[key])]
    if found and not sees():
        fix = "Choose a vision-language model (Qwen3.5 and Gemma 3 need vision.enabled)"
        return f"its {found[0]} would not be shown, since the model reads only text. {fix}"
    if found and not any(plain_name(key) in IMAGES for key in found):
        return f"its {found[0]} would not be shown, since its name is not a usual one. Name it in data.columns.images"
    return None


@functools.lru_cache(256)
def image_keys(keys: tuple[Any, ...]) -> list[Any]:
    return [key for key in keys if re.fullmatch(r"images?|image_?(\d+|paths?|urls?|files?)", plain_name(key))]


def read_pictures(row: dict[str, Any], columns: Mapping[str, str], place: str, surely: bool) -> list[Picture]:
    """Load the row's images, and put them in place of their cell. Unless `surely`, a doubtful column is ignored."""
    name, named = image_column(row, columns), [name for name in IMAGES if columns.get(name)]
    if name is None or not (surely or named or surely_images(column(row, name))):
        return []
    try:
        pictures = [as_picture(each, _folder_of(place)) for each in _items(column(row, name))]
    except BadPicture as error:
        doubtful = not surely_images(column(row, name)) and name in IMAGES
        raise BadPicture(f"{error}{NOT_IMAGES.format(name) if doubtful else ''}") from None
    if pictures:
        for each in (name, *named):
            put_back(row, each, pictures)
    return pictures


def surely_images(cell: Any) -> bool:
    """Return whether a cell surely holds images. An environment's `image` may name a container, or be a mere URL."""
    source = source_of(next(iter(_items(cell)), None))
    if isinstance(source, str | os.PathLike):
        text = str(source).strip()
        is_inline = images.DATA_URL.match(text) or images.BARE_BASE64.match(text)
        return not images.REMOTE.match(text) and bool(_SUFFIX.search(text) or is_inline)
    return is_image(source) or is_frame(source) or isinstance(source, bytes)


def put_back(row: dict[str, Any], name: str, pictures: list[Picture]) -> None:
    """Put images in place of the cell that they were read from, which may be large or unfit to store as JSON."""
    keys, (outer, _, rest) = keys_by_name(tuple(row)), name.partition(".")
    if (key := keys.get(name) or keys.get(plain_name(name))) is not None:
        row[key] = pictures if _is_several(as_data(row[key])) else pictures[0]
    elif isinstance(row[key := keys[plain_name(outer)]], Mapping):
        put_back(inner := dict(row[key]), rest, pictures)
        row[key] = inner


def shown(messages: Sequence[Message], pictures: Sequence[Picture], place: str) -> Sequence[Message]:
    """Put images into messages: in their empty image parts, else at their <image> tags, else in the first user turn."""
    parts = [part for message in messages for part in parts_of(message.get("content"))]
    if not pictures and not any(map(is_image_part, parts)):
        return messages
    folder, left = _folder_of(place), iter(pictures)
    empty = sum(is_image_part(part) and source_of(part) is None for part in parts)
    marks = sum(text_of({"content": [part]}).count(MARK) for part in parts if not is_image_part(part))
    if pictures and (places := empty or marks) and places != len(pictures):
        plural = "s" if places > 1 else ""
        what = f"image part{plural} to fill" if empty else f"{MARK} mark{plural}"
        noun = "images" if len(pictures) > 1 else "image"
        raise BadPicture(f"this row has {len(pictures)} {noun}, but {places} {what}. Give each its own.")

    def filled(part: Any) -> Iterator[Any]:
        if is_image_part(part):
            yield next(left, part) if source_of(part) is None else part
        elif pictures and not empty and is_text_part(part):
            first, *others = text_of({"content": [part]}).split(MARK)
            yield from [first, *(each for text in others for each in (next(left), text))]
        else:
            yield part

    done = []
    for message in messages:
        content = [each for part in parts_of(message.get("content")) for each in filled(part)]
        done.append({**message, "content": resolved(content, folder)} if any(map(is_image_part, content)) else message)
    # Some data sets name an image both in its part and in the column.
    if rest := [picture for picture in left if picture not in pictures_in(done)]:
        if (at := next((at for at, message in enumerate(done) if message["role"] == "user"), None)) is None:
            raise BadPicture(f"this row has an image, but no user's message to show it in. Add one, or a {MARK} mark.")
        done[at] = {**done[at], "content": joined(rest, done[at]["content"])}
    return done


def _is_several(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return not (cell and isinstance(cell[0], list))  # A nested list is one image's pixels.
    return getattr(cell, "ndim", 0) in (1, 4)  # pandas reads Parquet's lists as arrays.


def _items(cell: Any) -> list[Any]:
    cell = as_data(cell)
    if cell is None:
        return []
    return list(cell) if _is_several(cell) else [cell]


def _folder_of(place: str) -> Path | None:
    """Return the folder of the file that a row's place names, against which relative paths are resolved."""
    source = Path(re.sub(r"(, (line|row) \d+)+\Z", "", place))
    if source.is_file():
        return source.parent
    return source if source.is_dir() else None
