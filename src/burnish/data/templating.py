"""data.template, which makes the user's message from a row's columns."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from burnish.core.errors import BadTask, suggestion
from burnish.core.messages import is_image_part, parts_of
from burnish.core.records import text_of
from burnish.data.cells import column_names
from burnish.data.names import PROMPTS, column, has_column, is_blank, plain_name

_PICTURE = "\ufffc"  # It stands for one while the text round it goes through the template.
# Braces after a LaTeX command are its own: \boxed{answer} must not give the answer away.
_FIELD = re.compile(r"\{\{(?P<literal>[^{}]*)\}\}|\\(?![nt]\{)[a-zA-Z]+\{[^{}]*\}|\{(?P<name>[^\W\d][\w .-]*)\}")


def fields_of(template: str | None) -> list[str]:
    """Return the columns that a template names."""
    return [match["name"] for match in _FIELD.finditer(template or "") if match["name"]]


def templated(template: str, prompt: Any, row: Mapping[str, Any]) -> Any:
    """Return a prompt as the template writes it. Of a conversation, only the user's last message is rewritten."""
    messages = prompt if isinstance(prompt, list | tuple) else []
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    parts = [] if last is None else parts_of(messages[last].get("content"))
    marked = [_PICTURE if is_image_part(part) else part for part in parts]
    asked = prompt if last is None else text_of({"content": marked})
    named = []

    def fill(match: re.Match[str]) -> str:
        if (name := match["name"]) is None:
            return match[0] if match["literal"] is None else f"{{{match['literal']}}}"
        named.append(name)
        if name == "prompt" and not isinstance(asked, str):
            raise BadTask(no_prompt(row))
        value = asked if name == "prompt" else column(row, name)
        if value is None and not has_column(row, name):
            names = column_names(row, name)
            raise BadTask(
                f"data.template has {{{name}}}, but the columns are {', '.join(names):.150}."
                f"{suggestion(name, names)} For the braces themselves, write {{{{{name}}}}}."
            )
        return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)

    text: Any = _FIELD.sub(fill, template)
    if not named:
        raise BadTask("data.template names no column, so every task would be the same. Put {prompt} in it.")
    if images := list(filter(is_image_part, parts)):  # where they were; or first, if {prompt} is not there once
        first, *others = text.split(_PICTURE)
        in_place = [first, *(each for pair in zip(images, others, strict=False) for each in pair)]
        text = in_place if len(others) == len(images) else [*images, text.replace(_PICTURE, "")]
    return text if last is None else [*messages[:last], {**messages[last], "content": text}, *messages[last + 1 :]]


def no_prompt(row: Mapping[str, Any]) -> str:
    """Say that a row has no prompt, and which of its columns may be meant as one."""
    others = {plain_name(key): str(key) for key in row if plain_name(key) not in PROMPTS}
    near = [other for name in PROMPTS for other in difflib.get_close_matches(name, others, n=1, cutoff=0.75)]
    fix = f'Rename "{others[near[0]]}" to "prompt"' if near else 'Give it a "prompt" with text or messages'
    fields = ", ".join(others.values()) or "none"
    blank = "".join(f"its {key} is blank; " for key in row if plain_name(key) in PROMPTS and is_blank(row[key]))
    return (
        f"this row has no prompt ({blank}its other fields: {fields:.150}). {fix}, "
        "or name the column in data.columns.prompt."
    )
