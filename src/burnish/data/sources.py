"""This module reads the rows of a source: files, a folder, a data set or a list. Each row has a place for errors."""

import copy
import glob
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.core.errors import BadTask, BurnishError, first_line, need
from burnish.core.plain import as_list
from burnish.core.references import SUFFIXES, TASKS_FORMAT, is_data_set, is_reference, names_file, resolve, suffix_of
from burnish.data import format1
from burnish.data.names import PaddedRow
from burnish.data.sheets import sheet_rows
from burnish.data.text import Rows, json_rows, open_bytes, read_text, text_rows

UNREAD = (".ods", ".zip", ".bz2", ".xz", ".zst", ".pkl")
_ABOUT = re.compile(r"(readme|licen[cs]e|notes?|requirements|dataset_infos?)(\.|\b.*\.txt$)", re.IGNORECASE)
_SHARD = re.compile(r"[-_.]?\d+(?P<of>-of-\d+(-[0-9a-f]+)?)?$")
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing|uation)?(?:[-_ ]?(?:set|data|split))?(?![a-z])"
)
TRAINING, EVALUATION = ("train",), ("test", "validation", "valid", "val", "dev", "eval")
_HUB_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[\w.-]+))?")
BATCH = 128  # Parquet, Arrow and `datasets` are read this many rows at a time.


def files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's task files, and its other files that may hold tasks. The paths are relative to the folder."""
    suffixes = (*SUFFIXES, *UNREAD, ".xls", ".xlsm")
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if suffix_of(path) in suffixes)
    visible = (path for path in paths if not any(part.startswith((".", "~$", "__")) for part in path.parts))
    found = [path for path in visible if (folder / path).is_file() and not _ABOUT.match(path.name)]
    files = [path for path in found if suffix_of(path) in SUFFIXES]
    files = [path for path in files if suffix_of(path) != ".txt"] or files
    if not files:
        raise BurnishError(f"The folder {folder} has no task files. Put one there: {', '.join(SUFFIXES)}.")
    return files, [path for path in found if path not in files]


def files_of_split(folder: Path, splits: Sequence[str], named: bool) -> list[Path]:
    """Return a folder's files of one split, if they are named for splits, so that a test set is not trained on.

    A file that would be passed over in silence is refused, unless the split was `named` after an @.
    """
    files, others = files_in(folder)
    by_split, doubtful = _by_split(files, splits[0] if named else None)
    chosen = unnamed = by_split.pop("", [])
    fix = f"name the files that you mean, as in {folder}/*{suffix_of(files[0])}"
    if named or len(by_split) > 1 or (by_split and unnamed):
        split = choose_split(str(folder), list(by_split) or ["unnamed files"], splits)
        chosen, others, fix = by_split[split], others + unnamed, f"name the split, as in {folder}@{split}"
        others += [path for path in doubtful if path not in chosen]
    elif by_split:
        (chosen,) = by_split.values()
    if others and not named:
        unread = ", ".join(map(str, sorted(others)))
        raise BurnishError(f"These files in {folder} would not be read as tasks: {unread:.200}. Move them, or {fix}.")
    configs = sorted({path.parent for path in chosen if _stem(path.name, True)[1]})
    if configs[1:]:
        raise BurnishError(
            f"{folder} has a data set's shards in {', '.join(map(str, configs)):.200}, which may be several configs "
            f"and are never merged. Name the folders that you mean, as in {folder / configs[0]}."
        )
    return chosen


def _by_split(files: Sequence[Path], asked: str | None) -> tuple[dict[str, list[Path]], list[Path]]:
    """Return the files of each split, with those of none under "", and the files whose split is only likely.

    A path's outermost part that names a split counts. Where the word does not end a name, another name must have
    another split's word in its place: train_times.csv alone is no split.
    """
    stems = {path: [*(_stem(part, False) for part in path.parent.parts), _stem(path.name, True)] for path in files}
    found = [match for parts in stems.values() for stem, _ in parts if (match := _SPLIT.search(stem))]
    frames = {(match.string[: match.start()], match[1], match.string[match.end() :]) for match in found}

    def split_of(stem: str, sharded: bool) -> tuple[str, bool] | None:
        if asked is not None and asked.lower() == stem:
            return asked, True
        if not (match := _SPLIT.search(stem)):
            return None
        before, word, after = stem[: match.start()], match[1], stem[match.end() :]
        alike = [(first == before) + (last == after) for first, other, last in frames if other != word]
        if after and not sharded and not any(alike):
            return None
        return word if before or not after else stem, not after or sharded or 2 in alike

    by_split, doubtful = defaultdict(list), []
    for path, parts in stems.items():
        split, sure = next(filter(None, (split_of(*part) for part in parts)), ("", True))
        by_split[split].append(path)
        if not sure:
            doubtful.append(path)
    return dict(by_split), doubtful


def _stem(part: str, is_file: bool) -> tuple[str, bool]:
    """Return a name without its extension and its number, and whether that number is one of the hub's shards."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower()
    name = Path(name.removesuffix(".gz")).stem if is_file else name
    shard = _SHARD.search(name)
    return (name[: shard.start()], bool(shard["of"])) if shard else (name, False)


def rows_from_function(setting: str, source: Any) -> Any:
    """Return the rows that a function gives, if `source` is or names one. Any other source is returned as it is."""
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


def read_rows(source: Any, setting: str, splits: Sequence[str], wanted: Collection[str]) -> Rows:
    """Yield each row after its place, and refuse a row that cannot be read."""
    for place, row in placed_rows(source, setting, splits, wanted):
        if isinstance(row, BadTask):
            raise BurnishError(f"{place}: {row}")
        yield place, row


def placed_rows(
    source: Any, setting: str, splits: Sequence[str], wanted: Collection[str], tasks_format: int = TASKS_FORMAT
) -> Rows:
    """Yield each row after its place. An unreadable row comes as a BadTask, if the rows after it can still be read.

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


def _named_rows(text: str, splits: Sequence[str], wanted: Collection[str], tasks_format: int) -> Rows:
    name, part, config = _parse_source(text)
    path, hub = Path(name), _HUB_NAME.fullmatch(name)
    splits = (part,) if part else splits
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
        matches = [match for match in matches if not Path(match).name.startswith("~$")]  # Excel's lock files begin so.
        for file in map(Path, matches or [name]):
            yield from _file_rows(file, part or None, wanted)


def _parse_source(text: str) -> tuple[str, str, str | None]:
    """Return the name, the split or sheet after its @, and the config after the colon that follows a folder."""
    name, _, part = text.rpartition("@") if re.search(r".@[^/]+$", text) and not Path(text).exists() else (text, "", "")
    folder, _, config = name.rpartition(":")
    if folder and Path(folder).is_dir() and not Path(name).exists():
        return folder, part, config
    return name, part, None


def _file_rows(path: Path, part: str | None, wanted: Collection[str]) -> Rows:
    """Return a file's rows. Its contents decide its format, and its extension counts only where they cannot."""
    with open_bytes(path) as file:
        start = file.read(256)
    if (suffix := suffix_of(path)) in UNREAD:
        raise BurnishError(f"{path} is a {suffix} file, which is not read. Unpack it, or save it as CSV or JSONL.")
    if start.startswith(b"PK\x03\x04"):
        return sheet_rows(path, part, wanted)
    if part is not None:
        raise BurnishError(f"{path} has no sheets or splits, so @{part} names nothing. Remove it.")
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return _arrow_rows(path, parquet=start.startswith(b"PAR1"))
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise BurnishError(f"{path} is an old or encrypted workbook. Save it as XLSX with no password, or as CSV.")
    if start.startswith(b"version https://git-lfs"):
        raise BurnishError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if start and suffix in (".parquet", ".arrow", ".feather"):
        raise BurnishError(f"{path} does not begin as a {suffix} file does. Write or download it again.")
    opening = start.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
    if suffix in (".json", ".jsonl", ".ndjson") or opening.startswith((b'{"', b'[{"')):
        return json_rows(path, wanted)
    return text_rows(path, wanted)


def _arrow_rows(path: Path, parquet: bool) -> Rows:
    pyarrow = need("pyarrow", "data", "Reading Parquet or Arrow")
    numbers, name = itertools.count(1), str(path)
    try:
        for batch in _parquet_batches(path) if parquet else _arrow_batches(pyarrow, path):
            holds_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
            for start in range(0, len(batch), BATCH):
                for row in batch.slice(start, BATCH).to_pylist():
                    row |= {field.name: _decoded(row[field.name], field.type) for field in holds_json}
                    yield f"{name}, row {next(numbers)}", row if holds_json else PaddedRow(row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BurnishError(f"{path} cannot be read: {first_line(error)}. Write or download it again.") from error


def data_set_rows(data_set: Any, name: str, splits: Sequence[str]) -> Rows:
    """Return the rows of a `datasets` object with their places. A DatasetDict gives one of `splits`."""
    if isinstance(data_set, Mapping):
        data_set = data_set[choose_split(name, list(data_set), splits)]
    if getattr(data_set, "format", {}).get("type") not in (None, "custom"):  # It would give tensors or tables.
        data_set = data_set.with_format(None)
    data_set = _undecoded(data_set)
    rows = (zip(batch, row, strict=True) for batch in data_set.iter(BATCH) for row in zip(*batch.values(), strict=True))
    kind = dict if "Json(" in str(getattr(data_set, "features", "")) else PaddedRow
    return ((f"{name}, row {number}", kind(row)) for number, row in enumerate(rows, 1))


def saved_rows(folder: Path, splits: Sequence[str]) -> Rows:
    datasets = _datasets("Reading a saved data set")
    try:
        data_set = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise BurnishError(f"The data set in {folder} cannot be read: {first_line(error)}. Save it again.") from error
    return data_set_rows(data_set, str(folder), splits)


def hub_rows(name: str, config: str | None, splits: Sequence[str]) -> Rows:
    datasets = _datasets(f"{name} is not a file, and reading it from the hub")
    try:
        split = splits[0] if len(splits) == 1 else None  # A split may be a slice, such as train[:100].
        data_set = datasets.load_dataset(name, config, split=split)
    except Exception as error:
        _refuse_several_configs(name, error)
        raise BurnishError(
            f"{name} is not a file or a folder, and could not be read from the Hugging Face hub: "
            f"{' '.join(str(error).split())[:180].rstrip('.')}. Check its spelling, as OWNER/NAME:CONFIG@SPLIT."
        ) from error
    return data_set_rows(data_set, name, splits)


def declares_splits(folder: Path) -> bool:
    """Return whether a folder has the card of a data set, which says what its configs and splits are."""
    card = folder / "README.md"
    heading = re.match(r"(?s)\s*---\n(.*?)\n---", read_text(card)) if card.is_file() else None
    return bool(heading and re.search(r"^configs:", heading[1], re.MULTILINE))


def declared_files(folder: Path, config: str | None, splits: Sequence[str]) -> list[Path] | None:
    """Return the files that `datasets` reads for a split, or None if they are not tables that hold its rows."""
    datasets = _datasets(f"{folder} declares its splits in its README.md, and reading that")
    try:
        builder = datasets.load_dataset_builder(str(folder), config)
    except Exception as error:
        _refuse_several_configs(str(folder), error)
        raise BurnishError(
            f"The data set in {folder} cannot be read as its README.md declares it: {first_line(error):.250}. Download "
            "it whole, or name the files that you mean."
        ) from error
    files = builder.config.data_files
    split = choose_split(str(folder), list(map(str, files)), [splits[0].partition("[")[0], *splits[1:]])
    is_plain = builder.name in ("parquet", "arrow", "json", "csv") and "[" not in splits[0]
    return list(map(Path, files[split])) if is_plain else None


def choose_split(name: str, offered: Sequence[str], splits: Sequence[str]) -> str:
    """Return the first of `splits` that is offered, or else the only offered variant of one, such as train_sft."""
    for split in splits:
        if split in offered:
            return split
    near = [each for each in offered if re.split(r"[-_. ]", each)[0] in splits]
    if len(near) != 1:
        raise BurnishError(f"{name} has no {splits[0]} split, only {', '.join(offered)}. Name one after an @.")
    return near[0]


def _datasets(purpose: str) -> Any:
    """Import the package with its download counter off, which would tell a third party what is being read."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    datasets = need("datasets", "data", purpose)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # The user's script may have imported it first.
    return datasets


def _refuse_several_configs(name: str, error: Exception) -> None:
    if listed := re.search(r"available configs: \[(.*)\]", str(error)):
        configs = re.findall(r"'([^']+)'", listed[1])
        cause = f"{name} has the configs {', '.join(configs):.300}, which are never merged"
        raise BurnishError(f"{cause}. Name one, as in {name}:{configs[0]}") from None


def _undecoded(data_set: Any) -> Any:
    """Return a data set whose images stay encoded, so that they are small and a fault is reported with its row."""
    features = copy.deepcopy(getattr(data_set, "features", None) or {})
    if not (images := list(_image_features(features))) or getattr(data_set, "format", {}).get("type") == "custom":
        return data_set
    for feature in images:
        feature.decode = False
    if hasattr(data_set, "decode"):  # The data set is streamed.
        return data_set.decode(False)
    view = data_set.with_format(None)  # This makes a cheap copy, whereas `cast` would write every row again.
    view.info.features = features
    return view


def _image_features(feature: Any) -> Iterator[Any]:
    if type(feature).__name__ == "Image":
        yield feature
    if isinstance(feature, Mapping):
        for inner in feature.values():
            yield from _image_features(inner)
    elif getattr(feature, "feature", None):
        yield from _image_features(feature.feature)


def _parquet_batches(path: Path) -> Iterator[Any]:
    parquet = need("pyarrow.parquet", "data", "Reading Parquet")
    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from file.iter_batches(BATCH, use_threads=False)


def _arrow_batches(pyarrow: Any, path: Path) -> Iterator[Any]:
    with pyarrow.OSFile(str(path)) as file:
        whole = file.read(6) == b"ARROW1"
        file.seek(0)
        reader = pyarrow.ipc.open_file(file) if whole else pyarrow.ipc.open_stream(file)
        yield from map(reader.get_batch, range(reader.num_record_batches)) if whole else reader


def _decoded(value: Any, kind: Any) -> Any:
    """Parse the JSON text in which Arrow holds values of no fixed type."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    return value
