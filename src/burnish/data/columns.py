"""This module turns a row into a task: its columns, a `prompt` and an `answer`. Every method gets the same prompt."""

import builtins
import difflib
import functools
import re
import string
from collections.abc import Collection, Mapping
from typing import Any

from burnish.core.errors import BadTask, suggestion
from burnish.core.messages import is_image_part, parts_of, pictures_in
from burnish.core.plain import as_json
from burnish.core.records import Message, ReadPrompt, ReadTask, Schema, as_conversation, is_begun, text_of
from burnish.data import names
from burnish.data.dialogue import as_messages, as_tools, is_turn
from burnish.data.images import Sees, image_keys, read_pictures, shown, why_unshown
from burnish.data.names import Cells, PaddedRow, TableRow, as_data, column, has_column, is_blank, plain_name, to_ignore
from burnish.data.settings import DataSettings

Prompt = str | list[Message]
SWITCHES = ("enable_thinking", "reasoning_effort")  # These variables of a chat template may have their own columns.
_MARKER = r"<\|\w+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_turn>|\[/?INST\]"
_TEMPLATED = re.compile(rf"(?s)\s*(?:<s>|<bos>)?\s*(?:{_MARKER}).*?(?:{_MARKER})")
_ENDS_TEMPLATED = re.compile(
    r"(?:<\uff5cAssistant\uff5c>|<\|assistant\|>|<\|im_start\|>assistant|assistant<\|end_header_id\|>|<start_of_turn>model)"
    r"\s*(?:<think>\s*)?\Z"
)
OTHER_QUESTIONS = ("query", "question_content", "input")  # These are taken only if a row has none of the usual names.
_LETTERS = string.ascii_uppercase
_LETTERED = re.compile(r"\s*\(?A\s*[).:]")
_CALLED = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\s*\(")
_PICTURE = "\ufffc"  # This stands for an image while the text around it goes through the template.
# Braces after a LaTeX command are its own: \boxed{answer} must not give the answer away.
_FIELD = re.compile(r"\{\{(?P<literal>[^{}]*)\}\}|\\(?![nt]\{)[a-zA-Z]+\{[^{}]*\}|\{(?P<name>[^\W\d][\w .-]*)\}")


class Shaper:
    """A Shaper turns rows into tasks for reinforcement learning.

    With `needs_prompt` off, the rows are an environment's, and only what data.columns names is added to a prompt.
    `has_tools` says whether the run has the setting `tools`.
    """

    def __init__(
        self, settings: DataSettings, needs_prompt: bool, sees: Sees = lambda: True, has_tools: bool = False
    ) -> None:
        self._settings, self._needs_prompt, self._sees, self._has_tools = settings, needs_prompt, sees, has_tools
        self.cells, fields = Cells(settings.columns), fields_of(settings.template)
        self._without_prompt = bool(fields) and "prompt" not in fields  # The template makes the question itself.
        self._questions = Questions(self.cells, fields, needs_prompt)
        usual = *names.PROMPTS, *names.USUAL["messages"][:3], "query", *names.ANSWERS
        self.wanted = frozenset(map(plain_name, (*usual, *filter(None, settings.columns.values()), *fields)))
        self._plain_key = functools.lru_cache(256)(self._find_plain_key)

    def __call__(self, row: Any, place: str = "") -> ReadTask:
        if not isinstance(row, dict | str | Mapping):
            raise BadTask(f'this is {row!r:.60}. Make each task an object such as {{"prompt": "..."}}.')
        row = {"prompt": row} if isinstance(row, str) else row
        task = self.mapped(row)
        key = self._plain_key(tuple(row))
        if key is not None and _is_plain_text(row[key]) and not is_blank(row["answer"]):
            task["prompt"] = row[key]
            return task
        asked, whole = self.asked(row)
        last_reply = None
        if whole and isinstance(asked, list) and asked[1:] and asked[-1]["role"] == "assistant":
            asked, last_reply = (asked, None) if is_begun(asked[-1]) else (asked[:-1], text_of(asked[-1]))
        if "answer" not in self._settings.columns and is_blank(dict.get(task, "answer")):
            found = (self.cells.get(row, "answer"), last_reply, column(row, *names.OTHER_ANSWERS))
            if (answer := next((each for each in found if each is not None), None)) is not None:
                task["answer"] = answer
        if (prompt := self.completed(row, task, asked, place)) is not None:
            task["prompt"] = self.with_history(row, with_begun_reply(prompt, self._needs_prompt))
        if not self.cells.present(row).keys() <= {"prompt", "answer"}:
            vars(task).update(self.frame(row))
        return task

    def _find_plain_key(self, keys: tuple[Any, ...]) -> Any:
        """Return the key of the question, if nothing else in such a row bears on its prompt, as in most rows."""
        settings, asking = self._settings, [key for key in keys if plain_name(key) in names.PROMPTS]
        is_set = settings.columns or settings.template or settings.system
        fields = self.cells.present(dict.fromkeys(keys)).keys()
        others = fields - {"prompt", "answer"} or names.option_columns(keys) or image_keys(keys)
        return None if is_set or others or len(asking) != 1 or "answer" not in keys else asking[0]

    def mapped(self, row: Mapping[str, Any]) -> ReadTask:
        """Return a copy of the row that also has each column of data.columns under its field's name."""
        task = TableRow(row) if type(row) is TableRow else ReadTask(row)
        for name, source in self._settings.columns.items():
            if source:
                task[name] = names.named_cell(row, name, source)
        return task

    def asked(self, row: Mapping[str, Any]) -> tuple[Prompt | None, bool]:
        """Return what the row asks, and whether that is a whole conversation, which may end with its reply."""
        present, named = self.cells.present(row), self._settings.columns
        if _is_finished(row):
            return row["prompt"], False
        try:
            prompt = self.cells.get(row, "prompt") if not named.get("messages") or "prompt" in named else None
            if prompt is None and not named.get("prompt"):
                if "messages" in present and (messages := self.conversation(row)):
                    return messages, True
                prompt = self._questions.find(row)
                if prompt is None and self._needs_prompt and "context" in present:  # HelpSteer keeps messages there.
                    turns = as_json(as_data(self.cells.get(row, "context")))
                    prompt = turns if isinstance(turns, list) and all(map(is_turn, turns)) else None
            elif isinstance(prompt, str) and self._needs_prompt:
                prompt = self._beside_columns(row, prompt)
            if isinstance(prompt, str) and "{" not in prompt[:20]:
                return prompt, False
            if prompt is None or isinstance(prompt, str | list | tuple) or hasattr(prompt, "tolist"):
                messages = as_messages(prompt, "prompt", padded=isinstance(row, PaddedRow))
                if messages or not isinstance(prompt, int | float):
                    return messages or (prompt if isinstance(prompt, str) else None), False
        except BadTask:
            if self._needs_prompt or isinstance(column(row, "prompt", "messages"), str):
                raise
        if not self._needs_prompt:
            return None, False
        raise BadTask(f'the prompt is {prompt!r:.60}. Make it text, or a list of messages with "role" and "content".')

    def conversation(self, row: Mapping[str, Any]) -> list[Message] | None:
        """Return the row's column of messages, if it has one."""
        is_sought = self._needs_prompt or "messages" in self._settings.columns
        cell = self.cells.get(row, "messages") if is_sought else column(row, "messages")
        if cell is None or _is_finished(row):
            return None
        return as_messages(cell, "conversation", True, isinstance(row, PaddedRow))

    def completed(self, row: Mapping[str, Any], task: ReadTask, asked: Prompt | None, place: str) -> Prompt | None:
        """Return the prompt: what `asked` found, after data.template, with the row's images and system prompt."""
        settings, present = self._settings, self.cells.present(row)
        prompt = asked
        if _is_finished(row):
            return prompt
        if settings.template is not None:
            prompt = templated(settings.template, prompt, task)
            if self._without_prompt and self._needs_prompt and isinstance(prompt, str):
                prompt = self._questions.whole(row, prompt, is_prompt=self.cells.get(row, "prompt") is not None)
        if self._needs_prompt:
            if prompt is None:
                raise BadTask(no_prompt(task))
            _check_wording(prompt)
            for name in ("audio", "video"):
                if name in present and self.cells.get(row, name) is not None:
                    raise BadTask(f"it has {name}, which no model can be shown here. {to_ignore(name)}")
        prompt = self._illustrated(prompt, task, place)
        own = self._system(row) if "system" in present else None
        if prompt is None or (own is None and settings.system is None):
            return prompt
        first, *others = messages = as_conversation(prompt)
        if first["role"] != "system":
            return [{"role": "system", "content": own or settings.system}, *messages]
        if own is None or own.strip() in text_of(first):
            return messages
        if text_of(first).strip():
            raise BadTask(f"it has a system message, and another system prompt in a column. {to_ignore('system')}")
        return [first | {"content": own}, *others]

    def with_history(self, row: Mapping[str, Any], prompt: Prompt) -> Prompt:
        """Put the earlier turns of a `history` column, as Alpaca has, before the question."""
        if (cell := self._cell(row, "history")) is None or _is_finished(row):
            return prompt
        pairs = as_json(as_data(cell, scalars=True)) or []
        if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            spoken = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
            turns = [{"role": role, "content": str(text)} for pair in spoken for role, text in pair]
        elif isinstance(pairs, list) and all(isinstance(each, dict) for each in pairs):
            turns = as_messages(pairs, "history", surely=True) or []
        else:
            fix = "Make it a list of [instruction, output], or use messages"
            raise BadTask(f"its history is {pairs!r:.60}. {fix}. {to_ignore('history')}")
        messages = as_conversation(prompt)
        start = int(messages[0]["role"] == "system")
        return [*messages[:start], *turns, *messages[start:]] if turns else prompt

    def frame(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row's `tools` and `template_kwargs`, where it has some."""
        tools: list[Schema] = as_tools(cell) if (cell := self._cell(row, "tools")) is not None else []
        if tools and self._has_tools:
            raise BadTask(
                "it has a column of tools, and the setting `tools` has others, which can be run. Remove the setting, "
                'or set data.columns.tools = "".'
            )
        options = as_data(self.cells.get(row, "template_kwargs"), scalars=True) or {}
        if not isinstance(options, Mapping) or "chat_template" in options:
            raise BadTask(f"its chat_template_kwargs are {options!r:.60}. Make them an object of template variables.")
        switches = {name: self._cell(row, name) for name in SWITCHES}
        switches["enable_thinking"] = names.as_flag(switches["enable_thinking"])
        given = (*switches.items(), *options.items())
        variables = {name: as_json(value) for name, value in given if value is not None}
        return {name: value for name, value in {"tools": tools, "template_kwargs": variables}.items() if value}

    def _cell(self, row: Mapping[str, Any], name: str) -> Any:
        return self.cells.get(row, name) if self._needs_prompt or name in self._settings.columns else None

    def _beside_columns(self, row: Mapping[str, Any], prompt: str) -> Any:
        """Return a column's text with what other columns add, or with the system message of its copy in `messages`."""
        source = plain_name(self._settings.columns.get("prompt", "prompt"))
        if source == "prompt" and "messages" in self.cells.present(row):
            opening = (self.conversation(row) or [])[:2]
            if opening[1:] and opening[0]["role"] == "system" and opening[1]["content"] == prompt:
                return opening
        if self._without_prompt or ("{" in prompt[:20] and as_messages(prompt, "prompt")):
            return prompt
        return self._questions.whole(row, prompt, is_instruction=source == "instruction", is_prompt=source == "prompt")

    def _system(self, row: Mapping[str, Any]) -> str | None:
        cell = as_json(self._cell(row, "system"))
        if isinstance(cell, dict):  # Gemini writes a system prompt as a message with no role.
            cell = cell.get("parts") or cell.get("content") or [cell]
        return None if is_blank(text := text_of({"content": cell})) else text

    def _illustrated(self, prompt: Prompt | None, task: ReadTask, place: str) -> Prompt | None:
        """Return the prompt with its images. They also replace the cells of `task` that they were read from."""
        columns = self._settings.columns
        if (cause := why_unshown(task, columns, self._sees)) and self._needs_prompt:
            raise BadTask(f'{cause}, or set data.columns.images = "".')
        pictures = [] if cause else read_pictures(task, columns, place, self._needs_prompt)
        if prompt is None or (isinstance(prompt, str) and not pictures):
            return prompt
        seen = list(shown(as_conversation(prompt), pictures, place))
        # The row's own copy of the conversation is stored with every episode, and its images may be no data at all.
        is_source = isinstance(prompt, list) and (columns.get("prompt") or self.cells.get(task, "prompt") is None)
        for key in {"messages", "conversations", columns.get("prompt", ""), columns.get("messages", "")} & task.keys():
            if is_source and pictures_in(seen) and isinstance(task[key], list):
                task[key] = shown(as_messages(task[key], "conversation") or [], pictures, place)
        return seen


def with_begun_reply(prompt: Prompt, surely: bool = True) -> Prompt:
    """Mark a prompt's final assistant message as a prefill. With `surely`, refuse one that cannot be continued."""
    if isinstance(prompt, str) or prompt[-1]["role"] != "assistant":
        return prompt
    *before, last = prompt
    if not before or last.keys() & {"tool_calls", "reasoning_content"} or not isinstance(last["content"], str):
        if not surely:
            return prompt
        raise BadTask(
            "its prompt ends with an assistant's turn that cannot be gone on with. End it with a message of the user's "
            "or a tool's, or with the plain text that begins the reply."
        )
    return [*before, {"role": "assistant", "content": last["content"], "prefix": True}] if last["content"] else before


def _is_finished(row: Mapping[str, Any]) -> bool:
    """Return whether a row was made from a task that a Trainer has read, so that its prompt is final."""
    return isinstance(row.get("prompt"), ReadPrompt)


def _is_plain_text(value: Any) -> bool:
    """Return whether a cell is text that is surely neither JSON messages nor the output of a chat template."""
    return type(value) is str and value[:1].isalnum() and "<" not in value[-60:]


def _check_wording(prompt: Prompt) -> None:
    """Refuse a prompt that is blank, or that is already written in a chat template."""
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt[:2]]
    if not isinstance(prompt, str) and all(is_blank(message["content"]) and len(message) == 2 for message in prompt):
        raise BadTask("its prompt has messages, but they are blank. Give it some text.")
    if any(isinstance(text, str) and (_TEMPLATED.match(text) or _ENDS_TEMPLATED.search(text[-60:])) for text in texts):
        raise BadTask(
            "its prompt is already written in a chat template, and would be wrapped in the model's a second time. Give "
            "the messages, or the user's text alone."
        )


class Questions:
    """A Questions joins a row's question with its context, choices and starter code.

    It adds no column that data.template names in `fields`, and only Alpaca's `input` to the row of an environment.
    """

    def __init__(self, cells: Cells, fields: Collection[str], needs_prompt: bool) -> None:
        self._cells, self._fields, self._needs_prompt = cells, set(map(plain_name, fields)), needs_prompt
        self._wanted = needs_prompt and (not fields or "prompt" in fields)  # The question will be shown.

    def find(self, row: Mapping[str, Any]) -> Any:
        """Return the question of a row that has no `prompt`, with all that belongs to it, or None."""
        keys = names.keys_by_name(tuple(row))
        found = [name for name in names.QUESTIONS if name in keys and not is_blank(row[keys[name]])]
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
        if present.keys() <= {"prompt", "answer"} and not names.option_columns(tuple(row)):  # as most rows are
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
        given, keys = as_json(as_data(self._cell(row, "choices"))), names.option_columns(tuple(row))
        turned_off = self._cells.columns.get("choices") == ""
        if given is None and keys and not turned_off and self._fields.isdisjoint(map(plain_name, keys)):
            # Columns called a, b and c may as well be a formula's numbers. The answer shows which they are.
            answer = str(self._cells.get(row, "answer") or column(row, *names.OTHER_ANSWERS)).strip("() ").upper()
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


def template_columns(template: str) -> list[str]:
    """Return the columns that a template names, each once."""
    return list(dict.fromkeys(match["name"] for match in _FIELD.finditer(template) if match["name"]))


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
            offered = names.column_names(row, name)
            raise BadTask(
                f"data.template has {{{name}}}, but the columns are {', '.join(offered):.150}."
                f"{suggestion(name, offered)} For the braces themselves, write {{{{{name}}}}}."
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
    others = {plain_name(key): str(key) for key in row if plain_name(key) not in names.PROMPTS}
    near = [other for name in names.PROMPTS for other in difflib.get_close_matches(name, others, n=1, cutoff=0.75)]
    fix = f'Rename "{others[near[0]]}" to "prompt"' if near else 'Give it a "prompt" with text or messages'
    fields = ", ".join(others.values()) or "none"
    blank = "".join(f"its {key} is blank; " for key in row if plain_name(key) in names.PROMPTS and is_blank(row[key]))
    cause = f"this row has no prompt ({blank}its other fields: {fields:.150})"
    return f"{cause}. {fix}, or name the column in data.columns.prompt."
