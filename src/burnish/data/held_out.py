"""This module keeps evaluated tasks out of training. Two tasks are the same if they show the model the same thing."""

import json
import logging
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from burnish.core.errors import BurnishError
from burnish.core.images import Picture
from burnish.core.messages import parts_of
from burnish.core.plain import as_json
from burnish.core.records import Message, Task, as_conversation, is_begun, is_text_part, text_of
from burnish.core.references import TASKS_FORMAT
from burnish.core.seeds import Shuffle, derive_seed
from burnish.core.targets import Array
from burnish.data.dialogue import is_taught
from burnish.data.tasks import Tasks

log = logging.getLogger("burnish")
_GREETING = re.compile(
    r"(?i)\W*(?:(?:hi|hello|hey|greetings|good (?:morning|afternoon|evening|day)|hola|bonjour|hallo"
    r"|\u4f60\u597d|\u60a8\u597d)"
    r"(?: there)?\W*)?(?:how are you(?: today| doing)?\W*)?"
)


def shown_by_prompt(task: Task) -> list[Hashable]:
    """Identify a task by its prompt and its tools. Neither white space nor the form of the messages counts."""
    prompt, tools = task["prompt"], getattr(task, "tools", ())
    if isinstance(prompt, str) and not tools:
        return [(("user", " ".join(prompt.split())),)]
    return [(*map(_shown, as_conversation(prompt)), *map(_in_order, tools))]


def shown_by_example(task: Task, reply: str) -> list[Hashable]:
    """Return two keys for a demonstration or a pair: its question, and all of its turns that are not the assistant's.

    The question is those turns up to the first trained reply that answers more than a greeting. `reply` names the
    field that follows the prompt.
    """
    if not (prompt := as_conversation(task["prompt"])):  # Plain text has no question, so all of it identifies it.
        return [_shown(task[reply][0])]
    said, question, asked = list(map(_in_order, task.get("tools", ()))), None, False
    for at, message in enumerate(prompt + task[reply]):
        if message["role"] != "assistant" or is_begun(message):
            said.append(repr(_shown(message)))
            is_greeting = isinstance(text := message.get("content"), str) and _GREETING.fullmatch(text)
            asked |= message["role"] == "user" and not is_greeting
        elif question is None and asked and at >= len(prompt) and is_taught(message):
            question = tuple(said)
    return [question or tuple(said), tuple(said)]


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
    """Return the tasks to train on, and `count` held-out tasks. Other rows that repeat a held-out task are in neither.

    The split ignores the run's seed, so that runs stay comparable, and a smaller count holds out a subset of a larger.
    """
    ids, keys = _ids_and_keys([tasks])
    keys = ids if tasks_format == 1 else _joined(keys)  # Runs of format 1 split by row, and keep their split.
    _, firsts, kinds, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    distinct, shuffle = firsts.argsort(), Shuffle(len(firsts), derive_seed("hold out"))
    # Choose `count` distinct tasks, but more than half of them only if that many rows cannot be had otherwise.
    chosen, rows = list[int](), 0
    while len(chosen) < len(distinct) and (rows < count or len(chosen) < min(count, len(distinct) // 2)):
        chosen.append(distinct[shuffle[len(chosen)]])
        rows += sizes[chosen[-1]]
    if len(chosen) == len(distinct):
        where = f" in the domain {tasks.domain}" if tasks.domain else ""
        alike = f", of which {len(distinct)} differ in what the model is shown" if len(distinct) < len(tasks) else ""
        cause = f"eval.hold_out is {count}, but there are only {len(tasks)} tasks{where}{alike}"
        raise BurnishError(f"{cause}. Hold out fewer.")
    taken = np.flatnonzero(np.isin(kinds, chosen))
    by_kind = taken[kinds[taken].argsort(kind="stable")]
    repeat = np.arange(len(by_kind)) - kinds[by_kind].searchsorted(kinds[by_kind])  # A task's first row gets 0.
    if rows > count:
        log.warning("%d rows repeat a held-out task, and are left out of training.", rows - count)
    return tasks.without(ids[taken]), tasks.only(ids[by_kind[repeat.argsort(kind="stable")[:count]]])


def keep_apart(train: Sequence[Tasks], held_out: Sequence[Tasks], tasks_format: int = TASKS_FORMAT) -> list[Tasks]:
    """Return the training sets without their evaluated tasks. A set that is evaluated whole is kept, as intended."""
    held = _ids_and_keys(held_out)[1]
    if tasks_format == 1 or not len(held):
        return list(train)
    kept = []
    for tasks in train:
        shared = [ids[np.isin(keys, held, kind="sort").any(1)] for ids, _, keys in tasks.entries()]
        count = sum(map(len, shared))
        if 0 < count < len(tasks):
            warning = "%d of the %d training tasks are also evaluated on, and are left out of training."
            log.warning(warning, count, len(tasks))
            tasks = tasks.without(np.concatenate(shared))
        kept.append(tasks)
    return kept


def count_trained_on(train: Sequence[Tasks], held_out: Sequence[Tasks]) -> int:
    held = _ids_and_keys(held_out)[1]
    shared = np.zeros(len(held), dtype=bool)
    for _, _, keys in (entry for tasks in train if len(held) for entry in tasks.entries()):
        shared |= np.isin(held, keys, kind="sort").any(1)  # The default kind overflows in numpy 2.0.0.
    return int(shared.sum())


def _joined(keys: Array) -> Array:
    """Map keys [n, 2] to group numbers [n]. Rows that share a key, directly or through other rows, are one group."""
    if (keys[:, 0] == keys[:, 1]).all():
        return keys[:, 0]
    places, numbers = np.unique(keys, return_inverse=True)[1].reshape(keys.shape), np.arange(len(keys))
    while True:
        least = np.full(keys.size, len(keys))
        np.minimum.at(least, places, numbers[:, None])
        if ((lowered := least[places].min(1)) == numbers).all():
            return numbers
        numbers = lowered


def _ids_and_keys(sets: Sequence[Tasks]) -> tuple[Array, Array]:
    entries = [(np.zeros(0, np.int64), np.zeros((0, 2), np.int64))]
    entries += [(ids, keys) for tasks in sets for ids, _, keys in tasks.entries()]
    return np.concatenate([ids for ids, _ in entries]), np.concatenate([keys for _, keys in entries])
