"""All of a run but its episodes: curves, settings, the verdict and the findings."""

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
from burnish.report.findings import FEWEST_STEPS, find, headline
from burnish.store.folder import describe_change
from burnish.viewer.reading import MISSHAPEN, Confined, parsed, portable, stamp, whole_lines
from burnish.viewer.verdict import judge


def names_of(folders: Sequence[Confined]) -> list[str]:
    """As few of the last parts of their paths as tell them apart."""
    paths = [folder.path.parts for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    depth = next(depth for depth in depths if len({parts[-depth:] for parts in paths}) == len(set(paths)))
    return [str(Path(*parts[-depth:])) for parts in paths]


def version(folder: Confined) -> str:
    """Changes whenever the overview does."""
    files = folder.about_file, folder.config_file, folder.metrics_file, folder.evals_file, folder.episodes
    return ":".join([_status(folder, []), *map(stamp, files)])


def overview(folder: Confined, name: str) -> dict[str, Any]:
    notes: list[str] = []
    status, layer = _status(folder, notes), _layer(folder, notes)
    metrics, evals = (_log(folder, path, notes) for path in (folder.metrics_file, folder.evals_file))
    with contextlib.suppress(BurnishError, OSError, *MISSHAPEN):  # `_status` has said what is wrong with run.json.
        if folder.about()["format"] == 1:
            layer = _without_own_text(layer)
        if (last := folder.finished_step()) is not None:
            metrics, evals = ([row for row in rows if row["step"] <= last] for rows in (metrics, evals))
        notes += [
            describe_change(each) for each in folder.about().get("changes", ()) if not last or each["step"] <= last
        ]
    for path in filter(folder.escapes, (folder.metrics_file, folder.evals_file, folder.episodes, folder.images)):
        notes.append(f"{path.name} is a link out of the run, which is not followed.")
    try:
        verdict, findings = asdict(judge(metrics, evals)), list(map(asdict, find(metrics, evals, layer)))
    except MISSHAPEN as error:
        verdict, findings = asdict(judge([], [])), []
        notes.append(f"The run could not be judged: {type(error).__name__}, {first_line(error)}.")
    tested = _columns(evals)
    tested |= {f"{headline(evals)}_{end}": tested.pop(end) for end in ("low", "high") if end in tested}
    return {
        "name": name,
        "status": status,
        "notes": notes,
        "settings": portable(dict(_leaves(layer))),
        "headlines": [headline(rows) for rows in (evals, metrics) if rows],
        "train": _columns(metrics),
        "evals": tested,
        "verdict": verdict,
        "findings": findings,
        "findings_from": FEWEST_STEPS,
        "batches": folder.batches(),
    }


def _status(folder: Confined, notes: list[str]) -> str:
    try:
        return folder.status()
    except (BurnishError, OSError) as error:
        notes.append(str(error))
        return "unreadable"


def _layer(folder: Confined, notes: list[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path)) if (path := folder.file(folder.config_file)) else {}
    except (BurnishError, ValueError) as error:
        notes.append(f"config.toml cannot be read: {first_line(error)}.")
        return {}


def _without_own_text(value: Any, hidden: bool = False) -> Any:
    """Hide the text that a run of format 1 gave to the user's own functions. It may be a secret, and reports travel."""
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


def _leaves(layer: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in layer.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _log(folder: Confined, path: Path, notes: list[str]) -> list[Metrics]:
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
    """A step that lacks a figure has None."""
    columns: dict[str, list[float | str | None]] = {"step": [None] * len(rows)}
    for index, row in enumerate(rows):
        for name, value in row.items():
            if name not in columns:
                columns[name] = [None] * len(rows)
            columns[name][index] = value if math.isfinite(value) else portable(value)
    return columns
