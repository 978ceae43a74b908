"""From whatever a setting names to its rows, each with a place that an error can point to."""

import glob
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from burnish.core.errors import BadTask, BurnishError, first_line
from burnish.core.plain import as_list
from burnish.core.references import SUFFIXES, TASKS_FORMAT, is_data_set, is_reference, names_file, resolve, suffix_of
from burnish.data import format1
from burnish.data.arrow import arrow_rows, data_set_rows, declared_files, declares_splits, hub_rows, saved_rows
from burnish.data.files import open_bytes
from burnish.data.folders import UNREAD, files_in, files_of_split
from burnish.data.json_rows import json_rows
from burnish.data.sheets import sheet_rows
from burnish.data.tables import text_rows

TRAINING, EVALUATION = ("train",), ("test", "validation", "valid", "val", "dev", "eval")
_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[\w.-]+))?")


def called(setting: str, source: Any) -> Any:
    """The rows that a function gives, if the setting holds or names one. Any other source stays as it is."""
    if not (callable(source) or (isinstance(source, str) and is_reference(source))):
        return source
    function = resolve(setting, source)
    try:
        rows = returned if is_data_set(returned := function()) else as_list(returned)
    except Exception as error:
        raise BurnishError(f"{setting}: the function raised {type(error).__name__}: {first_line(error)}.") from error
    if rows is None:
        raise BurnishError(f"{setting}: the function did not return tasks. Make it return a list of them.")
    return rows


def read_rows(source: Any, setting: str, splits: Sequence[str], wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. One that cannot be read is refused."""
    for place, row in placed_rows(source, setting, splits, wanted):
        if isinstance(row, BadTask):
            raise BurnishError(f"{place}: {row}")
        yield place, row


def placed_rows(
    source: Any, setting: str, splits: Sequence[str], wanted: Collection[str], tasks_format: int = TASKS_FORMAT
) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. One that cannot be read comes as a BadTask, if those after it can be.

    `splits` are tried in order where the source has several. `wanted` are the names that mark a table's header.
    """
    if is_data_set(source):
        yield from data_set_rows(source, setting, splits)
    elif isinstance(source, list):
        for index, row in enumerate(source):
            if names_file(row):
                raise BurnishError(f"{setting}[{index}]: {row} is a file, among tasks. List only files, or only tasks.")
            yield f"{setting}[{index}]", row
    else:
        for text in (source,) if isinstance(source, str) else source:
            rows = _named_rows(text, splits, wanted, tasks_format)
            yield from format1.taken_rows(rows) if tasks_format == 1 else rows


def _named_rows(
    text: str, splits: Sequence[str], wanted: Collection[str], tasks_format: int
) -> Iterator[tuple[str, Any]]:
    name, part, config = taken_apart(text)
    path, splits, hub = Path(name), (part,) if part else splits, _HUB_NAME.fullmatch(name)
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        yield from saved_rows(path, splits)
    elif hub and not Path(hub["owner"]).exists() and suffix_of(name) not in SUFFIXES:
        yield from hub_rows(hub["name"], hub["config"], splits)
    elif path.is_dir():
        files: list[Path] | None
        if tasks_format == 1:
            files = [path / file for file in format1.files_of_split(files_in(path)[0], splits, bool(part))]
        elif declares_splits(path):
            files = declared_files(path, config, splits)
        elif config:
            raise BurnishError(f"{path} declares no configs in a README.md, so :{config} names nothing. Remove it.")
        else:
            files = [path / file for file in files_of_split(path, splits, bool(part))]
        if files is None:
            yield from hub_rows(name, config, splits)
        for file in files or ():
            yield from _file_rows(file, None, wanted)
    else:
        matches = [] if path.exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207 (may be absolute)
        matches = [match for match in matches if not Path(match).name.startswith("~$")]  # an open workbook's lock
        for file in map(Path, matches or [name]):
            yield from _file_rows(file, part or None, wanted)


def taken_apart(text: str) -> tuple[str, str, str | None]:
    """Return the name, the split or sheet after its @, and the config after the colon that follows a folder."""
    name, _, part = text.rpartition("@") if re.search(r".@[^/]+$", text) and not Path(text).exists() else (text, "", "")
    folder, _, config = name.rpartition(":")
    return (
        (folder, part, config) if folder and Path(folder).is_dir() and not Path(name).exists() else (name, part, None)
    )


def _file_rows(path: Path, part: str | None, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The contents say what a file is, and its extension only where they cannot."""
    with open_bytes(path) as file:
        start = file.read(256)
    if suffix_of(path) in UNREAD:
        raise BurnishError(
            f"{path} is a {suffix_of(path)} file, which is not read. Unpack it, or save it as CSV or JSONL."
        )
    if start.startswith(b"PK\x03\x04"):
        return sheet_rows(path, part, wanted)
    if part is not None:
        raise BurnishError(f"{path} has no sheets or splits, so @{part} names nothing. Remove it.")
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return arrow_rows(path, parquet=start.startswith(b"PAR1"))
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise BurnishError(f"{path} is an old or encrypted workbook. Save it as XLSX with no password, or as CSV.")
    if start.startswith(b"version https://git-lfs"):
        raise BurnishError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if start and suffix_of(path) in (".parquet", ".arrow", ".feather"):
        raise BurnishError(f"{path} does not begin as a {suffix_of(path)} file does. Write or download it again.")
    opening = start.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
    if suffix_of(path) in (".json", ".jsonl", ".ndjson") or opening.startswith((b'{"', b'[{"')):
        return json_rows(path, wanted)
    return text_rows(path, wanted)
