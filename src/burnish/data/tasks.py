"""A set of tasks, each with an id and a place that an error can point to."""

import bisect
import copy
import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.core.errors import BadTask, BurnishError
from burnish.core.parts import pictures_in
from burnish.core.records import Task, text_of
from burnish.core.seeds import Shuffle, derive_seed
from burnish.core.targets import Array
from burnish.data.spool import Spool

FIRST, LONGEST = 1000, 100  # the rows whose prompts are tried on the model before a run


@dataclass(frozen=True)
class Row:
    id: int  # its position among the rows that were read, from 0 and on through each domain
    task: Task
    place: str
    domain: str = ""


class Tasks:
    """Read and checked once. Row i of the spool has the id `first_id` + i."""

    def __init__(
        self,
        placed: Iterable[tuple[str, Any]],
        shape: Callable[[Any, str], Task | None],
        *,
        in_memory: bool,
        first_id: int = 0,
        domain: str = "",
    ) -> None:
        """`shape` makes a task of a row and its place, or None to leave it out."""
        self._spool = spool = Spool(in_memory)
        self.domain, self._first_id = domain, first_id
        self._only: list[int] | None = None
        self._without: list[int] = []
        longest, first_messages, first_picture = [(0, 0)] * LONGEST, 0, 0
        try:
            for place, row in placed:
                if (task := shape(row, place)) is None:
                    continue
                prompt = dict.get(task, "prompt")
                size = len(prompt) if isinstance(prompt, str) else 0
                if isinstance(prompt, list | tuple):
                    size = sum(len(text_of(message)) for message in prompt if isinstance(message, dict))
                    first_messages = first_messages or spool.count
                    first_picture = first_picture or (spool.count if _shows_picture(prompt) else 0)
                if size > longest[0][0]:
                    heapq.heapreplace(longest, (size, spool.count))
                spool.append(task, place)
            spool.finish()
        except BadTask as error:
            raise BurnishError(f"{place}: {error}") from None
        except OSError as error:
            raise BurnishError(
                f"The tasks cannot be copied to the cache folder: {error.strerror}. Free some space, or set "
                "XDG_CACHE_HOME to another folder."
            ) from None
        self._suspects = {first_messages, first_picture, *range(FIRST), *(index for _, index in longest)}

    def __len__(self) -> int:
        return self._spool.count - len(self._without) if self._only is None else len(self._only)

    def __getitem__(self, position: int) -> Row:
        return self._row(self.id_at(position) - self._first_id)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    @property
    def next_id(self) -> int:
        return self._first_id + self._spool.count

    def id_at(self, position: int) -> int:
        if self._only is not None:
            return self._first_id + self._only[position]
        skipped = bisect.bisect(range(len(self._without)), position, key=lambda count: self._without[count] - count)
        return self._first_id + position + skipped

    def by_id(self, id_: int) -> Row | None:
        return self._row(id_ - self._first_id) if self._has(id_ - self._first_id) else None

    def suspects(self) -> Iterator[Row]:
        """The rows that a template or a context is likeliest to refuse."""
        return (self._row(index) for index in sorted(self._suspects) if self._has(index))

    def hold_out(self, count: int) -> tuple["Tasks", "Tasks"]:
        """Those to train on and those held out. The split ignores the run's seed, so that runs stay comparable."""
        if count >= len(self):
            where = f" in the domain {self.domain}" if self.domain else ""
            raise BurnishError(
                f"eval.hold_out is {count}, but there are only {len(self)} tasks{where}. Hold out fewer."
            )
        shuffle, train, held = Shuffle(len(self), derive_seed("hold out")), copy.copy(self), copy.copy(self)
        train._without = held._only = sorted(shuffle[place] for place in range(count))
        return train, held

    def digests(self) -> Iterator[Array]:
        for indices, digests in self._spool.digests():
            yield digests[~np.isin(indices, self._without) if self._only is None else np.isin(indices, self._only)]

    def _has(self, index: int) -> bool:
        listed = self._without if self._only is None else self._only
        found = listed[bisect.bisect_left(listed, index) : bisect.bisect_right(listed, index)]
        return 0 <= index < self._spool.count and bool(found) == (self._only is not None)

    def _row(self, index: int) -> Row:
        return Row(self._first_id + index, *self._spool[index], self.domain)


def _shows_picture(prompt: Sequence[Any]) -> bool:
    return bool(pictures_in(message for message in prompt if isinstance(message, dict)))


def fingerprint(sets: Sequence[Tasks]) -> str:
    """A hash of the tasks and their order."""
    digest = hashlib.sha256()
    for tasks in sets:
        digest.update(f"{tasks.domain} {len(tasks)}".encode())
        for digests in tasks.digests():
            digest.update(digests.tobytes())
    return digest.hexdigest()


def count_shared(train: Sequence[Tasks], held_out: Sequence[Tasks]) -> int:
    """How many held-out rows are also trained on."""
    if not train or not held_out:
        return 0
    held = np.concatenate([digests for tasks in held_out for digests in tasks.digests()])
    shared = np.zeros(len(held), dtype=bool)
    for digests in (digests for tasks in train for digests in tasks.digests()):
        shared |= np.isin(held, digests, kind="sort")  # numpy 2.0.0 overflows in its other way
    return int(shared.sum())
