"""A row's images: finding them, and putting them where they belong in its messages."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.core.images import (
    BARE_BASE64,
    DATA_URL,
    REMOTE,
    BadPicture,
    Picture,
    as_picture,
    is_frame,
    is_image,
    source_of,
)
from burnish.core.messages import is_image_part, joined, parts_of, pictures_in, resolved
from burnish.core.records import Message, is_text_part, text_of
from burnish.data.names import as_data, column, is_blank, keys_by_name, plain_name

IMAGES = ("images", "image")
MARK = "<image>"
NOT_IMAGES = ' If the column {} holds no images for the model, set data.columns.images = "".'
_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|ppm)\Z", re.IGNORECASE)


def image_column(row: Mapping[str, Any], columns: Mapping[str, str]) -> str | None:
    """The one that data.columns names, where "" is none; or else one of the usual names that is not blank."""
    if named := [columns[name] for name in IMAGES if name in columns]:
        return named[0] or None
    keys = keys_by_name(tuple(row))
    found = [name for name in IMAGES if name in keys and not is_blank(row[keys[name]])]
    if found[1:]:
        raise BadPicture('this row has both image and images. Choose one, as with data.columns.images = "images".')
    return found[0] if found else None


def why_unshown(row: Mapping[str, Any], columns: Mapping[str, str], sees: Callable[[], bool]) -> str | None:
    """Say why a column of images that no setting names could not be shown, and what would help. `sees` is the model."""
    found = [] if columns.keys() & IMAGES else [key for key in image_keys(tuple(row)) if not is_blank(row[key])]
    if found and not sees():
        return (
            f"its {found[0]} would not be shown, since the model reads only text. Choose a vision-language model "
            "(Qwen3.5 and Gemma 3 need vision.enabled)"
        )
    if found and not any(plain_name(key) in IMAGES for key in found):
        return f"its {found[0]} would not be shown, since its name is not a usual one. Name it in data.columns.images"
    return None


@functools.lru_cache(256)
def image_keys(keys: tuple[Any, ...]) -> list[Any]:
    return [key for key in keys if re.fullmatch(r"images?|image_?(\d+|paths?|urls?|files?)", plain_name(key))]


def read_pictures(row: dict[str, Any], columns: Mapping[str, str], place: str, surely: bool) -> list[Picture]:
    """Return the pictures of the row's column of them, and put them in its place. Unless `surely`, it may hold none."""
    name, named = image_column(row, columns), [name for name in IMAGES if columns.get(name)]
    if name is None or not (surely or named or surely_images(column(row, name))):
        return []
    pictures = read_column(row, name, place)
    for each in [name, *named] if pictures else ():
        put_back(row, each, pictures)
    return pictures


def read_column(row: Mapping[str, Any], name: str | None, place: str) -> list[Picture]:
    try:
        return [] if name is None else [as_picture(each, _folder_of(place)) for each in _items(column(row, name))]
    except BadPicture as error:
        doubtful = not surely_images(column(row, name or "")) and name in IMAGES
        raise BadPicture(f"{error}{NOT_IMAGES.format(name) * doubtful}") from None


def surely_images(cell: Any) -> bool:
    """An environment's `image` may as well be a container's, or the address of a product's photograph."""
    source = source_of(next(iter(_items(cell)), None))
    if isinstance(source, str | os.PathLike):
        text = str(source).strip()
        return not REMOTE.match(text) and bool(_SUFFIX.search(text) or DATA_URL.match(text) or BARE_BASE64.match(text))
    return is_image(source) or is_frame(source) or isinstance(source, bytes)


def put_back(row: dict[str, Any], name: str, pictures: list[Picture]) -> None:
    """Put the pictures in place of the cell that they were read from, which may be large, or no data at all."""
    keys, (outer, _, rest) = keys_by_name(tuple(row)), name.partition(".")
    if (key := keys.get(name) or keys.get(plain_name(name))) is not None:
        row[key] = pictures if _is_several(as_data(row[key])) else pictures[0]
    elif isinstance(row[key := keys[plain_name(outer)]], Mapping):
        put_back(inner := dict(row[key]), rest, pictures)
        row[key] = inner


def shown(messages: Sequence[Message], pictures: Sequence[Picture], place: str) -> Sequence[Message]:
    """The pictures go to the image parts that hold none; or else to the marks; or else before the first question."""
    parts = [part for message in messages for part in parts_of(message.get("content"))]
    if not pictures and not any(map(is_image_part, parts)):
        return messages
    folder, left = _folder_of(place), iter(pictures)
    empty = sum(is_image_part(part) and source_of(part) is None for part in parts)
    marks = sum(text_of({"content": [part]}).count(MARK) for part in parts if not is_image_part(part))
    if pictures and (places := empty or marks) and places != len(pictures):
        what = f"image part{'s' * (places > 1)} to fill" if empty else f"{MARK} mark{'s' * (places > 1)}"
        raise BadPicture(
            f"this row has {len(pictures)} image{'s' * (len(pictures) > 1)}, but {places} {what}. Give each its own."
        )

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
        return not (cell and isinstance(cell[0], list))  # which is an array's first row
    return getattr(cell, "ndim", 0) in (1, 4)  # pandas reads Parquet's lists as arrays


def _items(cell: Any) -> list[Any]:
    cell = as_data(cell)
    return list(cell) if _is_several(cell) else [] if cell is None else [cell]


def _folder_of(place: str) -> Path | None:
    """That of the file which the place names, before its line or its row."""
    source = Path(re.sub(r"(, (line|row) \d+)+\Z", "", place))
    return source.parent if source.is_file() else source if source.is_dir() else None
