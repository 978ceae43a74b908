"""This module finds a row's columns by the names that they usually have, however those are spelt."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from burnish.core.errors import BadTask, suggestion
from burnish.core.records import ReadTask

QUESTIONS = ("question", "problem", "instruction")
PROMPTS = ("prompt", "messages", *QUESTIONS)
# A worked solution comes last, since its final answer is harder to find.
ANSWERS = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "expected_answer", "solution")
OTHER_ANSWERS = ("answerkey", "answer_key", "label", "target")  # Their names say less, so they come last.
DOMAINS = ("domain", "tag", "data_source")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# NumPy leaves out the comma between two objects or two texts. Other quoted text is matched only to be passed over.
_NO_COMMA = re.compile(rf"""(?P<item>(?:{_QUOTED})(?=\s+['"])|\}}(?=\s+\{{))|{_QUOTED}""")
_OPTION = re.compile(r"(?P<stem>op|option_?|choice_?|)(?P<place>[a-j])|(?P<numbered>option|choice)_?(?P<number>\d)")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# This maps each field to the columns that usually hold it. The first that is not blank is taken.
USUAL = {
    "prompt": ("prompt",),
    "messages": ("messages", "conversations", "conversation", "contents", "input.messages"),
    "answer": ANSWERS,
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "history": ("history",),
    "tools": ("tools", "functions", "input.tools", "toolconfig.tools"),
    "template_kwargs": ("chat_template_kwargs", "template_kwargs"),
    "enable_thinking": ("enable_thinking",),
    "reasoning_effort": ("reasoning_effort",),
    "context": ("context", "passage", "article", "story", "body"),
    "input": ("input",),
    "choices": ("choices", "options"),
    "starter_code": ("starter_code",),
    "test_list": ("test_list",),
    "audio": ("audio", "audios"),
    "video": ("video", "videos"),
    "completion": ("completion",),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    "reasoning": ("reasoning_content", "thinking", "reasoning"),
    "train": ("train", "trainable"),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "label": ("label", "kto_tag"),
    "weight": ("weight", "loss_weight", "sample_weight"),
}


@functools.lru_cache(4096)
def plain_name(name: object) -> str:
    """Return a column's name in lower case, with underscores for spaces and hyphens."""
    visible = (char for char in unicodedata.normalize("NFKC", str(name)) if unicodedata.category(char) != "Cf")
    return re.sub(r"[\s-]+", "_", "".join(visible).strip().lower())


@functools.lru_cache(4096)
def keys_by_name(keys: tuple[Any, ...]) -> dict[str, Any]:
    """Map each key, and also its plain name, to the key."""
    return {plain_name(key): key for key in keys} | {key: key for key in keys}


@functools.lru_cache(4096)
def option_columns(keys: tuple[Any, ...]) -> list[Any]:
    """Return the keys that hold one choice each, in order: A and B, option_a and option_b, or choice1 and choice2."""
    stems: dict[str, dict[str, Any]] = {}
    for key in keys:
        if match := _OPTION.fullmatch(plain_name(key)):
            stems.setdefault(match["numbered"] or match["stem"], {})[match["number"] or match["place"]] = key
    places = max(stems.values(), key=len, default={})
    in_order = "".join(sorted(places))
    is_series = any(series.startswith(in_order) for series in ("abcdefghij", "0123456789", "123456789"))
    return [places[place] for place in in_order] if is_series and len(places) > 1 else []


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, list) and not value)


def as_flag(value: Any) -> bool | None:
    """Return the truth that a cell spells, as true, "FALSE", 1 or "0.0" do, or None if it spells none."""
    return _FLAGS.get(str(value).strip().lower())


def column(row: Mapping[str, Any], *names: str) -> Any:
    """Return the first of the named cells that is not blank, or None. A dot in a name reaches into an object."""
    if isinstance(row, dict) and isinstance(text := dict.get(row, names[0]), str) and text and not text.isspace():
        return text  # This is the usual case, and it must be quick: each row meets it several times.
    keys = keys_by_name(tuple(row))
    for name in names:
        if (key := keys.get(name) or keys.get(plain_name(name))) is not None:
            value = row[key]
        elif "." in name and (inner := _object_at(row, name.partition(".")[0])) is not None:
            value = column(inner, name.partition(".")[2])
        else:
            continue
        if not is_blank(value):
            return value
    return None


def has_column(row: Mapping[str, Any], name: str) -> bool:
    """Return whether a row has a column, even if the cell, or the object that would hold it, is blank."""
    keys, (outer, _, rest) = keys_by_name(tuple(row)), name.partition(".")
    if plain_name(name) in keys or plain_name(outer) not in keys:
        return plain_name(name) in keys
    return column(row, outer) is None or has_column(_object_at(row, outer) or {}, rest)


def parsed(text: str) -> Any:
    """Parse a cell as JSON, or as the Python literal that pandas writes. Raise ValueError with JSON's message."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        literal = _NO_COMMA.sub(lambda match: match[0] + "," if match["item"] else match[0], text.strip()[: 2**20])
        try:
            return ast.literal_eval(literal)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise ValueError(str(error)) from None


def as_data(cell: Any, scalars: bool = False) -> Any:
    """Return the list or object that a cell spells, or any value with `scalars`. Other cells stay as they are."""
    if isinstance(cell, str) and (scalars or cell.lstrip().startswith(("[", "{"))):
        with contextlib.suppress(ValueError):
            return parsed(cell)
    return cell


def _object_at(row: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    return value if isinstance(value := as_data(column(row, name)), Mapping) else None


class PaddedRow(dict[str, Any]):
    """A PaddedRow comes from Arrow, which gives every object in a column the fields of all the others, as nulls."""


class TableRow(ReadTask):
    """A TableRow has plain names as keys, so a header's spelling changes no task. Names as typed find cells too."""

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self[plain_name(key)]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(plain_name(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is get)


class Cells:
    """A Cells finds a row's fields, the keys of USUAL, in the columns that data.columns gives or in the usual ones."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.columns = columns
        self._present = functools.lru_cache(256)(self._sources)  # The rows of a file have few sets of keys.

    def present(self, row: Mapping[str, Any]) -> Mapping[str, tuple[str, ...]]:
        """Map each field for which the row has columns, blank or not, to those columns."""
        return self._present(tuple(row))

    def get(self, row: Mapping[str, Any], name: str) -> Any:
        """Return a field's cell, or None if it is blank, absent or turned off."""
        if source := self.columns.get(name):
            return named_cell(row, name, source)
        return column(row, *sources) if (sources := self.present(row).get(name)) else None

    def _sources(self, keys: tuple[Any, ...]) -> dict[str, tuple[str, ...]]:
        names = set(map(plain_name, keys))
        taken = {plain_name(source) for source in self.columns.values()}  # A column has only the one meaning.
        held = {each for usual in USUAL.values() for each in usual if {each, each.partition(".")[0]} & names}
        found = {name: tuple(each for each in usual if each in held - taken) for name, usual in USUAL.items()}
        found["answer"] = tuple(each for each in ANSWERS if each in held)
        found |= {name: (source,) if source else () for name, source in self.columns.items()}
        return {name: sources for name, sources in found.items() if sources}


def named_cell(row: Mapping[str, Any], name: str, source: str) -> Any:
    """Return the cell that data.columns names, which may be blank but not absent."""
    if (value := column(row, source)) is None and not has_column(row, source):
        backwards = f" Write it the other way: data.columns.{source} = {name!r}." if has_column(row, name) else ""
        names = column_names(row, source)
        raise BadTask(
            f"data.columns.{name} is {source!r}, but the columns are {', '.join(names):.150}."
            + (suggestion(source, names) or backwards or " Name one of those.")
        )
    return value


def column_names(row: Mapping[str, Any], sought: str) -> list[str]:
    """Return a row's columns, with those inside the object that `sought` reaches into."""
    outer = sought.partition(".")[0]
    inner = column(row, outer)
    nested = [f"{outer}.{name}" for name in inner] if isinstance(inner, Mapping) else []
    return [*map(str, row), *nested]


def to_ignore(name: str) -> str:
    """Return the advice for a column that may share a field's name by chance."""
    return f'If that column is not meant for training, set data.columns.{name} = "".'
