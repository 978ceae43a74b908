"""From a row to a task: its own columns, with `prompt` and `answer` added wherever they can be found."""

import difflib
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from burnish.core.errors import BadTask, suggestion
from burnish.core.parts import is_image_part, parts_of
from burnish.core.plain import as_json
from burnish.core.records import Message, Task, as_conversation, is_message, is_text_part, text_of
from burnish.data.images import IMAGES, image_column, put_back, read_column, shown, surely_images
from burnish.data.names import (
    ANSWERS,
    PROMPTS,
    QUESTIONS,
    TableRow,
    column,
    has_column,
    is_blank,
    keys_by_name,
    parsed,
    plain_name,
)
from burnish.data.settings import DataSettings

log = logging.getLogger("burnish")
ROLES = ("system", "user", "assistant", "tool")
_PICTURE = "\ufffc"  # stands for one while the text round it goes through data.template
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|name|tool_calls|tool_call_id|from)["']\s*:""")
# Braces after a LaTeX command are its own: \boxed{answer} must not give the answer away.
_FIELD = re.compile(r"\{\{(?P<literal>[^{}]*)\}\}|\\(?![nt]\{)[a-zA-Z]+\{[^{}]*\}|\{(?P<name>[^\W\d][\w .-]*)\}")


class Shaper:
    def __init__(self, settings: DataSettings, needs_prompt: bool, sees: Callable[[], bool] = lambda: True) -> None:
        """`sees` is asked whether the model does, if a row has a column of images that no setting names."""
        self._settings, self._needs_prompt, self._sees = settings, needs_prompt, sees
        self._fields = [match["name"] for match in _FIELD.finditer(settings.template or "") if match["name"]]
        names = *PROMPTS, *ANSWERS, *filter(None, settings.columns.values()), *self._fields
        self.wanted = frozenset(map(plain_name, names))
        self._is_first = True

    def __call__(self, row: Any, place: str = "") -> Task:
        if not isinstance(row, dict | str | Mapping):
            raise BadTask(f'this is {row!r:.60}. Make each task an object such as {{"prompt": "..."}}.')
        row = {"prompt": row} if isinstance(row, str) else row
        task, settings = TableRow(row) if type(row) is TableRow else dict(row), self._settings
        if self._is_first:
            self._is_first = False
            self._warn_of_system(task)
        for name, source in settings.columns.items():
            if source or name not in IMAGES:
                task[name] = self._mapped(row, name, source)
        prompt, last_word = self._prompt(task)
        if "answer" not in settings.columns and is_blank(dict.get(task, "answer")):
            answer = column(task, *ANSWERS)
            if answer is not None or last_word is not None:
                task["answer"] = last_word if answer is None else answer
        if settings.template is not None:
            prompt = self._templated(settings.template, prompt, task)
        if prompt is None and self._needs_prompt:
            raise BadTask(_no_prompt(task))
        prompt = self._illustrated(prompt, task, place)
        if prompt is not None:
            system = (task["system"] if "system" in settings.columns else None) or settings.system
            task["prompt"] = prompt if system is None else _with_system(system, prompt)
        return task

    def _illustrated(self, prompt: Any, task: Task, place: str) -> Any:
        """The prompt with its pictures, which also take the place of whatever they were read from."""
        columns, keys = self._settings.columns, keys_by_name(tuple(task))
        found = any(name in keys and not is_blank(task[keys[name]]) for name in IMAGES)
        if found and not columns.keys() & IMAGES and not self._sees():
            columns = {**columns, "images": ""}
        name, named = image_column(task, columns), [name for name in IMAGES if columns.get(name)]
        wanted = name is not None and (self._needs_prompt or named or surely_images(column(task, name)))
        pictures = read_column(task, name, place) if wanted else []
        for each in [name, *named] if name and pictures else ():
            put_back(task, each, pictures)
        if prompt is None or (isinstance(prompt, str) and not pictures):
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (seen := shown(messages, pictures, place)) is not messages:
            for key in {"messages", columns.get("prompt", "")} & task.keys():
                if isinstance(task[key], list) and list(map(id, task[key][: len(seen)])) == list(map(id, messages)):
                    task[key] = [*seen, *task[key][len(seen) :]]
        return seen

    def _warn_of_system(self, task: Task) -> None:
        for name in (
            ("system", "system_prompt") if self._needs_prompt and "system" not in self._settings.columns else ()
        ):
            if name not in self.wanted and column(task, name) is not None:
                log.warning(
                    "The column %s is not sent to the model. To send it, set data.columns.system = %r.", name, name
                )

    def _mapped(self, row: Mapping[str, Any], name: str, source: str) -> Any:
        if (value := column(row, source)) is None and not has_column(row, source):
            backwards = f" Write it the other way: data.columns.{source} = {name!r}." * has_column(row, name)
            names = _column_names(row, source)
            raise BadTask(
                f"data.columns.{name} is {source!r}, but the columns are {', '.join(names):.150}."
                + (suggestion(source, names) or backwards or " Name one of those.")
            )
        return value

    def _prompt(self, task: Task) -> tuple[Any, str | None]:
        """The prompt or None; and the reply that a whole conversation ends with, which is no part of its prompt."""
        keys, whole = keys_by_name(tuple(task)), False
        prompt = column(task, "prompt") if "prompt" in keys else None
        if prompt is None and "prompt" not in self._settings.columns:
            whole = "messages" in keys and (prompt := column(task, "messages")) is not None
            prompt = prompt if whole else self._question(task, keys)
        if isinstance(prompt, str):
            if not (opening := _LIKE_MESSAGES.match(prompt)):
                return prompt, None
            prompt = _messages(prompt, surely=whole or opening[1] in ("role", "content"))
            if isinstance(prompt, str):
                return prompt, None
        elif hasattr(prompt, "tolist"):  # pandas reads Parquet's lists as arrays
            prompt = as_json(prompt)
        if prompt is None:
            return None, None
        if not (isinstance(prompt, list | tuple) and prompt and all(map(is_message, prompt))):
            if not self._needs_prompt:
                return None, None
            raise BadTask(
                f'the prompt is {prompt!r:.60}. Make it text, or a list of messages, each with a "role" and "content".'
            )
        for role in (str(message["role"]) for message in prompt if message["role"] not in ROLES):
            # Most templates copy a role as it is. Models have roles of their own, so only a near miss is refused.
            if (meant := re.sub(r"\W", "", plain_name(role))) in ROLES:
                raise BadTask(f'a message has the role {role!r}. Write it as "{meant}".')
        for parts in (message["content"] for message in prompt if isinstance(message.get("content"), list)):
            others = {str(part["type"]) for part in parts if not (is_text_part(part) or is_image_part(part))}
            if self._needs_prompt and others:
                raise BadTask(
                    f"a message has a part of the type {min(others)}, which would be lost. Use only text and images."
                )
        if whole and prompt[1:] and prompt[-1]["role"] == "assistant":
            return prompt[:-1], text_of(prompt[-1])
        return prompt, None

    def _question(self, task: Task, keys: Mapping[str, Any]) -> Any:
        found = [name for name in QUESTIONS if name in keys and not is_blank(task[keys[name]])]
        if not found:
            return None
        question = task[keys[found[0]]]
        if found[1:] and any(task[keys[name]] != question for name in found[1:]):
            if not self._needs_prompt or (self._fields and "prompt" not in self._fields):
                return None
            raise BadTask(
                f"both {found[0]} and {found[1]} could be the prompt. Choose with data.columns.prompt, or join them "
                f'with data.template = "{{{found[1]}}} {{{found[0]}}}".'
            )
        if found == ["instruction"] and "input" not in self._fields and isinstance(more := column(task, "input"), str):
            return f"{question}\n\n{more}"
        return question

    def _templated(self, template: str, prompt: Any, task: Task) -> Any:
        """Of a conversation, only the last message of the user's is rewritten."""
        messages = prompt if isinstance(prompt, list | tuple) else []
        last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
        parts = [] if last is None else parts_of(messages[last].get("content"))
        marked = [_PICTURE if is_image_part(part) else part for part in parts]
        asked = prompt if last is None else text_of({"content": marked})

        def fill(match: re.Match[str]) -> str:
            if (name := match["name"]) is None:
                return match[0] if match["literal"] is None else f"{{{match['literal']}}}"
            if name == "prompt" and not isinstance(asked, str):
                raise BadTask(_no_prompt(task))
            value = asked if name == "prompt" else column(task, name)
            if value is None and not has_column(task, name):
                names = _column_names(task, name)
                raise BadTask(
                    f"data.template has {{{name}}}, but the columns are {', '.join(names):.150}."
                    f"{suggestion(name, names)} For the braces themselves, write {{{{{name}}}}}."
                )
            return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)

        if not self._fields:
            raise BadTask("data.template names no column, so every task would be the same. Put {prompt} in it.")
        text: Any = _FIELD.sub(fill, template)
        if images := list(filter(is_image_part, parts)):  # where they were; or first, if {prompt} is not there once
            first, *others = text.split(_PICTURE)
            in_place = [first, *(each for pair in zip(images, others, strict=False) for each in pair)]
            text = in_place if len(others) == len(images) else [*images, text.replace(_PICTURE, "")]
        return text if last is None else [*messages[:last], {**messages[last], "content": text}, *messages[last + 1 :]]


def _with_system(system: str, prompt: Any) -> list[Message]:
    messages = as_conversation(prompt)
    return messages if messages[0]["role"] == "system" else [{"role": "system", "content": system}, *messages]


def _messages(text: str, surely: bool) -> Any:
    """Unless it is surely meant as messages, text that holds other data stays text."""
    try:
        value = parsed(text)
    except ValueError as error:
        if surely:
            raise BadTask(f"the messages are not valid JSON ({error}). Mend them.") from None
        return text
    first = value[0] if isinstance(value[0], dict) else {}
    return value if surely or is_message(first) or {"from", "value"} <= first.keys() else text


def _column_names(row: Mapping[str, Any], sought: str) -> list[str]:
    """With those inside the object that was reached into."""
    inner = column(row, outer := sought.partition(".")[0])
    return [*map(str, row), *(f"{outer}.{name}" for name in (inner if isinstance(inner, Mapping) else ()))]


def _no_prompt(task: Task) -> str:
    others = {plain_name(key): str(key) for key in task if plain_name(key) not in PROMPTS}
    near = [other for name in PROMPTS for other in difflib.get_close_matches(name, others, n=1, cutoff=0.75)]
    fix = f'Rename "{others[near[0]]}" to "prompt"' if near else 'Give it a "prompt" with text or messages'
    fields = ", ".join(others.values()) or "none"
    blank = "".join(f"its {key} is blank; " for key in task if plain_name(key) in PROMPTS and is_blank(task[key]))
    return (
        f"this row has no prompt ({blank}its other fields: {fields:.150}). {fix}, "
        "or name the column in data.columns.prompt."
    )
