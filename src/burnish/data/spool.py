"""A snapshot of tasks on the disk, so that memory does not grow with them and a file may change under a run."""

import contextlib
import hashlib
import io
import json
import os
import pickle
import struct
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from pydantic_core import to_json

from burnish.core.errors import BadTask
from burnish.core.images import PictureFile
from burnish.core.plain import as_json
from burnish.core.records import ReadTask, Task
from burnish.core.targets import Array
from burnish.data.files import DEEPEST_ROW, LARGEST_ROW, TOO_DEEP, TOO_LARGE
from burnish.data.names import TableRow
from burnish.runtime.system import cache_folder

_ENTRY = struct.Struct("<QQ8sqq")  # where a row is, its size, its hash, and its two keys
_AT_ONCE = 2**14


class _Pickler(pickle.Pickler):
    """Images that have files of their own are not copied."""

    dispatch_table = {PictureFile: lambda picture: (PictureFile, (picture.path, picture.digest))}  # noqa: RUF012


class Spool:
    """Tasks that are Python objects stay in memory as they are, since they may hold what cannot be pickled."""

    def __init__(self, in_memory: bool) -> None:
        self._kept: list[tuple[Task, str]] | None = [] if in_memory else None
        self._rows, self._index = _scratch_file(), _scratch_file()
        self._end = self.count = 0

    def __del__(self) -> None:
        for file in (self._rows, self._index):
            with contextlib.suppress(OSError):
                file.close()

    def append(self, task: Task, place: str, keys: tuple[int, int]) -> None:
        plain, size = dict(task), 0
        digest = _digest(plain, self._kept is not None)
        if self._kept is None:
            _Pickler(row := io.BytesIO()).dump((plain, place, type(task) is TableRow, getattr(task, "__dict__", None)))
            size = self._rows.write(row.getvalue())
        else:
            self._kept.append((task, place))
        self._index.write(_ENTRY.pack(self._end, size, digest, *keys))
        self._end, self.count = self._end + size, self.count + 1

    def finish(self) -> None:
        self._rows.flush()
        self._index.flush()

    def __getitem__(self, index: int) -> tuple[Task, str]:
        if self._kept is not None:
            return self._kept[index]
        start, size, *_ = _ENTRY.unpack(os.pread(self._index.fileno(), _ENTRY.size, index * _ENTRY.size))
        return _unpickled(os.pread(self._rows.fileno(), size, start))

    def __iter__(self) -> Iterator[tuple[Task, str]]:
        """Yield every row, which is quicker than fetching each."""
        if self._kept is not None:
            yield from self._kept
            return
        for first in range(0, self.count, _AT_ONCE):
            entries = os.pread(self._index.fileno(), _AT_ONCE * _ENTRY.size, first * _ENTRY.size)
            for start, size, *_ in _ENTRY.iter_unpack(entries):
                yield _unpickled(os.pread(self._rows.fileno(), size, start))

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield some rows' indices, hashes and keys at a time. Only a hash is the same in every process."""
        for start in range(0, self.count, _AT_ONCE):
            entries = os.pread(self._index.fileno(), _AT_ONCE * _ENTRY.size, start * _ENTRY.size)
            columns = np.frombuffer(entries, "<i8").reshape(-1, 5)
            yield np.arange(start, start + len(columns)), columns[:, 2], columns[:, 3:]


def _unpickled(stored: bytes) -> tuple[Task, str]:
    plain, place, from_table, attributes = pickle.loads(stored)
    task = TableRow(plain) if from_table else ReadTask(plain)
    if attributes:
        vars(task).update(attributes)
    return task, place


def _scratch_file() -> IO[bytes]:
    """It has no name, so nothing is ever left behind. The system's own folder comes second: it may be memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(buffering=2**18, dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()


def _digest(task: Task, from_python: bool) -> bytes:
    try:
        text = to_json(as_json(task) if from_python else task, bytes_mode="base64", fallback=as_json)
    except RecursionError:
        raise BadTask(TOO_DEEP) from None
    except ValueError:
        if _too_deep(task):
            raise BadTask(TOO_DEEP) from None
        try:
            json.dumps(as_json(task.get("prompt")), ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise BadTask(f"the prompt holds half of a character, {error.object[error.start]!a}. Remove it.") from None
        text = json.dumps(as_json(task)).encode()
    if len(text) > LARGEST_ROW:
        raise BadTask(TOO_LARGE)
    if text.count(b"[") + text.count(b"{") > DEEPEST_ROW and _too_deep(task):
        raise BadTask(TOO_DEEP)
    return hashlib.blake2b(text, digest_size=8).digest()


def _too_deep(task: Task) -> bool:
    level: list[Any] = [task]
    for _ in range(DEEPEST_ROW):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, Mapping) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list | tuple)]):
            return False
    return True
