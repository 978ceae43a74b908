"""This module reads rows as runs of format 1 did, so that such a run resumes with the prompts that it began with.

Its results must never change, and it checks nothing: the rows passed once, and the run's fingerprint shows that they
are the same. That fingerprint covers the order of each object's keys.
"""

import contextlib
import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.core.errors import BadTask
from burnish.core.messages import is_image_part
from burnish.core.plain import as_json
from burnish.core.records import Message, ReadTask, Task, as_conversation, is_message, shared_length, text_of
from burnish.data.columns import fields_of, templated
from burnish.data.dialogue import as_sequence, with_call_ids, without_nulls
from burnish.data.examples import REPLIES, as_transcript
from burnish.data.images import IMAGES, Sees, read_pictures, shown
from burnish.data.names import TableRow, as_data, column, has_column, is_blank, parsed, plain_name
from burnish.data.settings import DataSettings
from burnish.data.tasks import CONVERSATIONS
from burnish.data.text import Doubtful

_QUESTIONS = ("question", "problem", "instruction")
_ANSWERS = ("answer", "ground_truth", "reward_model.ground_truth", "solution")
_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "template_kwargs": ("chat_template_kwargs", "template_kwargs"),
    **{name: (name,) for name in ("completion", "chosen", "rejected", "history", "tools")},
}
_KNOWN = {name for names in _COLUMNS.values() for name in names}
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_LISTED = re.compile(r"""\s*\[\s*\{\s*["'](role|content|name|tool_calls|tool_call_id|from)["']\s*:""")
_SPOKEN = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|name|tool_calls|tool_call_id|from|value)["']\s*:""")
_SPLIT = re.compile(r"(train|test|valid|val|dev|eval)(?:ing|uation)?(?:set|data)?")
_SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")


def files_of_split(files: list[Path], splits: Sequence[str], named: bool) -> list[Path]:
    """Return the task files of a folder that format 1 read. Any word of a path could name a split."""
    known = dict.fromkeys((*_SPLITS, *splits))

    def splits_named(path: Path) -> set[str]:
        for part in path.parts:
            words = {part, *re.findall(r"[a-z]+", part.lower())}
            if found := known.keys() & (words | {match[1] for word in words if (match := _SPLIT.fullmatch(word))}):
                return found
        return set()

    offered = [split for split in known for path in files if split in splits_named(path)]
    if not (named or len(set(offered)) > 1 or 0 < len(offered) < len(files)):
        return files
    split = next((split for split in splits if split in offered), None)
    return [path for path in files if split in splits_named(path)]


def taken_rows(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Keep or drop each doubtful line of a table, as format 1 did."""
    settled = ((place, row.row if isinstance(row, Doubtful) else row) for place, row in rows)
    return ((place, row) for place, row in settled if row is not None)


def as_prompted(task: Task) -> Task:
    """Return a task without what only later formats read in its messages: text under another key, and `prefix`."""

    def shown_part(part: Any) -> Any:
        unread = isinstance(part, Mapping) and not is_image_part(part) and part.keys() & {"value", "content"}
        return {"type": part.get("type"), "text": part.get("text")} if unread else part

    def shown_message(message: Message) -> Message:
        parts = {"content": list(map(shown_part, said))} if isinstance(said := message.get("content"), list) else {}
        return {key: value for key, value in message.items() if key != "prefix"} | parts

    played = copy.copy(task)
    for name in CONVERSATIONS:
        if isinstance(messages := dict.get(task, name), list) and all(map(is_message, messages)):
            played[name] = list(map(shown_message, messages))
    return played


class Shaper:
    """A Shaper turns rows into tasks as format 1 did. The current one is in `columns`."""

    def __init__(self, settings: DataSettings, needs_prompt: bool, sees: Sees = lambda: True) -> None:
        self._settings, self._needs_prompt, self._sees = settings, needs_prompt, sees
        self._fields = fields_of(settings.template)
        names = "prompt", "messages", *_QUESTIONS, *_ANSWERS, *filter(None, settings.columns.values()), *self._fields
        self.wanted = frozenset(map(plain_name, names))

    def __call__(self, row: Any, place: str = "") -> Task:
        row = {"prompt": row} if isinstance(row, str) else row
        task, settings = TableRow(row) if type(row) is TableRow else ReadTask(row), self._settings
        task.update({name: column(row, source) for name, source in settings.columns.items() if source})
        prompt, last_reply = self._prompt(task)
        if "answer" not in settings.columns and is_blank(dict.get(task, "answer")):
            answer = column(task, *_ANSWERS)
            if answer is not None or last_reply is not None:
                task["answer"] = last_reply if answer is None else answer
        if settings.template is not None:
            prompt = templated(settings.template, prompt, task)
        if (prompt := self._illustrated(prompt, task, place)) is not None:
            system = (task["system"] if "system" in settings.columns else None) or settings.system
            if system is not None and (prompt := as_conversation(prompt))[0]["role"] != "system":
                prompt = [{"role": "system", "content": system}, *prompt]
            task["prompt"] = prompt
        return task

    def _prompt(self, task: Task) -> tuple[Any, str | None]:
        prompt, whole = column(task, "prompt"), False
        if prompt is None and "prompt" not in self._settings.columns:
            whole = (prompt := column(task, "messages")) is not None
            prompt = prompt if whole else self._question(task)
        if isinstance(prompt, str) and (opening := _LISTED.match(prompt)):
            with contextlib.suppress(ValueError):
                listed = parsed(prompt)
                if whole or opening[1] in ("role", "content") or _has_role(listed[0]):
                    prompt = listed
        if isinstance(prompt, str):
            return prompt, None
        prompt = as_json(prompt) if hasattr(prompt, "tolist") else prompt
        if not (isinstance(prompt, list | tuple) and prompt and all(map(is_message, prompt))):
            return None, None
        if whole and prompt[1:] and prompt[-1]["role"] == "assistant":
            return prompt[:-1], text_of(prompt[-1])
        return prompt, None

    def _question(self, task: Task) -> Any:
        found = {name: value for name in _QUESTIONS if (value := column(task, name)) is not None}
        question = next(iter(found.values()), None)
        if any(other != question for other in found.values()):
            return None
        more = column(task, "input") if list(found) == ["instruction"] and "input" not in self._fields else None
        return f"{question}\n\n{more}" if isinstance(more, str) else question

    def _illustrated(self, prompt: Any, task: Task, place: str) -> Any:
        columns = self._settings.columns
        unseen = column(task, *IMAGES) is not None and not columns.keys() & IMAGES and not self._sees()
        pictures = [] if unseen else read_pictures(task, columns, place, self._needs_prompt)
        if prompt is None or (isinstance(prompt, str) and not pictures):
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (seen := shown(messages, pictures, place)) is not messages:
            for key in {"messages", columns.get("prompt", "")} & task.keys():
                if isinstance(task[key], list) and list(map(id, task[key][: len(seen)])) == list(map(id, messages)):
                    task[key] = [*seen, *task[key][len(seen) :]]
        return seen


class ExampleShaper:
    """An ExampleShaper turns rows into demonstrations or pairs as format 1 did. The current one is in `examples`."""

    def __init__(self, settings: DataSettings, pairs: bool, sees: Sees = lambda: True) -> None:
        self._columns, self._pairs, self._framed = settings.columns, pairs, bool(settings.system or settings.template)
        with_system = settings.model_copy(update={"columns": {"system": "system"} | settings.columns})
        self._shaper, self._with_system = (Shaper(each, needs_prompt=True) for each in (settings, with_system))
        self.wanted = self._shaper.wanted | {*_KNOWN, *REPLIES}

    def __call__(self, row: Any, place: str = "") -> Task:
        if not isinstance(row, Mapping):
            raise BadTask("this is not one of the rows that the run began with. Put those back.")
        example = self._pair(row, place) if self._pairs else self._demonstration(row, place)
        if pairs := as_data(self._cell(row, "history"), scalars=True):
            *before, asked = as_conversation(example["prompt"])
            turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
            history = [{"role": role, "content": str(text)} for turn in turns for role, text in turn]
            example["prompt"] = [*before, *history, asked]
        tools = as_json(as_data(self._cell(row, "tools"), scalars=True)) or []
        functions = [each.get("function", each) for each in (tools if isinstance(tools, list) else [tools])]
        options = as_data(self._cell(row, "template_kwargs"), scalars=True) or {}
        schemas = [{"type": "function", "function": without_nulls(each, ("default", "const"))} for each in functions]
        variables = {name: value for name, value in options.items() if value is not None}
        frame = {"tools": schemas, "template_kwargs": variables}
        taken = {*_KNOWN, *IMAGES, "transcript", *map(plain_name, self._columns.values())}
        others = {key: value for key, value in row.items() if plain_name(key) not in taken}
        return ReadTask(others | example | {name: value for name, value in frame.items() if value})

    def _demonstration(self, row: Mapping[str, Any], place: str) -> Task:
        whole, given = self._conversation(row), self._completion(row)
        prompt = self._shaped(row, whole, place)
        if whole is None or (whole[-1]["role"] != "assistant" and not is_blank(given)):
            return {"prompt": prompt, "completion": shown(_side(given), (), place)}
        taught = (at for at, each in enumerate(prompt) if at and each["role"] == "assistant" and each.get("weight", 1))
        first = next(taught, len(prompt))
        return {"prompt": prompt[:first], "completion": prompt[first:]}

    def _pair(self, row: Mapping[str, Any], place: str) -> Task:
        given = self._cell(row, "chosen"), self._cell(row, "rejected")
        chosen, rejected = map(_side, given)
        whole = self._conversation(row) if chosen[0]["role"] == "assistant" else None
        if chosen[0]["role"] != "assistant":
            shared = shared_length(chosen, rejected)
            whole, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        asking = self._shaper.wanted - {*REPLIES} | {"history", *_COLUMNS["system"]}
        asks = whole is not None or self._framed or any(has_column(row, name) for name in asking)
        if not asks and (transcript := as_transcript(*given)):
            return transcript
        sides = {"chosen": shown(chosen, (), place), "rejected": shown(rejected, (), place)}
        return {"prompt": self._shaped(row, whole, place), **sides}

    def _conversation(self, row: Mapping[str, Any]) -> list[Message] | None:
        prompt = column(row, self._columns.get("prompt", "prompt"))
        own = prompt is not None and "messages" not in self._columns and (self._pairs or "prompt" in self._columns)
        if not own and (messages := self._cell(row, "messages")) is not None:
            return _messages(as_data(messages)) or None
        return None if isinstance(prompt, Mapping) else _messages(prompt) or None

    def _shaped(self, row: Mapping[str, Any], messages: list[Message] | None, place: str) -> Any:
        asked = {} if messages is None else {self._columns.get("prompt", "prompt"): messages}
        if (system := self._cell(row, "system")) is None:
            return self._shaper({**row, **asked}, place).get("prompt")
        return self._with_system({**row, "system": system, **asked}, place).get("prompt")

    def _cell(self, row: Mapping[str, Any], name: str) -> Any:
        return column(row, *([self._columns[name]] if name in self._columns else _COLUMNS[name]))

    def _completion(self, row: Mapping[str, Any]) -> Any:
        if "completion" in self._columns or has_column(row, "completion"):
            return self._cell(row, "completion")
        return column(row, *([self._columns["answer"]] if "answer" in self._columns else REPLIES))


def _side(value: Any) -> list[Message]:
    return _messages(value) or [{"role": "assistant", "content": str(value)}]


def _has_role(item: Any) -> bool:
    keys = item.keys() if isinstance(item, Mapping) else set()
    return bool("role" in keys and item["role"] and {"content", "tool_calls"} & keys) or {"from", "value"} <= keys


def _messages(value: Any) -> list[Message] | None:
    value = as_data(value) if isinstance(value, str) and _SPOKEN.match(value) else value
    listed = as_sequence(value)
    if not isinstance(listed, list | tuple) or not all(map(_has_role, listed)):
        return None
    padded = any(each.get("tool_calls", ()) is None and each.get("role") != "assistant" for each in listed)
    return with_call_ids([_message(each, padded) for each in listed])


def _message(given: Mapping[str, Any], padded: bool) -> Message:
    def calls_in(value: Any) -> Any:
        value = as_data(value, scalars=True)
        return as_json(value if isinstance(value, list | tuple) or hasattr(value, "tolist") else [value])

    def is_part(item: Any) -> bool:
        return is_image_part(item) or (isinstance(item, Mapping) and item.get("type") == "text")

    message = {key: value for key, value in given.items() if value is not None}
    sender = str(message.pop("role", None) or message.pop("from", ""))
    content = message.pop("content", message.pop("value", ""))
    role = _ROLES.get(plain_name(sender), sender)
    if sender == "function_call":
        content, message["tool_calls"] = "", calls_in(content)
    for name in ("thinking", "reasoning"):
        if isinstance(message.get(name), str):
            message.setdefault("reasoning_content", message.pop(name))
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = without_nulls(calls_in(calls)) if padded else calls_in(calls)
    has_parts = isinstance(content, list) and (role != "tool" or all(map(is_part, content)))
    if not (isinstance(content, str) or has_parts):
        content = json.dumps(as_json(content), ensure_ascii=False)
    return {"role": role, "content": content, **message}
