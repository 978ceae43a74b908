"""This module remembers which tasks a model was trained on, by its own run and by the runs before that one.

A run keeps digests of both. So a later run needs neither the tasks nor the functions of an earlier one.
"""

import hashlib
import zipfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from burnish.config.arguments import as_tables
from burnish.core.errors import BurnishError
from burnish.core.records import Task
from burnish.core.targets import Array
from burnish.data.examples import reply_fields
from burnish.data.held_out import shown_by_example, shown_by_prompt, whole_row
from burnish.data.tasks import Tasks
from burnish.language.config import LanguageConfig
from burnish.language.inputs import Inputs
from burnish.store import durable
from burnish.store.folder import RunFolder


@dataclass(frozen=True)
class Seen:
    """Seen holds the digests of a run's training tasks, and of those that its starting model was trained on."""

    own: Array = field(default_factory=partial(np.zeros, 0, np.int64))
    earlier: Array = field(default_factory=partial(np.zeros, 0, np.int64))

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        """Return what a run has kept, or None if it has no such file."""
        if not run.seen_file.is_file():
            return None
        try:
            with run.seen_file.open("rb") as file, np.load(file) as arrays:
                return cls(arrays["own"], arrays["earlier"])
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise BurnishError(f"{run.seen_file} is damaged. Restore it from a copy of the run.") from None

    def write(self, run: RunFolder) -> None:
        with durable.replacing(run.seen_file) as path, path.open("wb") as file:
            np.savez(file, own=self.own, earlier=self.earlier)

    @property
    def both(self) -> Array:
        return np.union1d(self.own, self.earlier)


def run_that_made(model: str) -> RunFolder | None:
    """Return the run whose model/ or adapter/ a model is, or None."""
    run = RunFolder(Path(model).parent)
    return run if Path(model) in (run.model, run.adapter) and run.holds_run else None


def count_seen(seen: Array, config: LanguageConfig, inputs: Inputs) -> int:
    """Return how many of the evaluation's tasks have one of the digests in `seen`."""
    return int(np.isin(digests(config, inputs, inputs.held_out), seen, kind="sort").any(1).sum()) if len(seen) else 0


def digests(config: LanguageConfig, inputs: Inputs, sets: Sequence[Tasks]) -> Array:
    """Return two digests [n, 2] of what each task shows the model. They are the same in every process and method."""
    found, domains = bytearray(), config.whole_domains()
    for tasks in sets:
        if config.supervised:
            identify: Any = partial(shown_by_example, reply=reply_fields(config.traits.rows)[0])
        elif inputs.scoring[tasks.domain].asks_prompt:
            identify = _as_question
        else:
            identify = partial(_in_env, _describe_env(domains[tasks.domain].env))
        for row in tasks:
            keys = identify(row.task)
            for key in (keys[0], keys[-1]):
                found += hashlib.blake2b(ascii(key).encode(), digest_size=8).digest()
    return np.frombuffer(found, "<i8").reshape(-1, 2)


def _as_question(task: Task) -> list[Hashable]:
    """Return a prompt's key in the form of a demonstration's: first its tools, and then its messages as text."""
    key: Any = shown_by_prompt(task)[0]
    tools = [part for part in key if isinstance(part, str)]
    return [(*tools, *(repr(part) for part in key if not isinstance(part, str)))]


def _in_env(env: Hashable, task: Task) -> list[Hashable]:
    return [(env, whole_row(task))]


def _describe_env(env: Any) -> Hashable:
    """Return an environment's bare name and its numeric arguments. Text may be private, so no digest is made of it."""
    table = table if isinstance(table := as_tables(env), Mapping) else {"name": table}
    name = table["name"]
    name = name.rpartition(":")[2] if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
    return name, *sorted((key, value) for key, value in table.items() if isinstance(value, int | float))
