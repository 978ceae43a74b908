"""From whatever a setting names to its rows, each with a place that an error can point to."""

import glob
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, first_line
from burnish.core.plain import as_list
from burnish.core.references import is_reference, resolve
from burnish.core.sources import SUFFIXES, is_data_set, names_file, suffix_of
from burnish.data.arrow import arrow_rows, choose_split, data_set_rows, hub_rows, saved_rows
from burnish.data.files import open_bytes
from burnish.data.json_rows import json_rows
from burnish.data.sheets import sheet_rows
from burnish.data.tables import text_rows

log = logging.getLogger("burnish")
TRAINING, EVALUATION = ("train",), ("test", "validation", "valid", "val", "dev", "eval")
_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[\w.-]+))?")
_ABOUT = re.compile(r"(readme|licen[cs]e|notes?|requirements|dataset_infos?)(\.|\b.*\.txt$)", re.IGNORECASE)
_SPLIT = re.compile(r"(train|test|valid|val|dev|eval)(?:ing|uation)?(?:set|data)?")
_UNREAD = (".ods", ".zip", ".bz2", ".xz", ".zst", ".pkl")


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
    """`splits` are tried in order where the source has several. `wanted` are the names that mark a table's header."""
    if is_data_set(source):
        yield from data_set_rows(source, setting, splits)
    elif isinstance(source, list):
        for index, row in enumerate(source):
            if names_file(row):
                raise BurnishError(f"{setting}[{index}]: {row} is a file, among tasks. List only files, or only tasks.")
            yield f"{setting}[{index}]", row
    else:
        for text in (source,) if isinstance(source, str) else source:
            yield from _named_rows(text, splits, wanted)


def _named_rows(text: str, splits: Sequence[str], wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    name, _, part = text.rpartition("@") if re.search(r".@[^/]+$", text) and not Path(text).exists() else (text, "", "")
    path, splits, hub = Path(name), (part,) if part else splits, _HUB_NAME.fullmatch(name)
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        yield from saved_rows(path, splits)
    elif hub and not Path(hub["owner"]).exists() and suffix_of(name) not in SUFFIXES:
        yield from hub_rows(hub["name"], hub["config"], splits)
    elif path.is_dir():
        for file in _files_in(path, splits, bool(part)):
            yield from _file_rows(file, None, wanted)
    else:
        matches = [] if path.exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207 (may be absolute)
        matches = [match for match in matches if not Path(match).name.startswith("~$")]  # an open workbook's lock
        for file in map(Path, matches or [name]):
            yield from _file_rows(file, part or None, wanted)


def _files_in(folder: Path, splits: Sequence[str], named: bool) -> list[Path]:
    """Where files are named for their splits, only one split is taken, so that a test set is not trained on."""
    suffixes = (*SUFFIXES, *_UNREAD, ".xls", ".xlsm")
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if suffix_of(path) in suffixes)
    found = [
        path
        for path in paths
        if (folder / path).is_file()
        and not _ABOUT.match(path.name)
        and not any(part.startswith((".", "~$", "__")) for part in path.parts)
    ]
    files = [path for path in found if suffix_of(path) in SUFFIXES]
    files = [path for path in files if suffix_of(path) != ".txt"] or files
    if not files:
        raise BurnishError(f"The folder {folder} has no task files. Put one there: {', '.join(SUFFIXES)}.")
    words = {path: _splits_named(path, {*TRAINING, *EVALUATION, *splits}) for path in files}
    offered = [
        split for split in dict.fromkeys((*TRAINING, *EVALUATION, *splits)) for path in files if split in words[path]
    ]
    if named or len(set(offered)) > 1 or 0 < len(offered) < len(files):
        split = choose_split(str(folder), list(dict.fromkeys(offered)) or ["unnamed files"], splits)
        files = [path for path in files if split in words[path]]
    if left := sorted(map(str, {path for path in found if not words.get(path)} - set(files))):
        log.warning("These files in %s are not read as tasks: %.200s.", folder, ", ".join(left))
    return [folder / path for path in files]


def _splits_named(path: Path, splits: set[str]) -> set[str]:
    """By the outermost part that names any, so test/train_times.csv is no training file. `testset` is `test`."""
    for part in path.parts:
        words = {part, *re.findall(r"[a-z]+", part.lower())}
        if named := splits & (words | {match[1] for word in words if (match := _SPLIT.fullmatch(word))}):
            return named
    return set()


def _file_rows(path: Path, part: str | None, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The contents say what a file is, and its extension only where they cannot."""
    with open_bytes(path) as file:
        start = file.read(256)
    if suffix_of(path) in _UNREAD:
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
