"""All of a run but its episodes: curves, settings, the verdict and the findings."""

import contextlib
import math
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from burnish.core.errors import BurnishError, first_line
from burnish.core.records import Metrics
from burnish.core.references import PASSED_ON, is_placeholder, is_reference
from burnish.data.text import read_text
from burnish.report.findings import FEWEST_STEPS, TRAINED_ON, find, headline
from burnish.store.folder import describe_change
from burnish.viewer.reading import MISSHAPEN, Confined, parsed, portable, stamp, whole_lines

END_STEPS = 4  # at each end of the training curve
END_SHARE = 5  # an end is a fifth of it


@dataclass(frozen=True)
class Verdict:
    state: Literal["good", "bad", "unclear"]
    title: str
    evidence: list[str]


@dataclass(frozen=True)
class _Level:
    value: float
    low: float
    high: float
    when: str

    def side_of(self, other: "_Level") -> int:
        """1 if it is clearly above, -1 if clearly below. The two intervals combine as in Newcombe's method."""
        under, over = sorted((self, other), key=lambda level: level.value)
        clear = over.value - under.value > math.hypot(over.value - over.low, under.high - under.value)
        return 0 if not clear else 1 if over is self else -1


def judge(metrics: Sequence[Metrics], evals: Sequence[Metrics]) -> Verdict:
    trained, tested = headline(metrics), headline(evals)
    ends, levels = _ends(metrics, trained), _evaluations(evals, tested)
    evidence = [_change(f"Evaluation {tested}", levels[0], levels[-1])] if levels[1:] else []
    if seen := evals[-1].get(TRAINED_ON) if evals else None:
        evidence.append(f"That evaluation is a training score: {seen} of its tasks are trained on.")
    evidence += [_change(f"Training {trained}", *ends)] if ends else []
    training = _better(trained) * ends[1].side_of(ends[0]) if ends else 0
    if levels[1:]:
        sign, (first, *_, last) = _better(tested), levels
        best = max(levels, key=lambda level: sign * level.value)
        if sign * best.side_of(first) > 0 and sign * last.side_of(best) < 0:
            return Verdict("bad", "Learnt, then fell back", [_change(f"Evaluation {tested}", best, last), *evidence])
        if side := sign * last.side_of(first):
            return Verdict("good", "Learning", evidence) if side > 0 else Verdict("bad", "Getting worse", evidence)
        if training > 0:
            return Verdict("unclear", "Better in training, but not clearly in evaluation", evidence)
    if training:
        if training < 0:
            return Verdict("bad", "Getting worse in training", evidence)
        return Verdict("good", "Learning, by its training curve", evidence)
    if evidence:
        return Verdict("unclear", "No clear change", evidence)
    return Verdict("unclear", "Too early to tell", [f"That takes two evaluations, or {2 * END_STEPS} steps."])


def _better(name: str) -> int:
    return 1 if name == "reward" else -1


def _evaluations(evals: Sequence[Metrics], name: str) -> list[_Level]:
    whole = (row for row in evals if all(math.isfinite(row.get(key, math.nan)) for key in (name, "low", "high")))
    return [_Level(row[name], row["low"], row["high"], f"step {row['step']}") for row in whole]


def _ends(metrics: Sequence[Metrics], name: str) -> tuple[_Level, _Level] | None:
    rows = [row for row in metrics if math.isfinite(row.get(name, math.nan))]
    if len(rows) < 2 * END_STEPS:
        return None
    count = max(len(rows) // END_SHARE, END_STEPS)
    # The noise is judged from one step to the next, since the spread about a mean would count the trend itself.
    variance = fmean((after[name] - before[name]) ** 2 for before, after in pairwise(rows)) / 2
    margin = 2 * math.sqrt(variance / count)

    def level(some: Sequence[Metrics]) -> _Level:
        mean = fmean(row[name] for row in some)
        return _Level(mean, mean - margin, mean + margin, f"steps {some[0]['step']} to {some[-1]['step']}")

    return level(rows[:count]), level(rows[-count:])


def _change(what: str, before: _Level, after: _Level) -> str:
    noise = "beyond" if after.side_of(before) else "within"
    return f"{what}: {before.value:.3g} ({before.when}) → {after.value:.3g} ({after.when}), {noise} the noise."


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
