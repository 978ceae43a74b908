"""This module stores a set of tasks, each with an id and a place for error messages, and draws them in order.

Rows that cannot be used stop a run before it starts, unless data.skip_bad_rows leaves them out.
"""

import contextlib
import copy
import hashlib
import heapq
import io
import json
import logging
import os
import pickle
import re
import struct
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from pydantic_core import to_json

from burnish.core.errors import BadTask, BurnishError, UnwantedRow
from burnish.core.images import PictureFile
from burnish.core.messages import pictures_in
from burnish.core.plain import as_json
from burnish.core.protocols import State
from burnish.core.records import ReadTask, Task, text_of
from burnish.core.seeds import Shuffle, derive_seed
from burnish.core.targets import Array
from burnish.data.names import TableRow
from burnish.data.text import DEEPEST_ROW, LARGEST_ROW, TOO_DEEP, TOO_LARGE
from burnish.runtime.system import cache_folder

log = logging.getLogger("burnish")
MOST_COUNTED = 1000  # Counting stops here if the run will be refused anyway.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'?|"[^"]*"?|\[.*|\{.*|\s*\(.*|\d+""")
_ENTRY = struct.Struct("<QQ8sqq")  # An entry holds a row's offset, its size, its hash and its two keys.
_AT_ONCE = 2**14
# Before a run, the model's template is tried on the first rows, the longest, and the first of each outline.
FIRST, LONGEST, OUTLINES = 1000, 100, 200
CONVERSATIONS = ("prompt", "completion", "chosen", "rejected")
_NONE = np.zeros(0, dtype=np.int64)


class BadRows:
    """A BadRows counts one source's unusable rows by cause, and then refuses them or warns that they are left out."""

    def __init__(self, source: str, skip: bool | None = None, can_skip: bool = True) -> None:
        self._source, self._skip, self._can_skip = source, bool(skip), can_skip
        self.causes: Counter[str] = Counter()
        self._places: dict[str, str] = {}  # This maps each cause to its first row.
        self._first, self._faults = "", 0  # Rows that the data itself marks as unwanted are not faults.

    def add(self, place: str, error: BurnishError, usable: int) -> None:
        """Count an unusable row. `usable` is the number of good rows before it."""
        cause = _PARTICULARS.sub("", re.split(r"\.(?: |$)|; ", str(error))[0]).strip(" ,:")
        cause = " ".join(cause.split())[:100]
        self.causes[cause] += 1
        self._places.setdefault(cause, place)
        if not isinstance(error, UnwantedRow):
            self._first, self._faults = self._first or f"{place}: {error}", self._faults + 1
            if self._faults == MOST_COUNTED and not self._skip:
                self._refuse(f"At least {MOST_COUNTED:,} rows", usable)

    def settle(self, usable: int) -> None:
        """Raise an error or warn of the rows that were left out, once every row has been seen."""
        total = usable + self.causes.total()
        if self._faults and not (self._skip and usable):
            self._refuse(f"{self._faults:,} of {total:,} rows", usable)
        if self.causes:
            commonest = self.causes.most_common(8)
            counts = "; ".join(f"{count:,} as {cause} (first {self._places[cause]})" for cause, count in commonest)
            if not usable:
                raise BurnishError(f"Every row of {self._source} is left out: {counts}. Give it others.")
            log.warning("%d of the %d rows of %s are left out: %s.", total - usable, total, self._source, counts)

    def _refuse(self, how_many: str, usable: int) -> None:
        """Raise the first fault. If no row is usable, the settings are at fault, and skipping is not suggested."""
        offer = " To leave them out, set data.skip_bad_rows = true." if self._can_skip else ""
        raise BurnishError(self._first + (f" {how_many} cannot be used.{offer}" if usable else "")) from None


class _Pickler(pickle.Pickler):
    # An image that has a file is stored by its path, and is not copied.
    dispatch_table = {PictureFile: lambda picture: (PictureFile, (picture.path, picture.digest))}  # noqa: RUF012


class Spool:
    """A Spool stores tasks in a temporary file. Tasks from Python stay in memory, since they may not pickle."""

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
        """Yield batches of indices [n], hashes [n] and keys [n, 2]. Only the hashes are the same in every process."""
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
    """Open a nameless file, which cannot be left behind. The cache folder is preferred, since /tmp may be memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(buffering=2**18, dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()


def _digest(task: Task, from_python: bool) -> bytes:
    """Return a task's hash, and refuse a task that is too large, too deep, or not valid Unicode."""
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


@dataclass(frozen=True)
class Row:
    """A Row is a task with its id, its domain and the place that it was read from."""

    id: int  # Ids count the rows that were read, from 0 and on through each domain.
    task: Task
    place: str
    domain: str = ""


class Tasks:
    """A Tasks is a set of tasks that was read once. Row i has the id `first_id` + i, in every subset too."""

    def __init__(
        self,
        placed: Iterable[tuple[str, Any]],
        shape: Callable[[Any, str], Task | None],
        bad: BadRows,
        *,
        in_memory: bool,
        identify: Callable[[Task], Sequence[Hashable]],
        first_id: int = 0,
        domain: str = "",
    ) -> None:
        """Read `placed`, which holds each row after its place. Rows that cannot be used go to `bad`.

        `shape` makes a task of a row and its place, or returns None for a row of another set. `identify` returns one or
        two keys for a task. Tasks that have a key in common show the model the same thing.
        """
        self._spool = spool = Spool(in_memory)
        self.domain, self._first_id = domain, first_id
        self.finish: Callable[[Task], Task] = lambda task: task  # It is applied on each fetch, after hashing.
        self._only: Array | None = None  # A small subset lists its indices in the spool, in order.
        self._without = self._gaps = _NONE  # A large one lists those that it lacks, and the position of each gap.
        longest, outlines = [(0, 0)] * LONGEST, dict[Hashable, int]()
        try:
            for place, row in placed:
                try:
                    if isinstance(row, BadTask):
                        raise row
                    if (task := shape(row, place)) is None:
                        continue
                    keys = identify(task)
                    spool.append(task, place, (hash(keys[0]), hash(keys[-1])))
                except BadTask as error:
                    bad.add(place, error, usable=spool.count)
                    continue
                size, outline = _size_and_outline(task)
                if size > longest[0][0]:
                    heapq.heapreplace(longest, (size, spool.count - 1))
                if len(outlines) < OUTLINES:
                    outlines.setdefault(outline, spool.count - 1)
            spool.finish()
        except OSError as error:
            raise BurnishError(
                f"The tasks cannot be copied to the cache folder: {error.strerror}. Free some space, or set "
                "XDG_CACHE_HOME to another folder."
            ) from None
        self._suspects = [*outlines.values(), *(index for _, index in sorted(longest, reverse=True)), *range(FIRST)]

    def __len__(self) -> int:
        return self._spool.count - len(self._without) if self._only is None else len(self._only)

    def __getitem__(self, position: int) -> Row:
        return self._row(self.id_at(position) - self._first_id)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def all_read(self) -> Iterator[tuple[int, Task, str]]:
        """Yield the id, the task and the place of every row that was read, even if this is a subset."""
        return ((id_, self.finish(task), place) for id_, (task, place) in enumerate(self._spool, self._first_id))

    @property
    def next_id(self) -> int:
        return self._first_id + self._spool.count

    def id_at(self, position: int) -> int:
        if self._only is not None:
            return self._first_id + int(self._only[position])
        skipped = int(self._gaps.searchsorted(position, "right")) if len(self._gaps) else 0
        return self._first_id + position + skipped

    def by_id(self, id_: int) -> Row | None:
        return self._row(id_ - self._first_id) if self._has(id_ - self._first_id) else None

    def rows_to_screen(self) -> Iterator[Row]:
        """Return the rows that a template or a context is likeliest to refuse, the likeliest first."""
        return (self._row(index) for index in dict.fromkeys(self._suspects) if self._has(index))

    def only(self, ids: Iterable[int]) -> "Tasks":
        part = copy.copy(self)
        part._only = np.unique(np.fromiter(ids, np.int64)) - self._first_id
        return part

    def without(self, ids: Iterable[int]) -> "Tasks":
        part, indices = copy.copy(self), np.fromiter(ids, np.int64) - self._first_id
        if self._only is not None:
            part._only = np.setdiff1d(self._only, indices)
        part._without = np.union1d(self._without, indices)
        part._gaps = part._without - np.arange(len(part._without))
        return part

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield batches of ids [n], hashes of the tasks' contents [n], and the keys from `identify` [n, 2]."""
        for indices, digests, keys in self._spool.entries():
            own = ~np.isin(indices, self._without) if self._only is None else np.isin(indices, self._only)
            yield self._first_id + indices[own], digests[own], keys[own]

    def _has(self, index: int) -> bool:
        listed = self._without if self._only is None else self._only
        found = listed.searchsorted(index) < listed.searchsorted(index, "right")
        return 0 <= index < self._spool.count and found == (self._only is not None)

    def _row(self, index: int) -> Row:
        task, place = self._spool[index]
        return Row(self._first_id + index, self.finish(task), place, self.domain)


def _size_and_outline(task: Task) -> tuple[int, Hashable]:
    """Return a task's length in characters, and its outline: the roles and fields that a template might refuse."""
    prompt, frame = dict.get(task, "prompt"), getattr(task, "__dict__", None)
    if isinstance(prompt, str) and not frame and len(task.keys() & CONVERSATIONS) == 1:
        return len(prompt), None
    size, outline = 0, set[Hashable]()
    for name in CONVERSATIONS:
        if isinstance(said := dict.get(task, name), str):
            size += len(said)
        elif isinstance(said, list | tuple):
            before = None
            for message in (each for each in said if isinstance(each, dict)):
                size += len(text_of(message))
                role = str(message.get("role"))
                several = isinstance(calls := message.get("tool_calls"), list) and len(calls) > 1
                outline.add((name, before, role, *message, bool(message.get("content")), several))
                outline.add(bool(pictures_in([message])))
                before = role
    if frame:
        outline.add((bool(frame.get("tools")), *frame.get("template_kwargs", ())))
    return size, frozenset(outline)


def fingerprint(sets: Sequence[Tasks]) -> str:
    """Return a hash of the tasks and their order."""
    digest = hashlib.sha256()
    for tasks in sets:
        digest.update(f"{tasks.domain} {len(tasks)}".encode())
        for _, digests, _ in tasks.entries():
            digest.update(digests.tobytes())
    return digest.hexdigest()


class Order:
    """An Order draws tasks from the domains in proportion to their shares. Each epoch of a domain is a new shuffle."""

    def __init__(self, sets: Sequence[Tasks], seed: int, shares: Mapping[str, float] | None = None) -> None:
        self.sets, self._seed = sets, seed
        self._shares = [(shares or {}).get(tasks.domain, 1) for tasks in sets]
        self._taken = [0] * len(sets)
        self._before = [0] * len(sets)  # how many of those were taken under other shares
        self._shuffles: dict[int, tuple[int, Shuffle]] = {}

    @property
    def drawn(self) -> int:
        return sum(self._taken)

    def next(self) -> Row:
        # Sainte-Lague's rule keeps every stretch of draws close to the shares.
        turn = max(range(len(self.sets)), key=self._claim)
        tasks = self.sets[turn]
        epoch, place = divmod(self._taken[turn], len(tasks))
        if turn not in self._shuffles or self._shuffles[turn][0] != epoch:
            key = (self._seed, "pass", epoch, tasks.domain) if tasks.domain else (self._seed, "pass", epoch)
            self._shuffles[turn] = epoch, Shuffle(len(tasks), derive_seed(*key))
        self._taken[turn] += 1
        return tasks[self._shuffles[turn][1][place]]

    def state_dict(self) -> State:
        return {"taken": list(self._taken)} | ({"before": self._before} if any(self._before) else {})

    def load_state_dict(self, state: State) -> None:
        """Go to a stored place. If the shares have changed, they hold from there on, and no domain catches up."""
        self._taken, self._before = list(state["taken"]), list(state.get("before", [0] * len(self.sets)))
        indices = range(len(self.sets))
        granted = [self._claim(index, -1) for index in indices if self._taken[index] > self._before[index]]
        if granted and min(granted) < max(map(self._claim, indices)):  # These shares would not have drawn so.
            self._before = list(self._taken)

    def _claim(self, index: int, more: int = 0) -> float:
        """Return the priority of a set for the next draw, had it been drawn from `more` times more."""
        return self._shares[index] / (self._taken[index] - self._before[index] + more + 0.5)
