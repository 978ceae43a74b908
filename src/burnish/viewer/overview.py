"""The overview holds all that the page shows of a run but its episodes: curves, settings and health."""

import contextlib
import math
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, first_line
from burnish.core.records import Metrics
from burnish.core.references import PASSED_ON, is_placeholder, is_reference
from burnish.data.text import read_text
from burnish.report.findings import headline
from burnish.report.health import judge
from burnish.store.folder import describe_change
from burnish.viewer.reading import MISSHAPEN, Confined, is_scored, parsed, portable, stamp, whole_lines


def names_of(folders: Sequence[Confined]) -> list[str]:
    """Name the runs by as few of the last parts of their paths as tell them apart."""
    paths = [folder.path.parts for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    depth = next(depth for depth in depths if len({parts[-depth:] for parts in paths}) == len(set(paths)))
    return [str(Path(*parts[-depth:])) for parts in paths]


def version(folder: Confined) -> str:
    """Return a string that changes whenever the run's overview does."""
    files = folder.about_file, folder.config_file, folder.metrics_file, folder.evals_file, folder.episodes
    return ":".join([_status(folder, []), *map(stamp, files)])


def overview(folder: Confined, name: str) -> dict[str, Any]:
    notes: list[str] = []
    status, config = _status(folder, notes), _read_config(folder, notes)
    metrics, evals = (_read_log(folder, path, notes) for path in (folder.metrics_file, folder.evals_file))
    about, changes, parent = {}, [], None
    with contextlib.suppress(BurnishError, OSError, *MISSHAPEN):  # `_status` has said what is wrong with run.json.
        if (about := folder.about())["format"] == 1:
            config = _without_own_text(config)
        if (last := folder.finished_step()) is not None:
            metrics, evals = ([row for row in rows if row["step"] <= last] for rows in (metrics, evals))
        made = (each for each in about.get("changes", ()) if not last or each["step"] <= last)
        changes = [{"step": each["step"], "setting": each["setting"], "text": describe_change(each)} for each in made]
        notes += [each["text"] for each in changes]
        if "parent" in about:
            parent = "This is a branch of the run {run}, from its step {step}.".format_map(about["parent"])
    if status == "interrupted" and about.get("status") == "running":
        notes.append("The process was killed, and left no error. A lack of memory is a common cause.")
    for path in filter(folder.escapes, (folder.metrics_file, folder.evals_file, folder.episodes, folder.images)):
        notes.append(f"{path.name} is a link out of the run, which is not followed.")
    try:
        health = judge(metrics, evals, config, about)
    except MISSHAPEN as error:
        health = judge([], [], about=about | {"changes": ()})
        notes.append(f"The run could not be judged: {type(error).__name__}, {first_line(error)}.")
    trained, tested = _columns(metrics), _columns(evals)
    if not is_scored(config):  # With no reward, every group is constant.
        trained.pop("constant_groups", None)
    tested |= {f"{headline(evals)}_{end}": tested.pop(end) for end in ("low", "high") if end in tested}
    return {
        "name": name,
        "status": status,
        "notes": notes,
        "parent": parent,
        "settings": portable(dict(_leaves(config))),
        "headlines": [headline(rows) for rows in (evals, metrics) if rows],
        "train": trained,
        "evals": tested,
        "counts": [name for name, column in trained.items() if _is_count(column)],
        "from_data": "truncated_away" in trained | tested,  # Only a run that reads its replies from rows logs that.
        "scored": is_scored(config),
        "changes": portable(changes),
        "health": portable(asdict(health)),
        "batches": folder.batches(),
    }


def _status(folder: Confined, notes: list[str]) -> str:
    try:
        return folder.status()
    except (BurnishError, OSError) as error:
        notes.append(str(error))
        return "unreadable"


def _read_config(folder: Confined, notes: list[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path)) if (path := folder.file(folder.config_file)) else {}
    except (BurnishError, ValueError) as error:
        notes.append(f"config.toml cannot be read: {first_line(error)}.")
        return {}


def _without_own_text(value: Any, hidden: bool = False) -> Any:
    """Hide the text that a run of format 1 gave to the user's functions. It may be secret, and reports are shared."""
    if isinstance(value, list):
        return [_without_own_text(item, hidden) for item in value]
    if not isinstance(value, dict):
        return "<text, not shown>" if hidden and value and isinstance(value, str) else value
    name = value.get("name")
    is_own = isinstance(name, str) and (is_reference(name) or is_placeholder(name))
    return {
        key: _without_own_text(item, hidden or key in PASSED_ON or (is_own and key not in ("name", "label")))
        for key, item in value.items()
    }


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _read_log(folder: Confined, path: Path, notes: list[str]) -> list[Metrics]:
    rows, damaged = [], []
    for number, (_, line) in enumerate(whole_lines(folder.file(path)), 1):
        if (row := parsed(line)) and type(row.get("step")) is int:
            rows.append({name: value for name, value in row.items() if isinstance(value, int | float)})
        elif line.strip():
            damaged.append(number)
    if damaged:
        notes.append(f"{path.name}: line {damaged[0]} is damaged. Such lines are left out: {len(damaged)} in all.")
    return rows


def _columns(rows: list[Metrics]) -> dict[str, list[float | str | None]]:
    """Turn rows of metrics into a column for each metric. At a step that lacks it, a count is 0 and a mean is None."""
    columns: dict[str, list[float | str | None]] = {"step": [None] * len(rows)}
    for index, row in enumerate(rows):
        for name, value in row.items():
            if name not in columns:
                columns[name] = [None] * len(rows)
            columns[name][index] = value if math.isfinite(value) else portable(value)
    return {name: [each or 0 for each in column] if _is_count(column) else column for name, column in columns.items()}


def _is_count(column: list[float | str | None]) -> bool:
    """Return whether a column holds counts. A run logs those as integers, and every mean as a float."""
    return all(type(value) is int for value in column if value is not None)
