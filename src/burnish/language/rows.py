"""This module writes an evaluation's episodes to a JSON Lines file, with a row for each. `compare` reads such files."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from burnish.chat.messages import digest
from burnish.core.errors import BurnishError
from burnish.core.messages import swapped
from burnish.core.plain import as_json
from burnish.core.records import Episode, Group, Task, as_conversation, text_of
from burnish.data.held_out import shown_by_prompt, whole_row
from burnish.language.inputs import Inputs
from burnish.store import durable

_TAUGHT = ("completion", "chosen", "rejected", "label")  # the fields of a supervised row that its loss is taken on


def check_new(path: Path) -> None:
    """Refuse a file of rows that could not be written, or only in place of another file."""
    if path.suffix.lower() != ".jsonl":
        raise BurnishError(f"rows are written as JSON Lines, but {path} does not end in .jsonl. Name a file that does.")
    if os.path.lexists(path):
        raise BurnishError(f"{path} exists. Name a new file for the rows, or delete that one.")
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise BurnishError(f"{folder} is not a folder that you can write in. Name another place for the rows.")


def write_rows(path: Path, groups: Sequence[Group], inputs: Inputs, supervised: bool) -> int:
    """Write the episodes of the groups, one group for each held-out task, and return the number of rows."""
    check_new(path)  # Another evaluation may have taken the name meanwhile.
    with durable.replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(durable.json_lines([row]) for row in _rows(groups, inputs, supervised))
    return sum(len(group.episodes) for group in groups)


def _rows(groups: Sequence[Group], inputs: Inputs, supervised: bool) -> Iterator[dict[str, Any]]:
    # The key is of the task as it was read, so that it is the same with eval.shuffle_images.
    for read, group in zip(itertools.chain(*inputs.held_out), groups, strict=True):
        if supervised:
            content = [shown_by_prompt(read.task), whole_row({name: read.task.get(name) for name in _TAUGHT})]
        elif inputs.scoring[read.domain].asks_prompt:
            content = [shown_by_prompt(read.task), str(as_json(read.task.get("answer"))).strip()]
        else:
            content = [whole_row(read.task)]
        key = f"task-{digest(read.domain, content)[:16]}"
        for sample, episode in enumerate(group.episodes):
            row = _said(episode, supervised) | _scores(episode, supervised) | {"sample": sample, "key": key}
            row |= {"domain": read.domain} if read.domain else {}
            row["task"] = _other_columns(episode.task)
            yield as_json(swapped(row, lambda picture: f"sha256:{picture.digest}"))


def _said(episode: Episode, supervised: bool) -> dict[str, Any]:
    """Return an episode's prompt and last reply, and its whole conversation if those two are not all of it."""
    messages = [message for message in episode.messages if isinstance(message, dict)]
    if (prompt := episode.task.get("prompt")) is None:  # The environment made the prompt.
        prompt = list(itertools.takewhile(lambda message: message.get("role") != "assistant", messages))
    # An episode that failed before it was answered may still hold the example replies of its prompt.
    replies = [message for message in messages if message.get("role") == "assistant" and (supervised or episode.calls)]
    last = replies[-1] if replies else {}
    said = {"prompt": prompt, "reply": text_of(last) if replies else None}
    if last.get("reasoning_content"):
        said["reasoning"] = last["reasoning_content"]
    is_one_turn = isinstance(prompt, str | list) and messages[:-1] == as_conversation(prompt)
    if replies and (last.get("tool_calls") or not is_one_turn):
        said["messages"] = messages
    return said


def _scores(episode: Episode, supervised: bool) -> dict[str, Any]:
    """Return an episode's outcome and its numbers, under the names that they have among an evaluation's metrics."""
    # A failure's message is left out, since it may quote a private argument of the user's function.
    scores: dict[str, Any] = {"reward": episode.reward, "outcome": episode.outcome, "failure": episode.failure}
    if supervised:
        return scores | {"loss": None} | episode.logs
    if episode.reward is not None and list(episode.rewards) != ["reward"]:
        scores |= {f"reward/{name}": value for name, value in episode.rewards.items()}
    return scores | {f"log/{name}": value for name, value in episode.logs.items()} | {"tokens": episode.sampled_tokens}


def _other_columns(task: Task) -> dict[str, Any]:
    return {name: value for name, value in task.items() if name != "prompt"}
