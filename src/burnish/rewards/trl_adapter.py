"""The `trl` reward runs a reward function that was written for TRL."""

import copy
import inspect
import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from pydantic import Field

from burnish.chat.messages import Reply
from burnish.core.errors import BurnishError
from burnish.core.plain import as_list
from burnish.core.records import Episode, Message, Task, text_of
from burnish.core.references import Function, resolve
from burnish.rewards.base import Reward, messages_of
from burnish.runtime import threads
from burnish.runtime.threads import Threads, call_user

NOT_APPLICABLE = object()  # Among the parts of a reward, this stands for a TRL function's None.


def is_for_trl(function: Callable[..., Any]) -> bool:
    """Return whether a function takes `completions` or `completion_ids`, as TRL's reward functions do."""
    try:
        return bool({"completions", "completion_ids"} & inspect.signature(function).parameters.keys())
    except (TypeError, ValueError):
        return False


class TRL(Reward):
    """Call `function` with the keyword arguments that TRL would give it."""

    name = "trl"
    function: Function = None
    conversational: bool | None = None
    concurrency: int | None = Field(default=None, ge=1)

    def __call__(self, reply: Any = None, task: Task | None = None, **arguments: Any) -> Any:
        if callable(reply) and task is None:
            return self.given({"function": reply, **arguments})
        return super().__call__(reply, task, **arguments)

    def prepare(self) -> None:
        self._function()

    async def score(self, reply: Reply, task: Task) -> float | None:
        so_far = threads.so_far.get(None)
        if so_far is not None and _ends_with(episode := so_far(), reply):
            turns, ids = _turns(episode, reply.whole), _ids(episode)
        else:
            turns, ids = [_assistant_message(reply.whole)], reply._call.sampled_ids if reply._call else []
        return (await self._batch([turns], [ids], task))[0]

    async def compare(self, episodes: Sequence[Episode], task: Task) -> list[float | None]:
        turns = [_turns(episode, _with_reasoning(episode)) for episode in episodes]
        return await self._batch(turns, list(map(_ids, episodes)), task)

    @cached_property
    def _threads(self) -> Threads | None:
        return None if self.concurrency is None else Threads(self.concurrency)

    def _function(self) -> Callable[..., Any]:
        if self.function is None:
            raise BurnishError("trl has no function. Give it one that takes (completions, **kwargs).")
        return resolve("reward", self.function)

    async def _batch(self, completions: list[list[Message]], ids: list[list[int]], task: Task) -> list[float | None]:
        prompt, function = task.get("prompt", ""), self._function()
        parameters, chats = inspect.signature(function).parameters, self.conversational
        if chats is None:  # TRL's own functions take only messages, and their annotations say so.
            wanted = str(getattr(parameters.get("completions"), "annotation", "")).lower()
            chats = not isinstance(prompt, str) or wanted.replace("typing.", "").startswith("list[list[")
        step, steps = threads.progress.get()
        # A parameter may spell a column as its header was typed, so parameters are looked up in the task too.
        columns = [name for name in (*task, *parameters) if name in task and name != "prompt"]
        keywords = {str(name): [task[name]] * len(completions) for name in columns} | {
            "prompts": [messages_of(task) if chats else prompt] * len(completions),
            "completions": completions if chats else list(map(_as_text, completions)),
            "completion_ids": list(map(list, ids)),
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": partial(_log, threads.logs.get({})),
            "log_extra": lambda *_: None,
        }
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
        returned = await call_user(partial(function, **keywords), threads=self._threads)
        rewards = as_list(returned)
        if rewards is None or len(rewards) != len(completions):
            raise BurnishError(f"A reward for TRL returned {returned!r:.60}. Return a list, one for each completion.")
        return [None if isinstance(reward, float) and math.isnan(reward) else reward for reward in rewards]


def _ends_with(episode: Episode, reply: Reply) -> bool:
    """Return whether the reply is the last of the episode's own chat, and not a fork's or some other text."""
    if not episode.calls or reply._call not in (episode.calls[-1], None):
        return False
    return not (reply.whole or episode.reply) if reply._call is None else episode.reply.strip() in reply.whole


def _turns(episode: Episode, last_text: str) -> list[Message]:
    """Return every message from the policy's first on, as TRL does. `last_text` is the last reply with reasoning."""
    shown = sum(message.get("role") == "assistant" for message in messages_of(episode.task)[:-1])
    replies = [place for place, message in enumerate(episode.messages) if message["role"] == "assistant"]
    # An environment may have put other examples before the task, and each reply of the policy's own has a call.
    sampled = replies[max(min(shown, len(replies) - 1), len(replies) - len(episode.calls) - (not last_text)) :]
    if not sampled:
        return [_assistant_message(last_text)]
    turns = copy.deepcopy(episode.messages[sampled[0] :])
    if not turns[sampled[-1] - sampled[0]].get("tool_calls"):
        turns[sampled[-1] - sampled[0]] = _assistant_message(last_text)
    return turns


def _ids(episode: Episode) -> list[int]:
    """Return the ids after the prompt, with those of tools' results. If the history forked, return those sampled."""
    if not episode.calls:
        return []
    prompt, last = episode.calls[0].context_ids, episode.calls[-1]
    if any(call.fork for call in episode.calls[1:]):
        return [token for call in episode.calls for token in call.sampled_ids]
    return (last.context_ids + last.sampled_ids)[len(prompt) :]


def _assistant_message(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _as_text(turns: list[Message]) -> str:
    """Return the turns one after another, for a function that takes each completion as text."""
    lines = []
    for turn in turns:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls") or ()]
        lines += [text_of(turn), *(f"<tool_call>{call}</tool_call>" for call in calls)]
    return "\n".join(filter(None, lines))


def _with_reasoning(episode: Episode) -> str:
    """Return the last reply with its reasoning in think tags, which stay open if no answer followed."""
    last = next((each for each in reversed(episode.messages) if each["role"] == "assistant"), {})
    if not last.get("reasoning_content"):
        return episode.reply
    reasoning = f"<think>\n{last['reasoning_content']}"
    return f"{reasoning}\n</think>\n{episode.reply}" if episode.reply else reasoning


def _log(logs: dict[str, float], name: str, value: float) -> None:
    if math.isfinite(value):
        logs[name] = float(value)
