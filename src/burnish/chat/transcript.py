"""This module keeps the cost of a turn in a long conversation proportional to what is new in it.

A turn is a reply with the messages that follow it. An abridgement has the messages before the first reply, one earlier
turn of each kind, and the newest turn. A template is a program, which might count turns or look far back. So each shape
of abridgement is trusted only once it has given what the whole conversation gives, and one disagreement ends all trust.
"""

import ast
import hashlib
import json
import math
import string
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import jinja2

from burnish.chat.messages import normalised
from burnish.core.images import Picture
from burnish.core.messages import pictures_in
from burnish.core.plain import as_json
from burnish.core.records import Message, shared_length, text_of

_SORTED = json.JSONEncoder(sort_keys=True)
LARGEST_NUMBER = 8  # A template with a larger one may have a threshold that the checks of the first turns do not reach.
MOST_SHAPES = 2**16
_USUAL_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"}
# A template that tests for one of these words looks for a field of a message or a schema, and not for a text.
_FIELDS = _USUAL_FIELDS | {"function", "response", "text", "image", "image_url", "video", "type", "description"}
_FIELDS |= {"parameters", "tools", "reasoning", "thinking", "schema"}


@dataclass(frozen=True, eq=False)
class Transcript:
    """A Transcript holds messages both as given and in normal form, with a running hash of each prefix of the list.

    The hashes are of the very text that `messages.identity` hashes whole, since a request's seed depends on it.
    """

    messages: list[Message] = field(default_factory=list)
    _given: list[Any] = field(default_factory=list)
    _hashes: list[Any] = field(default_factory=lambda: [hashlib.blake2b(b'["[', digest_size=16)])

    def unchanged(self, messages: Sequence[Message]) -> int:
        """Return how many of these messages, from the first, are exactly those that this transcript was given."""
        return shared_length(self._given, messages)

    def normalised(self, messages: Sequence[Message]) -> list[Message]:
        """Return these messages in normal form. The unchanged ones are this transcript's own objects."""
        earlier = self.messages[: self.unchanged(messages)]
        return earlier + normalised(messages[len(earlier) :], earlier)

    def updated(self, messages: Sequence[Message], unchanged: int | None = None) -> "Transcript":
        """Return the transcript of these messages. Only those after the unchanged ones are copied and hashed."""
        kept = self.unchanged(messages) if unchanged is None else min(unchanged, len(messages))
        earlier, hashes = self.messages[:kept], self._hashes[: kept + 1]
        new = normalised(messages[kept:], earlier)
        for message in new:
            text = (", " if len(hashes) > 1 else "") + _SORTED.encode(as_json(message))
            hashes.append(hashes[-1].copy())
            hashes[-1].update(json.dumps(text)[1:-1].encode())
        return Transcript(earlier + new, self._given[:kept] + list(map(_snapshot, messages[kept:])), hashes)

    def identity(self, length: int | None = None) -> str:
        """Return the `identity` of the first `length` messages, or of all of them."""
        running = self._hashes[-1 if length is None else length].copy()
        running.update(b']"]')
        return running.hexdigest()


class _Exactly:
    """This wrapper equals a number only if the type matches too. Python itself takes 1, 1.0 and True for equal."""

    def __init__(self, number: float) -> None:
        self._number = number

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self._number) and other == self._number


def _snapshot(value: Any) -> Any:
    """Return a copy that is equal to a value for as long as that stays as it is. Texts are shared, not copied."""
    if value is None or isinstance(value, str | Picture):
        return value
    if isinstance(value, dict | Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_snapshot, value))
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    # Any other object could change unnoticed. NaN equals nothing, so its message is always read again.
    return _Exactly(value if isinstance(value, int | float) else math.nan)


@dataclass(frozen=True)
class Sample:
    """A Sample holds the first turn of some kind, and counts the turns of that kind."""

    messages: list[Message]
    count: int


@dataclass(eq=False)
class Outline:
    """An Outline holds what an abridgement keeps of the turns so far."""

    opening: list[Message]
    opening_kind: Hashable
    samples: dict[Hashable, Sample] = field(default_factory=dict)  # in the order in which each kind last came
    prompt: str | None = None  # of `messages`, once it has been rendered
    forms: dict[Hashable, list[str] | None] = field(default_factory=dict)  # what is written around a next turn's texts

    @property
    def messages(self) -> list[Message]:
        return self.opening + [message for sample in self.samples.values() for message in sample.messages]

    def after(self, kind: Hashable, turn: list[Message]) -> "Outline":
        samples = dict(self.samples)
        same_messages = next(reversed(samples), None) == kind
        sample = samples.pop(kind, Sample(turn, 0))
        samples[kind] = Sample(sample.messages, sample.count + 1)
        if same_messages:
            return Outline(self.opening, self.opening_kind, samples, self.prompt, self.forms)
        return Outline(self.opening, self.opening_kind, samples)


class Abridger:
    """An Abridger sorts turns into the kinds that a template could tell apart, and tracks the checked abridgements."""

    def __init__(self, template: str | Mapping[str, str] | None, options: Mapping[str, Any]) -> None:
        sources = template.values() if isinstance(template, Mapping) else [template or ""]
        lexed = (token for source in sources for token in jinja2.Environment().lex(source))
        tokens = [(kind, text) for _, kind, text in lexed if kind != "whitespace"]
        largest = max((ast.literal_eval(text) for kind, text in tokens if kind == "integer"), default=0)
        self._usable = largest <= LARGEST_NUMBER and not _has_number(options)
        self._early_turns = 2 * largest + 4  # Each of these is checked, which shows whatever the template counts.
        self._literals = {_unquoted(text) for kind, text in tokens if kind == "string"}
        self._sought = sorted(_sought(tokens))
        self._trusted: set[Hashable] = set()
        self._shortest = largest + 1
        words = " ".join(sorted(self._literals.difference(self._sought)))
        self.probe = f"zq7Probe{string.printable}é☃\r\n\n\n  {words}zq7"
        """A text that the template would alter if it altered any `plain` one, by escaping or replacing something."""
        self._has_plain_probe = not any(word in self.probe for word in self._sought)

    def usable(self, options: Mapping[str, Any]) -> bool:
        """Return whether a conversation with these variables of the template may be abridged."""
        return self._usable and not _has_number(options) and "chat_template" not in options

    def outline(self, messages: list[Message]) -> Outline:
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        opening = messages[: min(replies, default=len(messages))]
        outline = Outline(opening, self.kind(opening))
        for start, end in pairwise([*replies, len(messages)]):
            outline = outline.after(self.kind(messages[start:end]), messages[start:end])
        return outline

    def kind(self, messages: Sequence[Message]) -> Hashable:
        return tuple(map(self._message_kind, messages))

    def shape(self, outline: Outline, kind: Hashable) -> Hashable:
        """Return all that a check depends on, for a turn of this kind. It changes whenever the turns have doubled."""
        kinds = tuple((each, sample.count > 1) for each, sample in outline.samples.items())
        turns = sum(sample.count for sample in outline.samples.values())
        alike = outline.samples[kind].count if kind in outline.samples else 0
        counts = [count if count <= self._early_turns else -count.bit_length() for count in (turns, alike)]
        return outline.opening_kind, kinds, kind, *counts

    def plain(self, message: Message) -> bool:
        """Return whether a message is only a text, in which the template looks for nothing that the probe lacks."""
        text = message["content"]
        if len(message) > 2 or not (isinstance(text, str) and self._has_plain_probe):
            return False
        short = len(text := text.strip()) < self._shortest
        return not (short or text in self._literals or any(word in text for word in self._sought))

    def trusts(self, shape: Hashable) -> bool:
        return shape in self._trusted

    def checked(self, shape: Hashable, agreed: bool) -> None:
        """Note whether an abridgement of this shape gave what the whole conversation gives."""
        self._usable &= agreed
        if len(self._trusted) >= MOST_SHAPES:
            self._trusted.clear()
        self._trusted.add(shape)

    def _message_kind(self, message: Message) -> Hashable:
        text, others = text_of(message).strip(), sorted(message.keys() - _USUAL_FIELDS, key=str)
        return (
            frozenset(message),
            message["role"],
            len(message.get("tool_calls", ())),
            len(pictures_in([message])),
            text if text in self._literals else bool(text),
            tuple((word, text.startswith(word), text.endswith(word)) for word in self._sought if word in text),
            tuple(repr(message[name]) for name in others),
        )


def _sought(tokens: list[tuple[str, str]]) -> set[str]:
    """Return the texts that a template might look for in a message, such as /no_think."""
    sought = set()
    for at, (kind, quoted) in enumerate(tokens):
        if kind == "string":
            text, method = _unquoted(quoted), tokens[at - 2][1]
            tested = tokens[at + 1][1] in ("in", "not") or method in ("startswith", "endswith", "find", "count")
            marker = not text.isidentifier() and any(map(str.isalpha, text))
            tested |= tokens[at - 1][1] in ("==", "!=") and not text.isidentifier()
            if marker or (tested and text.strip() and text not in _FIELDS):
                sought.add(text)
    return sought


def _unquoted(literal: str) -> str:
    """Jinja reads a string's escapes in this way."""
    return literal[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape")


def _has_number(options: Mapping[str, Any]) -> bool:
    """Return whether any variable could be a threshold, such as the number of turns to keep."""
    return any(_has_number(value) if isinstance(value, Mapping) else str(value).isdigit() for value in options.values())
