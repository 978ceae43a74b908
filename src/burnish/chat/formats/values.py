"""Arguments as models spell them. The text is untrusted: reading is linear, and fails only with ValueError."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

QUOTE = '<|"|>'  # Gemma's, with no escapes inside
MAX_DEPTH = 32

_SPACE = re.compile(r"\s*")
_STRING = r"""(?s)(\"{3}|'{3}|"|')((?:[^\\]|\\.)*?)\1"""
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", "\\": "\\", "'": "'", '"': '"'}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class Cursor:
    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def maybe(self, pattern: str) -> re.Match[str] | None:
        """Step over white space, and then over the pattern if it is next."""
        self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
        if match := re.compile(pattern).match(self.text, self.at):
            self.at = match.end()
        return match

    def take(self, pattern: str, what: str) -> re.Match[str]:
        if match := self.maybe(pattern):
            return match
        raise ValueError(f"{what} is missing")

    def until(self, pattern: str, what: str) -> str:
        if not (match := re.compile(pattern).search(self.text, self.at)):
            raise ValueError(f"{what} is missing")
        start, self.at = self.at, match.end()
        return self.text[start : match.start()]

    def items(self, close: str) -> Iterator[None]:
        """Pauses before each item of a list with commas."""
        while not self.maybe(re.escape(close)):
            yield
            self.take(f",|(?={re.escape(close)})", f"a comma or {close}")

    def json(self) -> Any:
        self.maybe("")
        try:
            value, self.at = json.JSONDecoder().raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return value

    def literal(self, depth: int = 0) -> Any:
        """A value in JSON, in Python or in Gemma's notation. Templates mix them within one call."""
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if (text := self._string()) is not None:
            return text
        if bracket := self.maybe(r"[\[(]"):
            return [self.literal(depth + 1) for _ in self.items("]" if bracket[0] == "[" else ")")]
        if self.maybe(r"\{"):
            return {self._key(): self.literal(depth + 1) for _ in self.items("}")}
        word = self.take(r"(?i)true|false|null|none|-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", "a value")[0].lower()
        if word in _WORDS:
            return _WORDS[word]
        return int(word) if word.lstrip("-").isdigit() else float(word)

    def _string(self) -> str | None:
        if self.maybe(re.escape(QUOTE)):
            return self.until(re.escape(QUOTE), "a closing quote")
        match = self.maybe(_STRING)
        return match and _ESCAPE.sub(_unescaped, match[2])

    def _key(self) -> str:
        if (key := self._string()) is None:
            key = self.take(r"""[^:,{}"']+""", "a key")[0].rstrip()
        self.take(":", "a colon")
        return key


def _unescaped(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED.get(match[1], match[0])


def sound(value: Any, depth: int = 0) -> Any:
    """The value as any JSON writer can take it."""
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    if isinstance(value, str):  # joins the pairs of surrogates, and replaces the lone ones
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, list):
        return [sound(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {sound(key): sound(item, depth + 1) for key, item in value.items()}
    return value


def kinds(schema: Any) -> set[str]:
    """The JSON types that a parameter's schema names. None named means that any will do."""
    schema = mapping(schema)
    named = {kind for kind in listed(schema.get("type")) if isinstance(kind, str)}
    named |= {_KINDS.get(type(value), "string") for value in listed(schema.get("enum"))}
    for choice in listed(schema.get("anyOf")) + listed(schema.get("oneOf")):
        named |= kinds(choice) or {"object"}
    return named


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def typed(text: str, schema: Any) -> Any:
    """A value that was written bare, so that only its schema tells 75001 from "75001"."""
    allowed, cursor = kinds(schema), Cursor(text)
    if allowed == {"string"}:
        return text
    try:
        value = sound(cursor.literal())
        cursor.take(r"\Z", "the end")
    except ValueError:
        return text
    if "number" in allowed:
        allowed.add("integer")
    return text if "string" in allowed and _KINDS.get(type(value)) not in allowed else value
