"""The overview holds all that the page shows of a run but its episodes: curves, settings, verdict and findings."""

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

END_STEPS = 4  # the fewest steps that are averaged at each end of the training curve
END_SHARE = 5  # In a longer run, each end is a fifth of the curve.


@dataclass(frozen=True)
class Verdict:
    """A Verdict says whether a run is learning, with the evidence."""

    state: Literal["good", "bad", "unclear"]
    title: str
    evidence: list[str]


@dataclass(frozen=True)
class _Estimate:
    value: float
    low: float
    high: float
    when: str

    def side_of(self, other: "_Estimate") -> int:
        """Return 1 if this value is clearly above the other, -1 if clearly below, or else 0, by Newcombe's method."""
        under, over = sorted((self, other), key=lambda level: level.value)
        if over.value - under.value > math.hypot(over.value - over.low, under.high - under.value):
            return 1 if over is self else -1
        return 0


def judge(metrics: Sequence[Metrics], evals: Sequence[Metrics]) -> Verdict:
    trained, tested = headline(metrics), headline(evals)
    whole = (row for row in evals if all(math.isfinite(row.get(key, math.nan)) for key in (tested, "low", "high")))
    levels = [_Estimate(row[tested], row["low"], row["high"], f"step {row['step']}") for row in whole]
    ends = _ends(metrics, trained)
    evidence = [_change(f"Evaluation {tested}", levels[0], levels[-1])] if len(levels) > 1 else []
    if evals and (seen := evals[-1].get(TRAINED_ON)):
        evidence.append(f"That evaluation is a training score: {seen} of its tasks are trained on.")
    evidence += [_change(f"Training {trained}", *ends)] if ends else []
    training_sign, sign = (1 if name == "reward" else -1 for name in (trained, tested))  # Only a reward should rise.
    training = training_sign * ends[1].side_of(ends[0]) if ends else 0
    if len(levels) > 1:
        first, *_, last = levels
        best = max(levels, key=lambda level: sign * level.value)
        if sign * best.side_of(first) > 0 and sign * last.side_of(best) < 0:
            return Verdict("bad", "Learnt, then fell back", [_change(f"Evaluation {tested}", best, last), *evidence])
        if side := sign * last.side_of(first):
            return Verdict("good", "Learning", evidence) if side > 0 else Verdict("bad", "Getting worse", evidence)
        if training > 0:
            return Verdict("unclear", "Better in training, but not clearly in evaluation", evidence)
    if training < 0:
        return Verdict("bad", "Getting worse in training", evidence)
    if training > 0:
        return Verdict("good", "Learning, by its training curve", evidence)
    if evidence:
        return Verdict("unclear", "No clear change", evidence)
    return Verdict("unclear", "Too early to tell", [f"That takes two evaluations, or {2 * END_STEPS} steps."])


def _ends(metrics: Sequence[Metrics], name: str) -> tuple[_Estimate, _Estimate] | None:
    rows = [row for row in metrics if math.isfinite(row.get(name, math.nan))]
    if len(rows) < 2 * END_STEPS:
        return None
    count = max(len(rows) // END_SHARE, END_STEPS)
    # The noise is judged from one step to the next, since the spread about a mean would count the trend itself.
    variance = fmean((after[name] - before[name]) ** 2 for before, after in pairwise(rows)) / 2
    margin = 2 * math.sqrt(variance / count)

    def level(some: Sequence[Metrics]) -> _Estimate:
        mean = fmean(row[name] for row in some)
        return _Estimate(mean, mean - margin, mean + margin, f"steps {some[0]['step']} to {some[-1]['step']}")

    return level(rows[:count]), level(rows[-count:])


def _change(what: str, before: _Estimate, after: _Estimate) -> str:
    noise = "beyond" if after.side_of(before) else "within"
    return f"{what}: {before.value:.3g} ({before.when}) → {after.value:.3g} ({after.when}), {noise} the noise."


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
    with contextlib.suppress(BurnishError, OSError, *MISSHAPEN):  # `_status` has said what is wrong with run.json.
        if folder.about()["format"] == 1:
            config = _without_own_text(config)
        if (last := folder.finished_step()) is not None:
            metrics, evals = ([row for row in rows if row["step"] <= last] for rows in (metrics, evals))
        changes = folder.about().get("changes", ())
        notes += [describe_change(each) for each in changes if not last or each["step"] <= last]
    for path in filter(folder.escapes, (folder.metrics_file, folder.evals_file, folder.episodes, folder.images)):
        notes.append(f"{path.name} is a link out of the run, which is not followed.")
    try:
        verdict, findings = asdict(judge(metrics, evals)), list(map(asdict, find(metrics, evals, config)))
    except MISSHAPEN as error:
        verdict, findings = asdict(judge([], [])), []
        notes.append(f"The run could not be judged: {type(error).__name__}, {first_line(error)}.")
    tested = _columns(evals)
    tested |= {f"{headline(evals)}_{end}": tested.pop(end) for end in ("low", "high") if end in tested}
    return {
        "name": name,
        "status": status,
        "notes": notes,
        "settings": portable(dict(_leaves(config))),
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
    """Turn rows of metrics into a column for each metric, with None at a step that lacks it."""
    columns: dict[str, list[float | str | None]] = {"step": [None] * len(rows)}
    for index, row in enumerate(rows):
        for name, value in row.items():
            if name not in columns:
                columns[name] = [None] * len(rows)
            columns[name][index] = value if math.isfinite(value) else portable(value)
    return columns
