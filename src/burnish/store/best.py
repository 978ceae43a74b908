"""This module exports a run's best episodes as a file of demonstrations for SFT."""

import json
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError
from burnish.core.images import Picture
from burnish.core.messages import swapped
from burnish.core.records import LEFT_OUT, Episode, is_begun, is_message, text_of
from burnish.data.columns import SWITCHES
from burnish.data.names import USUAL
from burnish.store import durable
from burnish.store.episodes import StepReader, decode_episode, file_name
from burnish.store.folder import RunFolder, read_lines

Rank = tuple[float, int, int]  # a reward, then a step and a line, so that the later of two equals wins
_TEMPLATE_COLUMNS = (*USUAL["template_kwargs"], *SWITCHES)


def export_best(folder: RunFolder, destination: Path, min_reward: float | None = None) -> tuple[int, int]:
    """Write each task's best finished episode, if it earned `min_reward`, or by default more than 0."""
    # Pictures go to a folder beside the file. The result is the number of rows written, and of tasks sampled.
    if destination.exists():
        raise BurnishError(f"{destination} exists. Name a new file, or delete that one.")
    best, sampled = _best(folder)
    if not best:
        raise BurnishError(f"{folder.path} has no finished conversation with a reward. Name a run that sampled some.")
    kept = {rank[1:] for rank in best.values() if (rank[0] > 0 if min_reward is None else rank[0] >= min_reward)}
    if not kept:
        most = f"{max(best.values())[0]:g}"
        raise BurnishError(f"The highest reward of a finished episode is {most}. Set --min-reward to that or less.")
    with durable.replacing(destination) as partial, partial.open("w", encoding="utf-8") as file:
        for step in sorted({step for step, _ in kept}):
            rows = (row for line, row in enumerate(_without_calls(folder, step)) if (step, line) in kept)
            examples = (_example(decode_episode(row, folder.path), step, destination) for row in rows)
            file.writelines(json.dumps(example) + "\n" for example in examples)
    return len(kept), sampled


def _best(folder: RunFolder) -> tuple[dict[int, Rank], int]:
    best: dict[int, Rank] = {}
    sampled = set()
    for step in (metrics["step"] for metrics in read_lines(folder.metrics_file)):
        for line, row in enumerate(_without_calls(folder, step)):
            if not {"messages", "calls"} <= row.keys() or row["dropped"] in LEFT_OUT:
                continue
            sampled.add(task := row["task_id"])
            replied = any(map(_is_reply, row["messages"][_prompt_length(row["task"], row["messages"]) :]))
            if replied and row["reward"] is not None and row["outcome"] == "finished":
                rank = (row["reward"], step, line)
                best[task] = max(rank, best.get(task, rank))
    return best, len(sampled)


def _is_reply(message: Any) -> bool:
    """Return whether a message is a reply that is not blank. SFT refuses a conversation that has no such reply."""
    own = is_message(message) and message["role"] == "assistant"
    return own and bool(text_of(message).strip() or message.get("tool_calls"))


def _prompt_length(task: Any, messages: list[Any]) -> int:
    """Return how many of the first messages came from the task's prompt."""
    prompt = task.get("prompt")
    if not isinstance(prompt, list):
        return 0
    whole = [message for message in prompt if not (is_message(message) and is_begun(message))]
    return len(whole) if messages[: len(whole)] == whole else 0


def _without_calls(folder: RunFolder, step: int) -> list[dict[str, Any]]:
    return StepReader(folder, folder.episodes_file(step)).rows(calls=False)


def _example(episode: Episode, step: int, destination: Path) -> dict[str, Any]:
    def saved(picture: Picture) -> str:
        path = destination.with_name(f"{destination.stem}-images") / file_name(picture)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(picture.data)
        return path.relative_to(destination.parent).as_posix()

    given = _prompt_length(episode.task, episode.messages)
    messages = [
        message | {"weight": 0} if at < given and message["role"] == "assistant" else message
        for at, message in enumerate(episode.messages)
    ]
    about = {"reward": episode.reward, "task_id": episode.task_id, "step": step}
    frame = {name: episode.task.get(name) for name in _TEMPLATE_COLUMNS} | {"tools": episode.tools or None}
    present = {name: cell for name, cell in frame.items() if cell is not None}
    return {"messages": swapped(messages, saved), **present, **about}
