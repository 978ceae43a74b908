"""Rows from JSON, a row at a time: one on each line, an array of them, or a mixture, whatever the file is called."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from burnish.core.errors import BadTask, BurnishError
from burnish.core.references import suffix_of
from burnish.data.dialogue import ROLES, is_turn
from burnish.data.files import CHUNK, LARGEST_ROW, TOO_DEEP, TOO_LARGE, excerpt, open_text
from burnish.data.names import ANSWERS, PROMPTS, column, plain_name

_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")  # files that were joined keep their byte-order marks
_FIRST_MESSAGE = re.compile(r'\[\s*(\{)\s*"(?:role|from|content|value)"')


def json_rows(path: Path, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        rows = _Values(file, path).rows()
        first = list(itertools.islice(rows, 2))
        if len(first) == 1 and (inner := _rows_within(first[0][1], wanted, path)) is not None:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(inner, 1))
        else:
            yield from itertools.chain(first, rows)


def _rows_within(whole: Any, wanted: Collection[str], path: Path) -> list[Any] | None:
    """Of a file that is one object: its table, in any way that pandas writes one, or its one list of rows."""
    if not isinstance(whole, dict) or not whole:
        return None
    parts, asked = list(whole.values()), column(whole, *PROMPTS)
    if any(map(_is_conversation, parts)):
        return None
    asking = set(wanted).difference(ANSWERS) if suffix_of(path) == ".json" else PROMPTS  # a line is likelier one task
    indexed = all(isinstance(part, dict) and part and part.keys() == parts[0].keys() for part in parts)
    if indexed and (all(map(str.isdigit, parts[0])) or (asked is not None and "role" not in parts[0])):
        return [{name: part[index] for name, part in whole.items()} for index in parts[0]]
    if asked is None and all(isinstance(part, dict) and _has_any(part, asking) for part in parts):  # by their ids
        return parts
    if {"columns", "data"} <= whole.keys() <= {"columns", "data", "index"} and _are_alike([whole["columns"]]):
        names, rows = list(map(str, whole["columns"])), whole["data"]
        if isinstance(rows, list) and _are_alike([names, *rows]):
            return [dict(zip(names, row, strict=True)) for row in rows]
    if _are_alike(parts) and (not isinstance(asked[0], dict) if asked else _has_any(whole, asking)):  # no conversation
        return [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
    lists = {name: part for name, part in whole.items() if isinstance(part, list) and part}
    tables = [name for name, part in lists.items() if isinstance(part[0], dict) and _has_any(part[0], wanted)]
    for name in tables if isinstance(asked, str) and suffix_of(path) == ".json" else ():
        if _has_any(lists[name][0], PROMPTS):
            raise BurnishError(
                f'{path} could be one task, or the tasks under "{name}". Make the file an array of the tasks alone.'
            )
    return lists[tables[0]] if len(tables) == 1 and asked is None else None


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_spoken, value))


def _is_spoken(value: Any) -> bool:
    """Return whether something is surely a message, and not a row that has a column called role."""
    return is_turn(value) and str(value.get("role") or value.get("from")) in ROLES and not _has_any(value, PROMPTS)


def _has_any(row: dict[str, Any], wanted: Collection[str]) -> bool:
    return any(plain_name(name) in wanted for name in row)


def _are_alike(parts: list[Any]) -> bool:
    return all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)


class _Values:
    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._name, self._decode = file, str(path), json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[str, Any]]:
        in_array, arrays, last_line = False, 0, 0
        for number in itertools.count(1):
            while (char := self._peek()) == ("]" if in_array else "[") and not self._at_conversation():
                in_array, arrays, self._at = not in_array, arrays + (char == "["), self._at + 1
            if not char:
                break
            place = f"{self._name}, line {self._line}"
            place, last_line = f"{place}, row {number}" if self._line == last_line else place, self._line
            if arrays > 1 and char != "{" and not self._at_conversation():
                raise BurnishError(
                    f'{place}: the rows are lists, whose cells have no names. Make each an object: {{"prompt": "..."}}.'
                )
            # A file's only value may be an object that holds all of the rows.
            value = self._value(place, math.inf if number == 1 and not in_array else LARGEST_ROW, in_array)
            yield place, {"messages": value} if _is_conversation(value) else value
        if in_array:
            raise BurnishError(f"{self._name}, line {self._line}: the array never ends. Is the file cut short?")

    def _peek(self) -> str:
        while True:
            self._move(_BETWEEN.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _at_conversation(self) -> bool:
        """Return whether an array of messages begins here. It is one row."""
        if not (opening := _FIRST_MESSAGE.match(self._text, self._at)):
            return False
        try:
            return _is_spoken(self._decode(self._text, opening.start(1))[0])
        except (ValueError, RecursionError):
            return False

    def _value(self, place: str, most: float, in_array: bool) -> Any:
        """Read the next value. A line that is not JSON gives a BadTask, if the next line begins another row."""
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except RecursionError:
                raise BurnishError(f"{place}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                if error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated"):  # it may go on
                    if len(self._text) - self._at > most:
                        raise BurnishError(f"{place}: {TOO_LARGE}") from None
                    if self._read_more():
                        continue
                lines = self._text.count("\n", self._at, error.pos)
                fault = self._invalid(error.msg.removesuffix(" at") + f", {lines} lines on" * (lines > 1))
                end = self._text.find("\n", self._at)
                end = len(self._text) if end < 0 else end
                if in_array or self._text[end:].lstrip("\n")[:1] not in ("{", ""):
                    raise BurnishError(f"{place}: {fault}") from None
                self._move(end)
                return fault
            except ValueError as error:  # a number with thousands of digits
                raise BurnishError(f"{place}: {self._invalid(str(error)[:60])}") from None
            self._move(end)
            return value

    def _invalid(self, cause: str) -> BadTask:
        start = excerpt(self._text[self._at : self._at + 60].partition("\n")[0])
        return BadTask(f"{start} is not valid JSON ({cause}). Write one JSON object on each line, or an array of them.")

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
