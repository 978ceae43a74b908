"""This module turns a table of prompts, clips and pictures into tasks, and reads and writes clips.

In memory, a clip is a tensor [3, T, H, W] with values from -1 to 1.
"""

import itertools
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.core.errors import BadTask, BurnishError, first_line, need, suggestion
from burnish.core.images import Picture
from burnish.core.records import Task
from burnish.data.names import TableRow, column, has_column, plain_name
from burnish.data.tasks import BadRows, Row, Tasks
from burnish.diffusion.config import ColumnSettings, VideoSettings
from burnish.store import durable

NAMES = {"prompt": ("prompt", "caption", "text"), "video": ("video", "clip"), "image": ("image", "picture")}
MEDIA = ("video", "image")
ROWS_DECODED = 64  # Before a run, this many rows have their files decoded. The other rows' files need only exist.
FRAMES_PER_SECOND = 16


def wanted(settings: ColumnSettings) -> set[str]:
    """Return the column names by which a table's header is recognised."""
    if unknown := settings.columns.keys() - NAMES.keys():
        name = min(unknown)
        raise BurnishError(f"data.columns.{name} is never read.{suggestion(name, NAMES)} Use {', '.join(NAMES)}.")
    return {*itertools.chain(*NAMES.values()), *map(plain_name, settings.columns.values())}


def make_tasks(rows: Iterable[tuple[str, Any]], settings: ColumnSettings, needy: str | None, in_memory: bool) -> Tasks:
    """Make tasks of the rows. `needy` names the model or reward, if any, that needs media in each row."""
    tried = itertools.count()

    def shape(row: Any, place: str) -> Task:
        task = _task(row, settings)
        paths = [_find(task[name], place) for name in MEDIA if name in task]
        if needy and not paths:
            raise BadTask(
                f"{needy} needs a clip or a picture, and this row has none. Give it a video or an image column with "
                "a file's path, or name yours in data.columns.video."
            )
        if paths and next(tried) < ROWS_DECODED:
            for path in paths:
                read_clip(path, 8, 8, 1)
        return task

    def identify(task: Task) -> list[Hashable]:
        return [(" ".join(task["prompt"].split()), *map(task.get, MEDIA))]

    bad = BadRows("the tasks", can_skip=False)
    tasks = Tasks(rows, shape, bad, in_memory=in_memory, identify=identify)
    bad.settle(usable=len(tasks))
    return tasks


def open_media(row: Row, video: VideoSettings, needs_image: bool) -> tuple[Tensor | None, Tensor | None]:
    """Return the first frame [3, H, W], if the model takes one, and the reference frames [3, T, H, W], if any."""
    try:
        clip, image = (
            read_clip(_find(row.task[name], row.place), video.height, video.width, frames) if name in row.task else None
            for name, frames in zip(MEDIA, (video.frames, 1), strict=True)
        )
    except BadTask as error:
        raise BurnishError(f"{row.place}: {error}") from None
    if needs_image and image is None and clip is not None:
        # The model is given the first frame, so that frame is left out of the reference.
        return clip[:, 0], clip[:, 1:] if clip.shape[1] > 1 else clip
    first_frame = image[:, 0] if needs_image and image is not None else None
    return first_frame, image if clip is None else clip


def _task(row: Any, settings: ColumnSettings) -> Task:
    if not isinstance(row, str | Mapping):
        raise BadTask(f'this is {row!r:.60}. Make each task an object such as {{"prompt": "..."}}.')
    row = {"prompt": row} if isinstance(row, str) else row
    task = TableRow(row) if isinstance(row, TableRow) else dict(row)
    columns = ", ".join(map(str, row))
    for name, usual in NAMES.items():
        if (given := settings.columns.get(name)) is not None and not has_column(row, given):
            raise BadTask(f"data.columns.{name} is {given!r}, but the columns are {columns:.150}. Name one of those.")
        value = column(row, *(usual if given is None else [given]))
        task.pop(name, None)
        if value is not None and not isinstance(value, str | Path):
            expected = "text" if name == "prompt" else "the path of a file"
            raise BadTask(f"the {name} is {value!r:.60}. Make it {expected}.")
        if value is not None:
            task[name] = str(value) if name == "prompt" else str(value).strip()
    if "prompt" not in task:
        raise BadTask(
            f"this row has no prompt (its columns: {columns:.150}). Give it one, or name the column in "
            "data.columns.prompt."
        )
    return task


def _find(text: str, place: str) -> str:
    """Return the file that a cell names, looking beside the table that `place` names and then in the current folder."""
    table = re.sub(r"(, (line|row) \d+)+$", "", place)
    for folder, spelling in itertools.product((Path(table).parent, Path()), (text, text.replace("\\", "/"))):
        path = folder / os.path.expanduser(spelling)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113 (a Path may be too long)
            return str(path)
    raise BadTask(f"there is no file {text:.200}. Give its path from the table's folder, or from the root.")


def read_clip(path: str, height: int, width: int, frames: int) -> Tensor:
    """Read a clip's first frames, or a picture as one frame. Frames are turned upright, scaled and cropped to fit."""
    av, images, operations = (need(name, "diffusion", "A clip") for name in ("av", "PIL.Image", "PIL.ImageOps"))
    try:
        with Path(path).open("rb") as file:  # Given a name, FFmpeg could take it for a URL or a pattern.
            still = _is_still(file, images)
            file.seek(0)
            if still:
                pictures = [Picture(file.read()).image()]
            else:
                with av.open(file, options={"protocol_whitelist": "none"}) as container:
                    decoded = itertools.islice(container.decode(video=0) if container.streams.video else (), frames)
                    pictures = [frame.to_image().rotate(frame.rotation, expand=True) for frame in decoded]
        if not pictures:
            raise ValueError("it has no frames")
    except (OSError, ValueError, av.FFmpegError, images.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise BadTask(f"{path} cannot be read as a clip or a picture: {cause}. Mend or replace it.") from None
    fitted = np.stack([operations.fit(picture, (width, height), images.Resampling.LANCZOS) for picture in pictures])
    return torch.from_numpy(fitted).permute(3, 0, 1, 2) / 127.5 - 1


def write_clip(clip: Tensor, path: Path) -> None:
    av = need("av", "diffusion", "A clip")
    pixels = ((clip.detach().nan_to_num() + 1) * 127.5).round().byte().permute(1, 2, 3, 0).contiguous().cpu().numpy()
    with durable.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=FRAMES_PER_SECOND, options={"crf": "14"})
            stream.height, stream.width = pixels.shape[1:3]
            for frame in pixels:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode(None))  # Flush the encoder.


def _is_still(file: Any, images: Any) -> bool:
    try:
        picture = images.open(file)
    except images.UnidentifiedImageError:
        return False
    return picture.format == "MPO" or not (picture.format == "MPEG" or getattr(picture, "is_animated", False))
