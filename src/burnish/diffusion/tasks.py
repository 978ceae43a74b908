"""From a table of prompts, clips and pictures to tasks."""

import itertools
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from burnish.core.errors import BadTask, BurnishError, suggestion
from burnish.core.records import Task
from burnish.data.bad_rows import BadRows
from burnish.data.names import TableRow, column, has_column, plain_name
from burnish.data.tasks import Row, Tasks
from burnish.diffusion.clips import read_clip
from burnish.diffusion.settings import ColumnSettings, VideoSettings

NAMES = {"prompt": ("prompt", "caption", "text"), "video": ("video", "clip"), "image": ("image", "picture")}
MEDIA = ("video", "image")
TRIED = 64  # rows whose files are decoded before a run; the others' need only exist


def wanted(settings: ColumnSettings) -> set[str]:
    """The names that mark a table's header."""
    if unknown := settings.columns.keys() - NAMES.keys():
        name = min(unknown)
        raise BurnishError(f"data.columns.{name} is never read.{suggestion(name, NAMES)} Use {', '.join(NAMES)}.")
    return {*itertools.chain(*NAMES.values()), *map(plain_name, settings.columns.values())}


def make_tasks(rows: Iterable[tuple[str, Any]], settings: ColumnSettings, needy: str | None, in_memory: bool) -> Tasks:
    """`needy` names what needs a clip or a picture in every row."""
    tried = itertools.count()

    def shape(row: Any, place: str) -> Task:
        task = _task(row, settings)
        paths = [_find(task[name], place) for name in MEDIA if name in task]
        if needy and not paths:
            raise BadTask(
                f"{needy} needs a clip or a picture, and this row has none. Give it a video or an image column with "
                "a file's path, or name yours in data.columns.video."
            )
        for path in paths if paths and next(tried) < TRIED else ():
            read_clip(path, 8, 8, 1)
        return task

    def identify(task: Task) -> list[Hashable]:
        return [(" ".join(task["prompt"].split()), *map(task.get, MEDIA))]

    tasks = Tasks(rows, shape, bad := BadRows("the tasks", can_skip=False), in_memory=in_memory, identify=identify)
    bad.settle(usable=len(tasks))
    return tasks


def open_media(row: Row, video: VideoSettings, needs_image: bool) -> tuple[Tensor | None, Tensor | None]:
    """The picture to start from [3, H, W], if the model takes one, and the frames to compare with [3, T, H, W]."""
    try:
        clip, image = (
            read_clip(_find(row.task[name], row.place), video.height, video.width, frames) if name in row.task else None
            for name, frames in zip(MEDIA, (video.frames, 1), strict=True)
        )
    except BadTask as error:
        raise BurnishError(f"{row.place}: {error}") from None
    if needs_image and image is None and clip is not None:
        # The model is given the first frame, so to resemble that one earns nothing.
        return clip[:, 0], clip[:, 1:] if clip.shape[1] > 1 else clip
    return image[:, 0] if needs_image and image is not None else None, image if clip is None else clip


def _task(row: Any, settings: ColumnSettings) -> Task:
    if not isinstance(row, str | Mapping):
        raise BadTask(f'this is {row!r:.60}. Make each task an object such as {{"prompt": "..."}}.')
    row = {"prompt": row} if isinstance(row, str) else row
    task = TableRow(row) if isinstance(row, TableRow) else dict(row)
    columns = ", ".join(map(str, row))
    for name, usual in NAMES.items():
        if (own := settings.columns.get(name)) is not None and not has_column(row, own):
            raise BadTask(f"data.columns.{name} is {own!r}, but the columns are {columns:.150}. Name one of those.")
        value = column(row, *(usual if own is None else [own]))
        task.pop(name, None)
        if value is not None and not isinstance(value, str | Path):
            raise BadTask(
                f"the {name} is {value!r:.60}. Make it {'text' if name == 'prompt' else 'the path of a file'}."
            )
        if value is not None:
            task[name] = str(value) if name == "prompt" else str(value).strip()
    if "prompt" not in task:
        raise BadTask(
            f"this row has no prompt (its columns: {columns:.150}). Give it one, or name the column in "
            "data.columns.prompt."
        )
    return task


def _find(text: str, place: str) -> str:
    for path in _candidates(text, place):
        if os.path.isfile(path):  # noqa: PTH113 (a Path may be too long)
            return str(path)
    raise BadTask(f"there is no file {text:.200}. Give its path from the table's folder, or from the root.")


def _candidates(text: str, place: str) -> Iterator[Path]:
    """Beside the table that the place names, and then in this folder."""
    table = re.sub(r"(, (line|row) \d+)+$", "", place)
    for folder in (Path(table).parent, Path()):
        yield from (folder / os.path.expanduser(each) for each in (text, text.replace("\\", "/")))  # noqa: PTH111
