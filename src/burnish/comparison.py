"""This module compares two evaluations task by task, from the files of rows that they wrote."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from burnish.core.errors import BurnishError, suggestion
from burnish.core.plain import as_json
from burnish.core.records import is_message, text_of
from burnish.data.names import as_data, as_flag, column, has_column
from burnish.data.sources import read_rows
from burnish.report.display import one_line, printable
from burnish.rollout.evaluation import Z, half_width

SHOWN = 10  # the flipped tasks that are printed in each direction
PROMPT_WIDTH = 90
_WANTED = ("prompt", "reply", "reward", "key")
Placed = tuple[str, Mapping[str, Any]]  # a row, after its place in its file


@dataclass(frozen=True)
class Pair:
    """A Pair is one task in two evaluations, A and B."""

    prompt: Any  # as A has it
    a: float  # the mean score of the task's episodes in A, without those that failed
    b: float  # the same in B
    replies_a: list[str]  # the replies of those episodes in A
    replies_b: list[str]  # the same in B
    domain: str = ""

    @property
    def change(self) -> float:
        """Return `b` less `a`, or 0 if they differ only by rounding."""
        return 0.0 if math.isclose(self.a, self.b, rel_tol=1e-9, abs_tol=1e-9) else self.b - self.a


@dataclass(frozen=True)
class Comparison:
    """A Comparison says how evaluation B differs from evaluation A on the same tasks. Print it for a summary."""

    metric: str  # the column that was compared
    pairs: list[Pair] = field(repr=False)  # the tasks that have a score in both, in A's order
    a: float  # A's mean over those tasks, each of which counts once
    b: float  # the same for B
    difference: float  # `b` less `a`
    low: float  # the lower end of the difference's paired 95% interval
    high: float  # its upper end
    left_out: dict[str, int]  # the tasks that are `only_in_a`, `only_in_b`, or `unscored` in either
    failed: tuple[int, int]  # the episodes of the shared tasks that failed in A, and in B

    @classmethod
    def _of(cls, metric: str, pairs: list[Pair], left_out: dict[str, int], failed: tuple[int, int]) -> "Comparison":
        a, b = fmean(pair.a for pair in pairs), fmean(pair.b for pair in pairs)
        return cls(metric, pairs, a, b, fmean(pair.change for pair in pairs), *paired_interval(pairs), left_out, failed)

    @property
    def tasks(self) -> int:
        """Return the number of tasks that were compared."""
        return len(self.pairs)

    @property
    def flipped(self) -> list[Pair]:
        """Return the tasks whose scores differ, with the largest change first."""
        return sorted((pair for pair in self.pairs if pair.change), key=lambda pair: -abs(pair.change))

    @property
    def domains(self) -> dict[str, "Comparison"]:
        """Return the comparison of each named domain's pairs. Only the whole counts what failed or was left out."""
        names = sorted({pair.domain for pair in self.pairs} - {""})
        own = {name: [pair for pair in self.pairs if pair.domain == name] for name in names}
        return {name: self._of(self.metric, pairs, {}, (0, 0)) for name, pairs in own.items()}

    def summary(self, shown: int | None = SHOWN) -> str:
        """Return the comparison as text, with at most `shown` flipped tasks in each direction, or with None all."""
        lines = [f"{self.metric} {self._figures()}"]
        lines += [f"  {name}: {each._figures()}" for name, each in self.domains.items()]
        if self.low <= 0 <= self.high:
            lines.append("The interval includes 0, so these tasks do not show a difference.")
        else:
            lines.append(f"B's {self.metric} is {'higher' if self.low > 0 else 'lower'} than A's.")
        causes = {"only_in_a": "only in A", "only_in_b": "only in B", "unscored": "with no score in A or in B"}
        if left_out := [f"{count} {causes[cause]}" for cause, count in self.left_out.items() if count]:
            lines.append(f"Tasks left out: {', '.join(left_out)}.")
        if any(self.failed):
            lines.append(f"Failed episodes, which are in no mean: {self.failed[0]} in A, {self.failed[1]} in B.")
        for heading, sign in (("Rose", 1), ("Fell", -1)):
            moved = [pair for pair in self.flipped if pair.change * sign > 0]
            more = f" (the {shown} largest)" if shown is not None and len(moved) > shown else ""
            lines.append(f"{heading}: {len(moved)} of {self.tasks}{more}")
            for pair in moved[:shown]:
                lines.append(f"  {pair.a:.5g} -> {pair.b:.5g}  {_excerpt(pair.prompt or pair.replies_a[0])}")
        return printable("\n".join(lines))

    def __str__(self) -> str:
        return self.summary()

    def _figures(self) -> str:
        interval = f"95% interval {self.low:+.3f} to {self.high:+.3f}, {self.tasks} task{'s' * (self.tasks > 1)}"
        return f"{self.a:.3f} in A, {self.b:.3f} in B: {self.difference:+.3f} ({interval})"


@dataclass
class _Episodes:
    """This holds one task's episodes in one file."""

    prompt: Any
    domain: str
    scores: list[float] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    failed: int = 0


def compare(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    /,
    *,
    metric: str | None = None,
    by: str | None = None,
    shared: bool = False,
) -> Comparison:
    """Compare two evaluations on the same tasks, pair by pair.

    Args:
        a: The file that the first evaluation wrote as its `rows`.
        b: That of the second. The difference is B less A.
        metric: The column to compare, such as `reward/NAME`. Unset, it is `reward`, or `loss` for supervised rows.
        by: A column, of the rows or of their tasks, that tells which tasks are the same. Unset, their content does.
        shared: Compare the tasks that both files have, although one has others too.

    Raises:
        BurnishError: If a file cannot be read, or the two are of different tasks.
    """
    files = _read(a), _read(b)
    if metric is None:
        metric = (
            "loss" if all(has_column(rows[0][1], "loss") and not _has(rows, "reward") for rows in files) else "reward"
        )
    if by is None:
        by = "key" if all(has_column(rows[0][1], "key") for rows in files) else "prompt"
    in_a, in_b = (_by_task(name, rows, metric, by) for name, rows in zip((a, b), files, strict=True))
    both = [(episodes, in_b[key]) for key, episodes in in_a.items() if key in in_b]
    left_out = {"only_in_a": len(in_a) - len(both), "only_in_b": len(in_b) - len(both)}
    if not both:
        raise BurnishError(
            f"{a} and {b} have no task in common. Evaluate both models on the same tasks. If only the prompts' wording "
            "differs, name a column that identifies a task, as in --by id."
        )
    if any(left_out.values()) and not shared:
        odd = next(each for own, other in ((in_a, in_b), (in_b, in_a)) for key, each in own.items() if key not in other)
        raise BurnishError(
            f"The evaluations are of different tasks: {len(both)} are in both, {left_out['only_in_a']} only in {a} and "
            f"{left_out['only_in_b']} only in {b}, such as {_excerpt(odd.prompt)!r}. Evaluate both models on the same "
            "tasks, or compare those in both by --shared."
        )
    pairs = [
        Pair(first.prompt, fmean(first.scores), fmean(second.scores), first.replies, second.replies, first.domain)
        for first, second in both
        if first.scores and second.scores
    ]
    if not pairs:
        raise BurnishError(f"No task has a {metric} in both {a} and {b}. Mend what failed, and evaluate again.")
    failed = sum(first.failed for first, _ in both), sum(second.failed for _, second in both)
    return Comparison._of(metric, pairs, left_out | {"unscored": len(both) - len(pairs)}, failed)


def paired_interval(pairs: Sequence[Pair]) -> tuple[float, float]:
    """Return a 95% interval for the mean change: Bonett and Price's if every score is 0 or 1, and otherwise Student's.

    With scores of 0 or 1, Student's is too narrow when few tasks flip, and has no width at all when none does.
    """
    changes = [pair.change for pair in pairs]
    mean, count = fmean(changes), len(changes)
    if {score for pair in pairs for score in (pair.a, pair.b)} <= {0, 1}:
        rose, fell = ((changes.count(sign) + 1) / (count + 2) for sign in (1, -1))
        half = Z * math.sqrt((rose + fell - (rose - fell) ** 2) / (count + 2))
        return max(rose - fell - half, -1.0), min(rose - fell + half, 1.0)
    half = half_width(changes) if count > 1 else math.inf
    return mean - half, mean + half


def _read(name: str | os.PathLike[str]) -> list[Placed]:
    """Read a file of rows, in any format that tasks may have."""
    path, fix = Path(name).expanduser(), "Name a file that `burnish eval RUN --rows FILE.jsonl` wrote."
    if not path.is_file():
        raise BurnishError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. {fix}")
    rows = list(read_rows(str(path.absolute()), "rows", (), _WANTED))
    if not rows:
        raise BurnishError(f"{path} has no rows. {fix}")
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise BurnishError(f"{place}: this is {row!r:.60}, and not an episode's row. {fix}")
    return rows


def _has(rows: Sequence[Placed], name: str) -> bool:
    return any(column(row, name) is not None for _, row in rows)


def _by_task(name: object, rows: Sequence[Placed], metric: str, by: str) -> dict[str, _Episodes]:
    """Gather a file's episodes by task. Rows of the same task count as its samples, wherever they are in the file."""
    if not _has(rows, metric):
        offered = {str(key): None for _, row in rows for key in row if column(row, key) is not None}
        hint = suggestion(metric, offered) or f" Its columns are {', '.join(offered):.200}."
        raise BurnishError(f"No row of {name} has a {metric}.{hint} Choose a column that both files have by --metric.")
    tasks: dict[str, _Episodes] = {}
    for place, row in rows:
        if (identity := column(row, by, f"task.{by}")) is None:
            raise BurnishError(f"{place}: this row has no {by}. Remove it, or match the tasks by another column: --by.")
        new = _Episodes(as_json(as_data(column(row, "prompt"))), str(column(row, "domain") or "").strip())
        episodes = tasks.setdefault(_comparable(identity), new)
        if str(column(row, "outcome")).strip() == "failed":
            episodes.failed += 1
        elif (score := _number(column(row, metric), f"{place}: its {metric}")) is not None:
            episodes.scores.append(score)
            episodes.replies.append(str(row.get("reply") or ""))
        elif metric == "reward":
            episodes.failed += 1
    return tasks


def _comparable(cell: Any) -> str:
    """Return a cell as text that depends neither on white space, nor on the format of the file that held it."""
    value = as_json(as_data(cell))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join((json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else str(value)).split())


def _number(cell: Any, what: str) -> float | None:
    """Return the score in a cell, or None if it has none."""
    if cell is None:
        return None
    try:
        number = float(cell if (flag := as_flag(cell)) is None else flag)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise BurnishError(f"{what} is {cell!r:.60}. Make it a number such as 0.5, or blank if the episode failed.")
    return None if math.isnan(number) else number


def _excerpt(prompt: Any) -> str:
    """Return the start of a prompt, or of its last user message, as one line."""
    if isinstance(prompt, list):
        asked = [message for message in prompt if is_message(message) and message["role"] == "user"]
        prompt = text_of(asked[-1]) if asked else prompt
    line = one_line(str(prompt or ""))
    return line if len(line) <= PROMPT_WIDTH else f"{line[: PROMPT_WIDTH - 3]}..."
