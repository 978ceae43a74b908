"""Which of a row's columns holds each thing that burnish reads."""

import functools
from collections.abc import Mapping
from typing import Any

from burnish.core.errors import BadTask, suggestion
from burnish.data.names import ANSWERS, column, has_column, plain_name

# Each of our names, and the columns that usually hold it. The first that is not blank is taken.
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


class Cells:
    """Finds cells by our names: in the columns that data.columns gives, or else in the usual ones."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.columns = columns
        self._present = functools.lru_cache(256)(self._sources)  # The rows of a file have few sets of keys.

    def present(self, row: Mapping[str, Any]) -> Mapping[str, tuple[str, ...]]:
        """Return those of our names for which the row has a column, blank or not, with those columns."""
        return self._present(tuple(row))

    def get(self, row: Mapping[str, Any], name: str) -> Any:
        """Return the cell for one of our names, or None if it is blank, absent or turned off."""
        if source := self.columns.get(name):
            return named_cell(row, name, source)
        return column(row, *sources) if (sources := self.present(row).get(name)) else None

    def _sources(self, keys: tuple[Any, ...]) -> dict[str, tuple[str, ...]]:
        names = set(map(plain_name, keys))
        taken = {plain_name(source) for source in self.columns.values()}  # A column has only the one meaning.
        found = {
            name: tuple(each for each in usual if {each, each.partition(".")[0]} & names and each not in taken)
            for name, usual in USUAL.items()
        }
        found["answer"] = tuple(each for each in ANSWERS if {each, each.partition(".")[0]} & names)
        found |= {name: (source,) if source else () for name, source in self.columns.items()}
        return {name: sources for name, sources in found.items() if sources}


def named_cell(row: Mapping[str, Any], name: str, source: str) -> Any:
    """Return the cell that data.columns names, which may be blank but not absent."""
    if (value := column(row, source)) is None and not has_column(row, source):
        backwards = f" Write it the other way: data.columns.{source} = {name!r}." * has_column(row, name)
        names = column_names(row, source)
        raise BadTask(
            f"data.columns.{name} is {source!r}, but the columns are {', '.join(names):.150}."
            + (suggestion(source, names) or backwards or " Name one of those.")
        )
    return value


def column_names(row: Mapping[str, Any], sought: str) -> list[str]:
    """Return a row's columns, with those inside the object that `sought` reaches into."""
    inner = column(row, outer := sought.partition(".")[0])
    return [*map(str, row), *(f"{outer}.{name}" for name in (inner if isinstance(inner, Mapping) else ()))]


def to_ignore(name: str) -> str:
    """Return the advice for a column that may only share its name with one of ours."""
    return f'If that column is not meant for training, set data.columns.{name} = "".'
