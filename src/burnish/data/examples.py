"""From a row to an example: a `prompt`, and either its `completion` or a `chosen` and a `rejected` one.

The prompt is text or messages, and what follows it is always messages. Only those are trained on.
"""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from burnish.core.errors import BadTask
from burnish.core.records import Message, Task, as_conversation, shared_length
from burnish.data.columns import Shaper
from burnish.data.dialogue import as_messages, as_tools, is_taught, says_something
from burnish.data.images import shown
from burnish.data.names import as_data, column, has_column, is_blank, plain_name
from burnish.data.settings import DataSettings

_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "completion": ("completion",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "template_kwargs": ("chat_template_kwargs", "template_kwargs"),
}
_REPLIES = ("response", "output", "answer", "solution")
_BEFORE = {"history", *_COLUMNS["system"]}
_KNOWN = {name for names in _COLUMNS.values() for name in names}
_TAKEN = {*_KNOWN, "image", "images", "transcript"}


class ExampleShaper:
    def __init__(self, settings: DataSettings, pairs: bool) -> None:
        self._columns, self._pairs = settings.columns, pairs
        self._framed = bool(settings.system or settings.template)
        with_system = settings.model_copy(update={"columns": {"system": "system"} | settings.columns})
        self._shaper, self._with_system = (Shaper(each, needs_prompt=True) for each in (settings, with_system))
        self.wanted = self._shaper.wanted | {*_KNOWN, *_REPLIES}

    def __call__(self, row: Any, place: str = "") -> Task:
        if not isinstance(row, Mapping):
            fields = '"chosen": "...", "rejected": "..."' if self._pairs else '"completion": "..."'
            raise BadTask(f'this is {row!r:.60}. Make each row an object such as {{"prompt": "...", {fields}}}.')
        example = self._pair(row, place) if self._pairs else self._demonstration(row, place)
        if history := self._history(row):
            *before, asked = as_conversation(example["prompt"])
            example["prompt"] = [*before, *history, asked]
        frame = {"tools": as_tools(self._cell(row, "tools")), "template_kwargs": self._options(row)}
        example |= {name: value for name, value in frame.items() if value}
        taken = _TAKEN | {*map(plain_name, self._columns.values())}
        return {key: value for key, value in row.items() if plain_name(key) not in taken} | example

    def _demonstration(self, row: Mapping[str, Any], place: str) -> Task:
        whole = self._conversation(row)
        if whole is None or (whole[-1]["role"] != "assistant" and not is_blank(self._completion(row))):
            prompt = self._shaped(row, whole, place)
            if is_blank(given := self._completion(row)):
                raise BadTask(
                    f"this row has no assistant turn (its fields: {', '.join(map(str, row)):.150}). Give it a "
                    '"completion" that is not blank, or name the column in data.columns.completion.'
                )
            completion = shown(_side(given, "completion"), (), place)
            if (role := completion[0]["role"]) in ("system", "user"):
                raise BadTask(
                    f"its completion begins with a {role} message. If it is the whole conversation, name its column "
                    "in data.columns.messages."
                )
        else:
            whole = self._shaped(row, whole, place)
            first = next((at for at, message in enumerate(whole) if at and is_taught(message)), len(whole))
            prompt, completion = whole[:first], whole[first:]
        if not any(is_taught(message) and says_something(message) for message in completion):
            raise BadTask(
                "this conversation has no assistant turn to learn from. Add one that is not blank, or remove the row."
            )
        return {"prompt": prompt, "completion": completion}

    def _pair(self, row: Mapping[str, Any], place: str) -> Task:
        given = {name: self._cell(row, name) for name in ("chosen", "rejected")}
        for name in (name for name, value in given.items() if is_blank(value)):
            raise BadTask(
                f'this row has no {name} reply (its fields: {", ".join(map(str, row)):.150}). Give it a "{name}" '
                f"that is not blank, or name the column in data.columns.{name}."
            )
        chosen, rejected = (_side(value, name) for name, value in given.items())
        if chosen == rejected:
            raise BadTask("its chosen and rejected replies are equal, so it says nothing. Remove the row.")
        whole: list[Message] | None
        if chosen[0]["role"] != "assistant":  # each side is the whole conversation
            shared = shared_length(chosen, rejected)
            whole, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            whole = self._conversation(row)
        if whole == [] or not all(side and is_taught(side[0]) for side in (chosen, rejected)):
            raise BadTask(
                "its chosen and rejected conversations do not part at a reply. Give both the same messages up to "
                "the assistant's turns that are compared."
            )
        if whole is None and not self._asks(row) and (transcript := _transcript(*given.values())):
            return transcript
        sides = {"chosen": shown(chosen, (), place), "rejected": shown(rejected, (), place)}
        return {"prompt": self._shaped(row, whole, place), **sides}

    def _conversation(self, row: Mapping[str, Any]) -> list[Message] | None:
        """In a pair, a column of messages beside the prompt is usually a copy of one side."""
        prompt = column(row, self._columns.get("prompt", "prompt"))
        own = prompt is not None and "messages" not in self._columns and (self._pairs or "prompt" in self._columns)
        if not own and (messages := self._cell(row, "messages")) is not None:
            return as_messages(messages, "conversation", surely=True) or None
        return None if isinstance(prompt, Mapping) else as_messages(prompt, "prompt") or None

    def _shaped(self, row: Mapping[str, Any], messages: list[Message] | None, place: str) -> Any:
        """With the system prompt, the template and the pictures, as for any task."""
        asked = {} if messages is None else {self._columns.get("prompt", "prompt"): messages}
        if (system := self._cell(row, "system")) is None:
            return self._shaper({**row, **asked}, place)["prompt"]
        return self._with_system({**row, "system": system, **asked}, place)["prompt"]

    def _asks(self, row: Mapping[str, Any]) -> bool:
        """Whether the row or the settings have some part of a prompt."""
        return self._framed or any(has_column(row, name) for name in self._shaper.wanted - {*_REPLIES} | _BEFORE)

    def _cell(self, row: Mapping[str, Any], name: str) -> Any:
        if (source := self._columns.get(name)) is not None and not has_column(row, source):
            self._shaper(row)  # which says what is missing
        return column(row, *(_COLUMNS[name] if source is None else [source]))

    def _completion(self, row: Mapping[str, Any]) -> Any:
        if "completion" in self._columns or has_column(row, "completion"):
            return self._cell(row, "completion")
        if "answer" in self._columns:
            return column(row, self._columns["answer"])
        found = {name: value for name in _REPLIES if (value := column(row, name)) is not None}
        if len(set(map(str, found.values()))) > 1:
            first, second, *_ = found
            raise BadTask(f"both {first} and {second} could be the completion. Choose with data.columns.completion.")
        return next(iter(found.values()), None)

    def _history(self, row: Mapping[str, Any]) -> list[Message]:
        """Alpaca's earlier turns, which are only context."""
        pairs = as_data(self._cell(row, "history"), scalars=True) or []
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadTask(f"its history is {pairs!r:.60}. Make it a list of [instruction, output], or use messages.")
        roles = "user", "assistant"
        return [{"role": role, "content": str(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]

    def _options(self, row: Mapping[str, Any]) -> dict[str, Any]:
        options = as_data(self._cell(row, "template_kwargs"), scalars=True) or {}
        if not isinstance(options, Mapping):
            raise BadTask(f"its chat_template_kwargs are {options!r:.60}. Make them an object.")
        return {name: value for name, value in options.items() if value is not None}


def _side(value: Any, what: str) -> list[Message]:
    if not isinstance(value, str | int | float | list | tuple | Mapping) and not hasattr(value, "tolist"):
        raise BadTask(f"its {what} is {value!r:.60}. Make it text, or a list of messages.")
    return as_messages(value, what) or [{"role": "assistant", "content": str(value)}]


def _transcript(chosen: Any, rejected: Any) -> Task | None:
    """Two texts that begin alike, and are read as they are, with no chat template. They part between two words."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return None
    shared = re.match(r"(?s)(.*\S)\s", commonprefix([chosen + " ", rejected + " "]))  # noqa: RUF071
    if shared is None:
        return None
    sides = {"chosen": chosen, "rejected": rejected}
    replies = {name: [{"role": "assistant", "content": text[shared.end(1) :]}] for name, text in sides.items()}
    return {"prompt": shared[1], **replies, "transcript": True}
