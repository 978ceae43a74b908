"""The viewer reads a run folder through this module, which never leaves the folder and skips unfinished lines."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError
from burnish.core.plain import lookup
from burnish.store.folder import RunFolder

BATCH = re.compile(r"(step|eval)-(\d{6,9})")  # the episodes of one step, or of the evaluation after it
MEDIA = re.compile(r"(?:images/[0-9a-f]{64}|clips/step-\d{6,9}/task-\d{1,12})\.(\w{3,4})")
MEDIA_TYPES = {kind: f"image/{kind}" for kind in ("png", "webp", "gif", "bmp")}
MEDIA_TYPES |= {"jpg": "image/jpeg", "tif": "image/tiff", "ppm": "image/x-portable-anymap", "mp4": "video/mp4"}
MISSHAPEN = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)  # Edited JSON may raise these.
EXACT_INTEGERS = 2**53  # JavaScript holds integers exactly up to this size.


class Confined(RunFolder):
    """This RunFolder follows no link that leads out of the run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.expanduser().resolve())

    def about(self) -> dict[str, Any]:
        for path in filter(self.escapes, (self.about_file, self.config_file)):
            raise BurnishError(f"{path} is a link out of the run, which is not followed. Put a copy in its place.")
        return super().about()

    def escapes(self, path: Path) -> bool:
        return not Path(os.path.realpath(path)).is_relative_to(self.path)

    def file(self, path: Path) -> Path | None:
        """Return the path if it names a plain file within the run, or else None."""
        return path if not self.escapes(path) and path.is_file() else None

    def batches(self) -> dict[str, str]:
        """Return the name of each batch of episodes, in order of step, with a stamp that changes when it does."""
        if self.escapes(self.episodes) or not self.episodes.is_dir():
            return {}
        with os.scandir(self.episodes) as entries:
            files = {each.name.removesuffix(".jsonl"): each.path for each in entries if each.name.endswith(".jsonl")}
        return {name: stamp(files[name]) for name in sorted(filter(BATCH.fullmatch, files), key=step_of)}

    def batch_file(self, name: str) -> Path | None:
        match = BATCH.fullmatch(name)
        return self.file(self.episodes_file(int(match[2]), match[1] == "eval")) if match else None

    def media(self, name: str) -> tuple[Path, str] | None:
        """Return the path and the content type of an image or a clip, or None if the run has none of that name."""
        match = MEDIA.fullmatch(name)
        if match and match[1] in MEDIA_TYPES and (path := self.file(self.path / name)):
            return path, MEDIA_TYPES[match[1]]
        return None


def is_scored(config: dict[str, Any]) -> bool:
    """Return False for a run that learns only from a teacher. Its episodes are stored with a reward of 0."""
    domains = config.get("domains")
    sections = [config, *(domains.values() if isinstance(domains, dict) else ())]
    scorers = (lookup(section, name) for section in sections for name in ("reward", "env", "group_reward"))
    return any(scorers) or not lookup(config, "loss.teacher_tau")


def step_of(batch: str) -> int:
    return int(batch.partition("-")[2])


def stamp(path: str | Path) -> str:
    try:
        status = os.lstat(path)
    except OSError:
        return ""
    return f"{status.st_size:x}-{status.st_mtime_ns:x}"


def whole_lines(path: Path | None, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its offset, except for a last line that is still being written."""
    if path is None:
        return
    with contextlib.suppress(OSError), path.open("rb") as file:  # A resume may delete the file.
        file.seek(start)
        for line in file:
            if line.endswith(b"\n"):
                yield start, line
            start += len(line)


def parsed(line: bytes) -> dict[str, Any] | None:
    """Return the JSON object on a line, or None if the line is damaged."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def portable(value: Any) -> Any:
    """Return JSON data in which each number that JavaScript would not read exactly is a string."""
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(portable, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    return str(value) if isinstance(value, int) and abs(value) > EXACT_INTEGERS else value


def to_json(value: Any) -> str:
    """Return compact JSON that is also safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=str).replace("<", "\\u003c")
