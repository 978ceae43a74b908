"""These functions handle pictures in message content, where each is a part `{"type": "image", "image": Picture}`."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from burnish.core.images import BadPicture, Picture, as_picture, is_image, source_of
from burnish.core.records import is_text_part, text_of

Content = str | list[dict[str, Any]]
IMAGE_TYPES = ("image", "image_url", "input_image")
NO_IMAGE = "a message has a part of the type {}, but no image for it. Put one in the part, or in an images column."


def is_image_part(part: Any) -> bool:
    """Return whether a part is an image: bare, or in transformers', OpenAI's or Anthropic's form. A string is text."""
    if isinstance(part, Mapping):
        filled = {key for key, value in part.items() if value is not None}
        return part.get("type") in IMAGE_TYPES or filled in ({"image"}, {"bytes"}, {"bytes", "path"})
    return is_image(part) or isinstance(part, bytes | os.PathLike) or getattr(part, "ndim", 0) > 1


def parts_of(content: Any) -> list[Any]:
    if isinstance(content, list | tuple):
        return list(content)
    return [] if content is None else [content]


def resolved(content: Any, folder: Path | None = None) -> Any:
    """Return the content with each image loaded as a Picture. Content with no image is returned unchanged."""
    if isinstance(content, str) or not any(map(is_image_part, parts := parts_of(content))):
        return content
    for part in (part for part in parts if is_image_part(part) and source_of(part) is None):
        raise BadPicture(NO_IMAGE.format(part.get("type", "image")))
    return joined([as_picture(part, folder) if is_image_part(part) else part for part in parts])


def joined(*contents: Any, between: str = "") -> Content:
    """Concatenate texts, pictures and lists of parts. The result is a string if all of them are text."""
    parts: list[Any] = []
    for number, content in enumerate(filter(None, contents)):
        for part in [between, *parts_of(content)] if number else parts_of(content):
            if isinstance(part, Picture):
                parts.append({"type": "image", "image": part})
            elif not is_text_part(part):
                parts.append(part)
            elif text := text_of({"content": [part]}):
                before = parts.pop()["text"] if parts and is_text_part(parts[-1]) else ""
                parts.append({"type": "text", "text": before + text})
    return text_of({"content": parts}) if all(map(is_text_part, parts)) else parts


def pictures_in(messages: Iterable[Mapping[str, Any]]) -> list[Picture]:
    """Return the pictures of some messages, in order."""
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    parts = (part for content in contents for part in content if isinstance(part, Mapping))
    return [part["image"] for part in parts if part.get("type") == "image" and isinstance(part.get("image"), Picture)]


def swapped(value: Any, swap: Callable[[Picture], Any]) -> Any:
    """Return a task or other nested data with `swap` applied to each picture. Only what changes is copied."""
    if isinstance(value, dict):
        items = {key: swapped(item, swap) for key, item in value.items()}
        if all(items[key] is item for key, item in value.items()):
            return value
        changed = copy.copy(value)  # This keeps the attributes of a ReadTask.
        changed.update(items)
        return changed
    if type(value) in (list, tuple):
        each = [swapped(item, swap) for item in value]
        return value if all(new is old for new, old in zip(each, value, strict=True)) else type(value)(each)
    return swap(value) if isinstance(value, Picture) else value
