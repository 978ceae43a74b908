"""A history in normal form, which is brought up to date at the cost of its new messages."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from burnish.chat.messages import normalised
from burnish.core.images import Picture
from burnish.core.plain import as_json
from burnish.core.records import Message, shared_length

_SORTED = json.JSONEncoder(sort_keys=True)


@dataclass(frozen=True, eq=False)
class Transcript:
    """Messages as they were given and as they are normalised, with a running hash of each of their beginnings.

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
            text = ", " * (len(hashes) > 1) + _SORTED.encode(as_json(message))
            hashes.append(hashes[-1].copy())
            hashes[-1].update(json.dumps(text)[1:-1].encode())
        return Transcript(earlier + new, self._given[:kept] + list(map(_snapshot, messages[kept:])), hashes)

    def identity(self, length: int | None = None) -> str:
        """Return the `identity` of the first so many messages, or of all."""
        running = self._hashes[-1 if length is None else length].copy()
        running.update(b']"]')
        return running.hexdigest()


class _Exactly:
    """Equals a number only if that has the same type too. Python itself takes 1, 1.0 and True for equal."""

    def __init__(self, number: float) -> None:
        self._number = number

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self._number) and other == self._number


class _Unknown:
    """Equals nothing. It stands for an object that could change unnoticed, whose message is then always read again."""

    def __eq__(self, other: object) -> bool:
        return False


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
    return _Exactly(value) if isinstance(value, int | float) else _Unknown()
