"""Held out means never trained on. Two tasks are the same if they show the model the same thing."""

import json
import logging
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from burnish.core.errors import BurnishError
from burnish.core.media import Picture
from burnish.core.parts import parts_of
from burnish.core.plain import as_json
from burnish.core.records import Message, Task, is_text_part, text_of
from burnish.core.seeds import Shuffle, derive_seed
from burnish.core.sources import TASKS_FORMAT
from burnish.core.targets import Array
from burnish.data.tasks import Tasks

log = logging.getLogger("burnish")


def shown_by_prompt(task: Task) -> Hashable:
    """Identify a task by its prompt and its tools. Neither white space nor the form of the messages counts."""
    prompt, tools = task["prompt"], getattr(task, "tools", ())
    if isinstance(prompt, str) and not tools:
        return (("user", " ".join(prompt.split())),)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return (*map(_shown, messages), *map(_in_order, tools))


def shown_by_example(task: Task) -> Hashable:
    """Identify a demonstration or a pair, whose tools are among its fields."""
    return shown_by_prompt({"prompt": task["prompt"]}), *map(_in_order, task.get("tools", ()))


def whole_row(task: Task) -> Hashable:
    """Identify a task by all of its row, since an environment may show the model any of it."""
    return _in_order(task)


def _shown(message: Message) -> tuple[Hashable, ...]:
    others = (part for part in parts_of(message.get("content")) if not is_text_part(part))
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return message["role"], " ".join(text_of(message).split()), *map(_in_order, (*others, *calls))


def _in_order(value: Any) -> str:
    def plain(item: Any) -> Any:
        return item.digest if isinstance(item, Picture) else as_json(item)

    try:
        return json.dumps(value, sort_keys=True, default=plain)
    except TypeError:  # Some keys are not text.
        return json.dumps(as_json(value), sort_keys=True)


def hold_out(tasks: Tasks, count: int, tasks_format: int = TASKS_FORMAT) -> tuple[Tasks, Tasks]:
    """Return the tasks to train on, and `count` that are held out. Other rows that repeat those are in neither.

    The split ignores the run's seed, so that runs stay comparable, and a smaller count holds out some of the same.
    """
    ids, keys = _ids_and_keys([tasks])
    keys = ids if tasks_format == 1 else keys  # Such a run goes on with its split, in which no two rows were the same.
    _, firsts, kinds, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    distinct, shuffle = firsts.argsort(), Shuffle(len(firsts), derive_seed("hold out"))
    # As many different tasks as rows, but no more than half of all unless the rows could not be had otherwise.
    chosen, rows = list[int](), 0
    while len(chosen) < len(distinct) and (rows < count or len(chosen) < min(count, len(distinct) // 2)):
        chosen.append(distinct[shuffle[len(chosen)]])
        rows += sizes[chosen[-1]]
    if len(chosen) == len(distinct):
        where = f" in the domain {tasks.domain}" if tasks.domain else ""
        what = f"{len(distinct)} {'different ' * (len(distinct) < len(tasks))}task{'s' * (len(distinct) > 1)}"
        raise BurnishError(f"eval.hold_out is {count}, but there are only {what}{where}. Hold out fewer.")
    taken = np.flatnonzero(np.isin(kinds, chosen))
    by_kind = taken[kinds[taken].argsort(kind="stable")]
    repeat = np.arange(len(by_kind)) - kinds[by_kind].searchsorted(kinds[by_kind])  # 0 for the first row of a task
    if rows > count:
        log.warning("%d rows repeat a held-out task, and are left out of training.", rows - count)
    return tasks.without(ids[taken]), tasks.only(ids[by_kind[repeat.argsort(kind="stable")[:count]]])


def keep_apart(train: Sequence[Tasks], held_out: Sequence[Tasks], tasks_format: int = TASKS_FORMAT) -> list[Tasks]:
    """Return the training sets without what is evaluated on. One that is evaluated on whole is kept: that was meant."""
    held, kept = _ids_and_keys(() if tasks_format == 1 else held_out)[1], []
    for tasks in train:
        shared = [ids[np.isin(keys, held, kind="sort")] for ids, _, keys in tasks.entries()] if len(held) else []
        count = sum(map(len, shared))
        if 0 < count < len(tasks):
            log.warning(
                "%d of the %d training tasks are also evaluated on, and are left out of training.", count, len(tasks)
            )
            tasks = tasks.without(np.concatenate(shared))
        kept.append(tasks)
    return kept


def count_trained_on(train: Sequence[Tasks], held_out: Sequence[Tasks]) -> int:
    """Return how many of the tasks that are evaluated on are also trained on."""
    held = _ids_and_keys(held_out)[1]
    shared = np.zeros(len(held), dtype=bool)
    for _, _, keys in (entry for tasks in train if len(held) for entry in tasks.entries()):
        shared |= np.isin(held, keys, kind="sort")  # numpy 2.0.0 overflows in its other way.
    return int(shared.sum())


def _ids_and_keys(sets: Sequence[Tasks]) -> tuple[Array, Array]:
    entries, none = [(ids, keys) for tasks in sets for ids, _, keys in tasks.entries()], np.zeros(0, dtype=np.int64)
    return np.concatenate([none, *(ids for ids, _ in entries)]), np.concatenate([none, *(keys for _, keys in entries)])
