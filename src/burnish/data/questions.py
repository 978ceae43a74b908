"""This module builds a question's text from the columns over which a data set has spread it, or from data.template."""

import builtins
import difflib
import re
import string
from collections.abc import Collection, Mapping
from typing import Any

from burnish.core.errors import BadTask, suggestion
from burnish.core.messages import is_image_part, parts_of
from burnish.core.plain import as_json
from burnish.core.records import text_of
from burnish.data.names import (
    OTHER_ANSWERS,
    PROMPTS,
    QUESTIONS,
    Cells,
    as_data,
    column,
    column_names,
    has_column,
    is_blank,
    keys_by_name,
    option_columns,
    plain_name,
    to_ignore,
)

OTHER_QUESTIONS = ("query", "question_content", "input")  # These are taken only if a row has none of the usual names.
_LETTERS = string.ascii_uppercase
_LETTERED = re.compile(r"\s*\(?A\s*[).:]")
_CALLED = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\s*\(")
_PICTURE = "\ufffc"  # This stands for an image while the text around it goes through the template.
# Braces after a LaTeX command are its own: \boxed{answer} must not give the answer away.
_FIELD = re.compile(r"\{\{(?P<literal>[^{}]*)\}\}|\\(?![nt]\{)[a-zA-Z]+\{[^{}]*\}|\{(?P<name>[^\W\d][\w .-]*)\}")


class Questions:
    """A Questions joins a row's question with its context, choices and starter code.

    It adds no column that data.template names in `fields`, and only Alpaca's `input` to the row of an environment.
    """

    def __init__(self, cells: Cells, fields: Collection[str], needs_prompt: bool) -> None:
        self._cells, self._fields, self._needs_prompt = cells, set(map(plain_name, fields)), needs_prompt
        self._wanted = needs_prompt and (not fields or "prompt" in fields)  # The question will be shown.

    def find(self, row: Mapping[str, Any]) -> Any:
        """Return the question of a row that has no `prompt`, with all that belongs to it, or None."""
        keys = keys_by_name(tuple(row))
        found = [name for name in QUESTIONS if name in keys and not is_blank(row[keys[name]])]
        if not found and self._needs_prompt:
            others = (*OTHER_QUESTIONS, "text") if "test_list" in keys else OTHER_QUESTIONS  # MBPP uses `text`.
            found = [name for name in others if name in keys and name not in self._cells.columns.values()]
            found = [name for name in found if isinstance(row[keys[name]], str) and row[keys[name]].strip()][:1]
        if not found:
            return None
        question = row[keys[found[0]]]
        if found[1:] and any(row[keys[name]] != question for name in found[1:]):
            if not self._wanted:
                return None
            raise BadTask(
                f"both {found[0]} and {found[1]} could be the prompt. Choose with data.columns.prompt, or join them "
                f'with data.template = "{{{found[1]}}} {{{found[0]}}}".'
            )
        if not isinstance(question, str):
            return question
        if not self._needs_prompt:
            more = self._cell(row, "input") if found == ["instruction"] else None
            return f"{question}\n\n{more}" if isinstance(more, str) else question
        return self.whole(row, question, is_instruction=found == ["instruction"]) if self._wanted else question

    def whole(
        self, row: Mapping[str, Any], question: str, is_instruction: bool = False, is_prompt: bool = False
    ) -> str:
        """Return a question with what the row's other columns add to it. A `prompt` column gets fewer of them."""
        present, named = self._cells.present(row), self._cells.columns
        if present.keys() <= {"prompt", "answer"} and not option_columns(tuple(row)):  # as most rows are
            return question
        context = self._text(row, "context") if "context" in named or not is_prompt else ""
        more = self._text(row, "input") if "input" in named or is_instruction else ""
        context = "" if context.strip() in question else context
        asked = (question, context, more) if is_instruction else (context, question, more)
        return self._with_code(row, "\n\n".join(filter(None, (*asked, self._choices(row, question, is_prompt)))))

    def _with_code(self, row: Mapping[str, Any], question: str) -> str:
        """Add what a program must know to pass its tests: its starter code, or a test that names its function."""
        if (starter := self._text(row, "starter_code").rstrip()).strip() not in question:
            question += f"\n\nUse this starter code:\n```python\n{starter}\n```"
        tests = as_json(as_data(self._cell(row, "test_list")))
        if isinstance(tests, list) and tests and isinstance(tests[0], str):
            called = set(_CALLED.findall(tests[0])) - {"assert", "not", *dir(builtins)}
            if any(not re.search(rf"\b{name}\s*\(", question) for name in called):
                question += f"\n\nYour code should pass this test:\n{tests[0].strip()}"
        return question

    def _cell(self, row: Mapping[str, Any], name: str) -> Any:
        sources = self._cells.present(row).get(name, ())
        templated = any(field.partition(".")[0] in (name, *map(plain_name, sources)) for field in self._fields)
        return None if templated or not sources else self._cells.get(row, name)

    def _text(self, row: Mapping[str, Any], name: str) -> str:
        value = as_json(self._cell(row, name))
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return "\n\n".join(value)
        if isinstance(value, list | dict):
            raise BadTask(f"its {name} is {value!r:.60}, not text. Show it by data.template. {to_ignore(name)}")
        return "" if value is None else str(value)

    def _choices(self, row: Mapping[str, Any], question: str, is_prompt: bool) -> str:
        """Return a line for each choice, under its letter, unless the question already lists them."""
        given, keys = as_json(as_data(self._cell(row, "choices"))), option_columns(tuple(row))
        turned_off = self._cells.columns.get("choices") == ""
        if given is None and keys and not turned_off and self._fields.isdisjoint(map(plain_name, keys)):
            # Columns called a, b and c may as well be a formula's numbers. The answer shows which they are.
            answer = str(self._cells.get(row, "answer") or column(row, *OTHER_ANSWERS)).strip("() ").upper()
            if len(plain_name(keys[0])) > 1 or answer in list(_LETTERS[: len(keys)]):
                given = [None if is_blank(row[key]) else row[key] for key in keys]
        if given is None:
            return ""
        if isinstance(given, dict) and {"text", "label"} <= given.keys():  # ARC and CommonsenseQA have this form.
            given = dict(zip(given["label"], given["text"], strict=False))
        elif isinstance(given, list) and len(given) <= len(_LETTERS):
            given = dict(zip(_LETTERS, given, strict=False))
        if isinstance(given, str):
            return "" if given.strip() in question else given
        if not isinstance(given, dict) or any(isinstance(text, list | dict) for text in given.values()):
            raise BadTask(f"its choices are {given!r:.60}. Make them a list of texts. {to_ignore('choices')}")
        texts = {label: str(text) for label, text in given.items() if text is not None}
        lettered = bool(texts) and _LETTERED.match(next(iter(texts.values())))
        lines = [text if lettered else f"{label}. {text}" for label, text in texts.items()]
        patterns = (rf"\b{re.escape(label)}\W{{1,3}}{re.escape(text)}" for label, text in texts.items())
        # A `prompt` may list the choices in some way of its own.
        is_listed = (lettered or is_prompt) and all(text in question for text in texts.values())
        if is_listed or (not lettered and all(re.search(pattern, question) for pattern in patterns)):
            return ""
        return "\n".join(lines)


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
        if isinstance(value, list):
            return "\n".join(map(str, value))
        return "" if value is None else str(value)

    text: Any = _FIELD.sub(fill, template)
    if not named:
        raise BadTask("data.template names no column, so every task would be the same. Put {prompt} in it.")
    if images := list(filter(is_image_part, parts)):  # They go first unless {prompt} is there exactly once.
        first, *others = text.split(_PICTURE)
        in_place = [first, *(each for pair in zip(images, others, strict=False) for each in pair)]
        text = in_place if len(others) == len(images) else [*images, text.replace(_PICTURE, "")]
    return text if last is None else [*messages[:last], {**messages[last], "content": text}, *messages[last + 1 :]]


def no_prompt(row: Mapping[str, Any]) -> str:
    """Return the message for a row that has no prompt, which names the column that may be meant as one."""
    others = {plain_name(key): str(key) for key in row if plain_name(key) not in PROMPTS}
    near = [other for name in PROMPTS for other in difflib.get_close_matches(name, others, n=1, cutoff=0.75)]
    fix = f'Rename "{others[near[0]]}" to "prompt"' if near else 'Give it a "prompt" with text or messages'
    fields = ", ".join(others.values()) or "none"
    blank = "".join(f"its {key} is blank; " for key in row if plain_name(key) in PROMPTS and is_blank(row[key]))
    cause = f"this row has no prompt ({blank}its other fields: {fields:.150})"
    return f"{cause}. {fix}, or name the column in data.columns.prompt."
