"""This module turns a row into a supervised example: a `prompt`, and a `completion` or a `chosen` and `rejected` one.

The prompt is the one that reinforcement learning would make of the row. What follows it is always a list of messages,
and only those messages are trained on. A row of plain text has no messages in its prompt, and one in its completion.
"""

import math
import re
from collections.abc import Mapping
from numbers import Real
from os.path import commonprefix
from typing import Any

from burnish.core.errors import BadTask, UnwantedRow
from burnish.core.records import Message, ReadTask, RowKind, Task, is_begun, shared_length, text_of
from burnish.data.columns import SWITCHES, Prompt, Shaper, with_begun_reply
from burnish.data.dialogue import as_messages, is_taught, says_something
from burnish.data.images import IMAGES, Sees, image_keys, shown
from burnish.data.names import (
    USUAL,
    PaddedRow,
    as_data,
    as_flag,
    column,
    has_column,
    is_blank,
    named_cell,
    plain_name,
    to_ignore,
)
from burnish.data.settings import DataSettings

REPLIES = ("response", "output", "answer", "solution")
_READ = ("messages", "completion", "chosen", "rejected", "system", "history", "tools", "template_kwargs", *SWITCHES)
_OF_A_CONVERSATION = ("system", "history", "tools", "reasoning", "chosen", "rejected", "audio", "video")
_KNOWN = {source for name in _READ for source in USUAL[name]}
_LABELS = dict.fromkeys(("+1", "yes", "y", "t", "good", "desirable"), True)
_LABELS |= dict.fromkeys(("-1", "-1.0", "no", "n", "f", "bad", "undesirable"), False)
# Other trainers have their users write an end token after each reply. It is removed, since the model's own is added.
_END_OF_REPLY = re.compile(
    r"(?:<\|(?:im_end|endoftext|eot_id|end|end_of_text)\|>|<eos>|<end_of_turn>|<\uff5cend\u2581of\u2581sentence\uff5c>)\s*\Z"
)


def reply_fields(rows: RowKind) -> tuple[str, ...]:
    """Return the fields of an example that follow its prompt."""
    return ("chosen", "rejected") if rows == "pair" else ("completion",)


class ExampleShaper:
    """An ExampleShaper turns rows into demonstrations, preference pairs or labelled replies.

    With `margins`, a pair also gets the `margin` by which its chosen reply should win.
    """

    def __init__(self, settings: DataSettings, rows: RowKind, sees: Sees = lambda: True, margins: bool = False) -> None:
        self._columns, self._rows, self._margins = settings.columns, rows, margins
        self._framed = bool(settings.system or settings.template)
        self._shaper = Shaper(settings, needs_prompt=True, sees=sees)
        self._cell = self._shaper.cells.get
        self._taken = {*_KNOWN, *IMAGES, "transcript", *map(plain_name, settings.columns.values())}
        self.wanted = self._shaper.wanted | {*_KNOWN, *REPLIES, *(["text"] if rows == "demonstration" else [])}

    def __call__(self, row: Any, place: str = "") -> Task:
        if isinstance(row, str) and self._rows == "demonstration":
            if not self._columns.get("text"):
                raise BadTask(
                    f'this is {row!r:.60}. Make each row an object such as {{"prompt": "...", "completion": "..."}}, '
                    'or to learn the text itself set data.columns.text = "text".'
                )
            row = {self._columns["text"]: row}
        if not isinstance(row, Mapping):
            fields = '"chosen": "...", "rejected": "..."' if self._rows == "pair" else '"completion": "..."'
            raise BadTask(f'this is {row!r:.60}. Make each row an object such as {{"prompt": "...", {fields}}}.')
        if self._rows == "demonstration" and self._is_plain_text(row):
            return self._plain_text(row)
        example = self._pair(row, place) if self._rows == "pair" else self._demonstration(row, place)
        self._check_flags(row, example)
        if self._rows == "labelled":
            example["label"] = self._label(row)
        if self._margins:
            example["margin"] = self._margin(row)
        example["prompt"] = self._shaper.with_history(row, example["prompt"])
        others = {key: value for key, value in row.items() if plain_name(key) not in self._taken}
        return ReadTask(others | example | self._shaper.frame(row))

    def _is_plain_text(self, row: Mapping[str, Any]) -> bool:
        """Return whether data.columns names a text, or else whether the row has one, and no prompt or reply."""
        if "text" in self._columns:
            return bool(self._columns["text"])
        if self._framed or not has_column(row, "text"):
            return False
        return self._shaper.asked(row)[0] is None and is_blank(self._completion(row))

    def _plain_text(self, row: Mapping[str, Any]) -> Task:
        source = self._columns.get("text", "text")
        if is_blank(text := named_cell(row, "text", source)):
            raise UnwantedRow("its text is blank.")
        if not isinstance(text, str | int | float):
            raise BadTask(f"its text is {text!r:.60}. Make it a string, or name its column in data.columns.messages.")
        if self._framed:
            raise BadTask("it is plain text, which has no prompt for data.system or data.template. Remove those.")
        unused = [name for name in _OF_A_CONVERSATION if self._cell(row, name) is not None]
        if self._columns.get("images") != "" and any(not is_blank(row[key]) for key in image_keys(tuple(row))):
            unused.append("images")
        if unused and "text" not in self._columns:  # Naming the column says that the text is all there is to learn.
            fix = 'Give it a "prompt" and a "completion", or to train on the text alone set data.columns.text = "text"'
            raise BadTask(f"it is plain text, which has no place for its {unused[0]}. {fix}.")
        example = {"prompt": [], "completion": [{"role": "assistant", "content": str(text)}]}
        self._check_flags(row, example)
        others = {key: value for key, value in row.items() if plain_name(key) not in {*self._taken, "text"}}
        return ReadTask(others | example)

    def _label(self, row: Mapping[str, Any]) -> bool:
        cell = self._cell(row, "label")
        if (label := _as_label(cell)) is None:
            cause = "this row has no label" if cell is None else f"its label is {cell!r:.20}"
            fix = "Make it true for a desirable reply and false for an undesirable one"
            raise BadTask(f"{cause}. {fix}, or name the column in data.columns.label.")
        return label

    def _margin(self, row: Mapping[str, Any]) -> float:
        source = self._columns.get("margin", "margin" if has_column(row, "margin") else "")
        margin = as_data(named_cell(row, "margin", source), scalars=True) if source else None
        if margin is not None and not (isinstance(margin, Real) and math.isfinite(margin)):
            raise BadTask(f"its margin is {margin!r:.20}. Make it a number. {to_ignore('margin')}")
        return float(margin or 0)

    def _demonstration(self, row: Mapping[str, Any], place: str) -> Task:
        only_prompt = self._columns.get("prompt") and "messages" not in self._columns
        whole = None if only_prompt else self._shaper.conversation(row)
        asked = whole or self._shaper.asked(row)[0]
        replied = isinstance(asked, list) and asked[-1]["role"] == "assistant" and not is_begun(asked[-1])
        # A conversation that ends with a reply is whole, unless it is a `prompt` and has a `completion` to go on with.
        if replied and whole:
            given = None
        elif replied:
            given = self._cell(row, "completion")
        else:
            given = self._completion(row)
        if self._rows == "labelled" and is_blank(given) and self._cell(row, "rejected") is not None:
            fix = (
                'Make a row of each reply, with a "completion" and a "label", or choose a method for pairs, such as dpo'
            )
            raise BadTask(f"this row is a pair. {fix}.")
        if replied and whole and (other := self._other_reply(row)) is not None:
            last, other = ("".join(str(each).split()) for each in (text_of(whole[-1]), other))
            if other not in last and last not in other:
                raise BadTask(
                    "its messages end with one reply, and a column has another. Remove one, or to train on the "
                    'messages set data.columns.completion = "".'
                )
        prompt = self._completed(row, asked, place)
        if isinstance(asked, list) and is_blank(given) and isinstance(prompt, list):
            taught = [at for at, message in enumerate(prompt) if at and is_taught(message)] or [len(prompt)]
            first = taught[-1 if self._rows == "labelled" else 0]  # A label judges only the last reply.
            prompt, completion = prompt[:first], prompt[first:]
        else:
            completion = self._written_reply(row, given, prompt, place)
            prompt = with_begun_reply(prompt[:-1] if replied and [prompt[-1]] == completion else prompt)
        if not any(is_taught(message) and says_something(message) for message in completion):
            raise BadTask("this conversation has no assistant turn to learn from. Add one that is not blank.")
        return {"prompt": prompt, "completion": completion}

    def _other_reply(self, row: Mapping[str, Any]) -> str | None:
        named = "completion" in self._columns
        reply = self._cell(row, "completion") if named else column(row, "completion", "response", "output")
        return reply if isinstance(reply, str) and not as_messages(reply, "completion") else None

    def _written_reply(self, row: Mapping[str, Any], given: Any, prompt: Prompt, place: str) -> list[Message]:
        if is_blank(given):
            raise BadTask(
                f"this row has no assistant turn (its fields: {', '.join(map(str, row)):.150}). Give it a "
                '"completion" that is not blank, or name the column in data.columns.completion.'
            )
        completion = list(shown(_side(row, given, "completion"), (), place))
        if (role := completion[0]["role"]) in ("system", "user"):
            fix = "If it is the whole conversation, name its column in data.columns.messages"
            raise BadTask(f"its completion begins with a {role} message. {fix}.")
        reasoning = self._cell(row, "reasoning")
        if isinstance(reasoning, str) and reasoning.strip() not in text_of(completion[0]):
            completion[0] = {"reasoning_content": reasoning} | completion[0]
        has_other = "prompt" not in self._columns and has_column(row, "prompt") and has_column(row, "instruction")
        if has_other and isinstance(prompt, str) and prompt.rstrip().endswith(text_of(completion[0]).strip()):
            raise BadTask('its prompt ends with its reply. To ask the instruction, set data.columns.prompt = "".')
        return completion

    def _pair(self, row: Mapping[str, Any], place: str) -> Task:
        given = {name: self._cell(row, name) for name in ("chosen", "rejected")}
        if given["chosen"] is None and given["rejected"] is not None and (whole := self._shaper.conversation(row)):
            is_whole = _side(row, given["rejected"], "rejected")[0]["role"] != "assistant"
            if whole[-1]["role"] == "assistant":  # ms-swift keeps the chosen side in `messages`.
                given["chosen"] = whole if is_whole else whole[-1:]
        if name := next((name for name, value in given.items() if is_blank(value)), ""):
            raise BadTask(
                f'this row has no {name} reply (its fields: {", ".join(map(str, row)):.150}). Give it a "{name}" '
                f"that is not blank, or name the column in data.columns.{name}."
            )
        chosen, rejected = (_side(row, value, name) for name, value in given.items())
        if chosen == rejected:
            raise BadTask("its chosen and rejected replies are equal, so it says nothing. Remove the row.")
        asked: Prompt | None
        if chosen[0]["role"] != "assistant":  # Each side is the whole conversation.
            shared = shared_length(chosen, rejected)
            asked, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            asked = self._before(row, chosen, rejected)
        if asked == [] or not all(side and is_taught(side[0]) for side in (chosen, rejected)):
            fix = "Give both the same messages up to the assistant's turns that are compared"
            raise BadTask(f"its chosen and rejected conversations do not part at a reply. {fix}.")
        if asked is None and not self._asks(row) and (transcript := as_transcript(*given.values())):
            return transcript
        prompt = self._completed(row, asked, place)
        sides = {"chosen": shown(chosen, (), place), "rejected": shown(rejected, (), place)}
        if not isinstance(asked, list) or is_begun(asked[-1]):
            prompt = with_begun_reply(prompt)
        return {"prompt": prompt, **sides}

    def _before(self, row: Mapping[str, Any], *sides: list[Message]) -> Prompt | None:
        """Return the prompt that both sides answer. If the row's conversation ends with a side, that end is dropped."""
        asked, whole = self._shaper.asked(row)
        if not isinstance(asked, list) or asked[-1]["role"] != "assistant":
            return asked
        for side in sides:
            if list(map(_gist, asked[-len(side) :])) == list(map(_gist, side)):
                return asked[: -len(side)]
        if whole and not is_begun(asked[-1]):
            fix = "End them with the turn that both answer"
            raise BadTask(f"its messages end with a reply that is neither the chosen nor the rejected one. {fix}.")
        return with_begun_reply(asked)

    def _completed(self, row: Mapping[str, Any], asked: Prompt | None, place: str) -> Prompt:
        prompt = self._shaper.completed(row, self._shaper.mapped(row), asked, place)
        assert prompt is not None
        return prompt

    def _asks(self, row: Mapping[str, Any]) -> bool:
        """Return whether the row or the settings have, or may have, some part of a prompt."""
        names = self._shaper.wanted - {*USUAL["answer"]} | {*USUAL["system"], "history"}
        sides = {*USUAL["chosen"], *USUAL["rejected"], *map(plain_name, self._columns.values())}
        others = (value for key, value in row.items() if plain_name(key) not in sides)
        may_ask = any(isinstance(cell, list) or (isinstance(cell, str) and len(cell.split()) > 2) for cell in others)
        return self._framed or may_ask or any(has_column(row, name) for name in names)

    def _completion(self, row: Mapping[str, Any]) -> Any:
        if "completion" in self._shaper.cells.present(row):
            return self._cell(row, "completion")
        if self._columns.get("answer"):
            return column(row, self._columns["answer"])
        found = {name: value for name in REPLIES if (value := column(row, name)) is not None}
        if len(set(map(str, found.values()))) > 1:
            first, second, *_ = found
            raise BadTask(f"both {first} and {second} could be the completion. Choose with data.columns.completion.")
        return next(iter(found.values()), None)

    def _check_flags(self, row: Mapping[str, Any], example: Task) -> None:
        """Leave out a row whose flags say not to train on it. A `label` that may instead be a class is refused."""
        if (weight := self._cell(row, "weight")) is not None and not as_flag(weight):
            if as_flag(weight) is None:
                raise BadTask(f"its weight is {weight!r:.20}, but rows count alike. Use 1 or 0. {to_ignore('weight')}")
            raise UnwantedRow("its weight is 0.")
        if as_flag(self._cell(row, "train")) is False:
            raise UnwantedRow("it is marked as not to be trained.")
        if self._cell(row, "loss_mask") is not None:
            raise BadTask(f"it has a mask of tokens, but only whole turns can be marked. {to_ignore('loss_mask')}")
        if self._rows == "demonstration" and _as_label(label := self._cell(row, "label")) is False:
            reply = text_of(example["completion"][-1]).strip(" .\n").lower()
            if "label" not in self._columns and (str(label).strip().lower() != "false" or reply in ("no", "false")):
                raise BadTask(
                    f"its label is {label}, which may be a class, or mark its reply as bad. To leave such rows out, "
                    'set data.columns.label to that column\'s name. To train on them, set it to "".'
                )
            raise UnwantedRow("its label marks the reply as bad.")


def _as_label(cell: Any) -> bool | None:
    """Return whether a label calls a reply desirable, or None if it says neither."""
    return _LABELS.get(str(cell).strip().lower(), as_flag(cell))


def _side(row: Mapping[str, Any], value: Any, what: str) -> list[Message]:
    """Return a completion, or one side of a pair, as messages."""
    if not isinstance(value, str | int | float | list | tuple | Mapping) and not hasattr(value, "tolist"):
        raise BadTask(f"its {what} is {value!r:.60}. Make it text, or a list of messages.")
    messages = as_messages(value, what, padded=isinstance(row, PaddedRow))
    if messages is not None:
        return messages or [{"role": "assistant", "content": ""}]
    text = _END_OF_REPLY.sub("", str(value))
    return [{"role": "assistant", "content": text if "<s>" in text else text.removesuffix("</s>")}]


def _gist(message: Message) -> tuple[Any, ...]:
    return message["role"], text_of(message).strip(), [call["function"] for call in message.get("tool_calls", ())]


def as_transcript(chosen: Any, rejected: Any) -> Task | None:
    """Split two texts that begin alike, between words, into a prompt and two replies that get no chat template."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return None
    shared = re.match(r"(?s)(.*\S)\s", commonprefix([chosen + " ", rejected + " "]))  # noqa: RUF071
    if shared is None:
        return None
    sides = {"chosen": chosen, "rejected": rejected}
    replies = {name: [{"role": "assistant", "content": text[shared.end(1) :]}] for name, text in sides.items()}
    return {"prompt": shared[1], **replies, "transcript": True}
