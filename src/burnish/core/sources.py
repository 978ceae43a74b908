"""What a setting that holds tasks may be. A tuple is of files, and a list is of rows."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from burnish.core.plain import as_list

TASKS_FORMAT = 2  # How rows become prompts and splits. A run keeps the one that it began with.
SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx", ".txt")


def suffix_of(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def may_be_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and suffix_of(value) in SUFFIXES)


def names_file(value: Any) -> bool:
    """As against a prompt, which in a list is also a string."""
    is_text = isinstance(value, str) and len(value.split()) > 1
    return may_be_file(value) and (not is_text or os.path.exists(value))  # noqa: PTH110 (a Path may be too long)


def is_data_set(value: Any) -> bool:
    """One of the `datasets` package, or a dict of its splits; without importing that."""
    splits = list(value.values()) if isinstance(value, Mapping) else [value]
    return bool(splits) and all(hasattr(split, "features") and hasattr(split, "iter") for split in splits)


def _tasks(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str) or callable(value) or is_data_set(value):
        return value
    if (rows := as_list(value)) is None:
        raise ValueError("should be a file, a folder, a hub data set or a list of tasks")
    return tuple(map(os.fspath, rows)) if rows and all(map(names_file, rows)) else rows


TaskSource = Annotated[Any | None, BeforeValidator(_tasks)]
