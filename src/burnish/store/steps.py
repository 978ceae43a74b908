"""How a language model's episodes lie on the disk.

An episode is a line of its step's .jsonl file. Its calls are in the .npz file of the same name, under the number in its
`tokens`. Its `task`, its `tools` and the messages before its first reply, its `opening`, are ids of lines in
tasks.jsonl, which holds each of those once for the whole run. An id is its line's offset, so no index is needed.

A line with no `tokens` holds its whole episode. Those of format 1 do, and so do those of diffusion and control.
"""

import hashlib
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from burnish.core.errors import BurnishError
from burnish.core.records import Episode
from burnish.runtime.system import collecting_seldom
from burnish.store import durable
from burnish.store.folder import RunFolder, read_lines
from burnish.store.tokens import StoredCall, StoredCalls, encode_calls

Row = dict[str, Any]
SHARED = ("task", "opening", "tools")
_FIGURES = ("length", "turns", "advantage")
_EMPTY: tuple[Any, ...] = (None, "", [], {})  # A line leaves out such a field, if it is the episode's default too.
_DEFAULTS = vars(Episode({}, 0))
_SHARED_LINE = re.compile(rb'\{"id":\d+,"step":(\d+),(.*)\}\n', re.DOTALL)
_DAMAGED = (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class StepFiles:
    lines: str
    calls: bytes | None
    shared: str  # the lines that tasks.jsonl gains


class StepEncoder:
    """Turns episodes into the contents of their files. It knows which lines tasks.jsonl has, or is about to get."""

    def __init__(self, default: Callable[[Any], Any], shared_file: Path | None = None) -> None:
        self._default, self._size = default, 0
        self._ids: dict[bytes, int] = {}  # by the digest of what the line holds
        if shared_file is not None and shared_file.is_file():
            with shared_file.open("rb") as file:
                for line in file:
                    if found := _SHARED_LINE.fullmatch(line):
                        self._ids[hashlib.sha256(found[2]).digest()] = self._size
                    self._size += len(line)

    @collecting_seldom()
    def encode(self, step: int, episodes: Iterable[Any]) -> StepFiles:
        rows = list(episodes)
        if not (rows and all(isinstance(row, dict) and "calls" in row for row in rows)):
            return StepFiles(durable.json_lines(rows, self._default), None, "")
        added: list[str] = []
        tasks = {id(row["task"]): row["task"] for row in rows}  # A group's episodes hold one object, written once.
        task_ids = {key: self._share(step, "task", task, added) for key, task in tasks.items()}
        lines = []
        for number, row in enumerate(rows):
            opening = _opening(row["messages"])
            line = row | {"task": task_ids[id(row["task"])], "messages": row["messages"][len(opening) :]}
            for name, value in ("opening", opening), ("tools", row["tools"]):
                line |= {name: self._share(step, name, value, added)} if value else {}
            line |= figures_of(line.pop("calls")) | {"tokens": number}
            lines.append({name: value for name, value in line.items() if not _is_default(name, value)})
        calls = encode_calls((row["calls"] for row in rows), self._default)
        return StepFiles(durable.json_lines(lines, self._default), calls, "".join(added))

    def _share(self, step: int, name: str, value: Any, added: list[str]) -> int:
        """Return the id of the line that holds a value. If there is none yet, it is `added`."""
        field = f'"{name}":{json.dumps(value, separators=(",", ":"), default=self._default)}'
        if (digest := hashlib.sha256(field.encode()).digest()) not in self._ids:
            self._ids[digest] = self._size
            added.append(f'{{"id":{self._size},"step":{step},{field}}}\n')
            self._size += len(added[-1])  # It is ASCII.
        return self._ids[digest]


class StepReader:
    """Gives the lines of one .jsonl file of episodes what they left to other files."""

    def __init__(self, folder: RunFolder, path: Path) -> None:
        self._folder, self._path = folder, path
        self._shared: dict[tuple[str, int], Any] = {}

    def rows(self, calls: bool = True) -> list[Row]:
        return [self.whole(line, calls) for line in read_lines(self._path)]

    def whole(self, line: Row, calls: bool = True) -> Row:
        """Return the episode of a line. Without `calls`, those may be left empty, which spares reading its tokens."""
        if "tokens" not in line:
            return line
        row = vars(Episode({}, 0))
        row |= {name: value for name, value in line.items() if name not in (*_FIGURES, "tokens")}
        row |= {name: self.shared(name, line[name]) for name in SHARED if name in line}
        row["messages"] = row.pop("opening", []) + row["messages"]
        try:
            row["calls"] = self._calls.of_episode(line["tokens"]) if calls else []
        except _DAMAGED as error:
            raise _damaged(calls_file(self._path)) from error
        return row

    def shared(self, name: str, id_: int) -> Any:
        """Return the task, the opening or the tools with this id. Episodes share the object, so leave it as it is."""
        if (name, id_) not in self._shared:
            try:
                with self._inside(self._folder.shared_file).open("rb") as file:
                    file.seek(id_)
                    line = json.loads(file.readline())
                if line["id"] != id_:  # An edit has moved the lines, so this one is another's.
                    raise ValueError
                self._shared[name, id_] = line[name]
            except _DAMAGED as error:
                raise _damaged(self._folder.shared_file) from error
        return self._shared[name, id_]

    @cached_property
    def _calls(self) -> StoredCalls:
        return StoredCalls(self._inside(calls_file(self._path)))

    def _inside(self, path: Path) -> Path:
        if self._folder.file(path) is None:
            raise _damaged(path)
        return path


def calls_file(episodes_file: Path) -> Path:
    return episodes_file.with_suffix(".npz")


def figures_of(calls: list[StoredCall]) -> Row:
    """Return what a table of episodes shows of an episode's calls."""
    figures: Row = {"length": sum(len(call["sampled_ids"]) for call in calls), "turns": len(calls)}
    if credited := [call for call in calls if (call.get("learnt") or {}).get("advantage")]:
        means = [fmean(call["learnt"]["advantage"]) for call in credited]
        figures["advantage"] = round(fmean(means, [len(call["sampled_ids"]) for call in credited]), 6)
    return figures


def forget_shared(path: Path, last_kept: int) -> None:
    """Cut off the lines of tasks.jsonl that later steps added, and one that a kill left unfinished."""
    if not path.is_file():
        return
    if path.stat().st_nlink > 1:  # A copy of the run shares it, and it is about to be changed in place.
        with durable.replacing(path) as partial:
            shutil.copyfile(path, partial)
    size = 0
    with durable.writing(path), path.open("rb") as file:
        for line in file:
            found = _SHARED_LINE.fullmatch(line)
            if not line.endswith(b"\n") or (found and int(found[1]) > last_kept):
                os.truncate(path, size)
                break
            size += len(line)


def _opening(messages: list[Any]) -> list[Any]:
    replies = (at for at, each in enumerate(messages) if isinstance(each, dict) and each.get("role") == "assistant")
    return messages[: next(replies, None)]


def _is_default(name: str, value: Any) -> bool:
    return name in _DEFAULTS and value in _EMPTY and value == _DEFAULTS[name]


def _damaged(path: Path) -> BurnishError:
    return BurnishError(f"{path} is missing or damaged. Restore it from a copy of the run.")
