"""A set of tasks, each with an id and a place that an error can point to."""

import copy
import hashlib
import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.core.errors import BadTask, BurnishError
from burnish.core.messages import pictures_in
from burnish.core.records import Task, text_of
from burnish.core.targets import Array
from burnish.data.bad_rows import BadRows
from burnish.data.spool import Spool

# Before a run, the model's template is tried on the first rows, the longest, and the first of each outline.
FIRST, LONGEST, OUTLINES = 1000, 100, 200
CONVERSATIONS = ("prompt", "completion", "chosen", "rejected")
_NONE = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Row:
    id: int  # its position among the rows that were read, from 0 and on through each domain
    task: Task
    place: str
    domain: str = ""


class Tasks:
    """Read once. Row i of the spool has the id `first_id` + i, and keeps it in every part of the set."""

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
        """`shape` makes a task of a row and its place, or None if it is another set's. `bad` gets those it refuses.

        `identify` gives one key or two. Tasks that have a key in common show the model the same thing.
        """
        self._spool = spool = Spool(in_memory)
        self.domain, self._first_id = domain, first_id
        self.finish: Callable[[Task], Task] = lambda task: task  # for each task as it is fetched, and in no fingerprint
        self._only: Array | None = None  # Indices in the spool, in order: those of a small part,
        self._without = self._places = _NONE  # or else those that are left out, and the position of each gap.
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
        """Yield the id, the task and the place of every row that was read, whichever part of them this is."""
        return ((id_, self.finish(task), place) for id_, (task, place) in enumerate(self._spool, self._first_id))

    @property
    def next_id(self) -> int:
        return self._first_id + self._spool.count

    def id_at(self, position: int) -> int:
        if self._only is not None:
            return self._first_id + int(self._only[position])
        skipped = int(self._places.searchsorted(position, "right")) if len(self._places) else 0
        return self._first_id + position + skipped

    def by_id(self, id_: int) -> Row | None:
        return self._row(id_ - self._first_id) if self._has(id_ - self._first_id) else None

    def suspects(self) -> Iterator[Row]:
        """Return the rows that a template or a context is likeliest to refuse, the likeliest first."""
        return (self._row(index) for index in dict.fromkeys(self._suspects) if self._has(index))

    def only(self, ids: Iterable[int]) -> "Tasks":
        """Return the part that has these ids."""
        part = copy.copy(self)
        part._only = np.unique(np.fromiter(ids, np.int64)) - self._first_id
        return part

    def without(self, ids: Iterable[int]) -> "Tasks":
        """Return the part that has none of these ids."""
        part, indices = copy.copy(self), np.fromiter(ids, np.int64) - self._first_id
        if self._only is not None:
            part._only = np.setdiff1d(self._only, indices)
        part._without = np.union1d(self._without, indices)
        part._places = part._without - np.arange(len(part._without))
        return part

    def entries(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield, for some tasks at a time: their ids, hashes of their contents, and keys of what they show."""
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
    """Return a task's characters, and all about its conversation that a template might refuse, but for the words."""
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
                size, role = size + len(text_of(message)), str(message.get("role"))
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
