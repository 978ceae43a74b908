"""This module reads rows from Parquet, Arrow and the `datasets` package, a batch at a time."""

import copy
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, first_line, need
from burnish.data.names import PaddedRow
from burnish.data.text import Rows, read_text

BATCH = 128


def file_rows(path: Path, parquet: bool) -> Rows:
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
