"""This module shows a run's progress: as plain lines in a log or a notebook, or as a live table in a terminal."""

import contextlib
import logging
import re
import shlex
import sys
import textwrap
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from burnish.core.records import Episode, Group, Metrics
from burnish.report.findings import TRAINED_ON, Finding, headline
from burnish.report.health import Health
from burnish.report.trend import Changes, Trend

log = logging.getLogger("burnish")
RECENT_STEPS = 10
THROUGHPUTS = {"sampled_tokens": "tokens", "unique_tokens": "tokens", "env_steps": "steps"}  # in order of preference
GROUPS = 3  # the groups that `exact_episodes` shows
WIDTH = 30  # columns for the progress bar and the curve, where there is room
BESIDE = 45  # columns for the text beside the bar and the curve
BARS = "▁▂▃▄▅▆▇█"


class Display:
    """A Display prints a line for each step, evaluation and finding of a run."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.steps = 0
        self.history: list[Metrics] = []

    def say(self, line: str) -> None:
        if not self._quiet:
            try:
                encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
                print(line.encode(encoding, "replace").decode(encoding), flush=True)
            except OSError:  # A closed output is no reason to lose a run.
                self._quiet = True

    @contextlib.contextmanager
    def following(self, history: Sequence[Metrics], steps: int) -> Iterator[None]:
        """Show, for the length of the block, a run of `steps` steps that has already logged `history`."""
        self.history, self.steps = list(history), steps
        yield

    def phase(self, name: str) -> None:
        """Note what the run is now doing. Only a live display shows it."""

    def step(self, metrics: Metrics, example: str | None) -> None:
        self.history.append(metrics)
        self.show_step(example and one_line(example))

    def show_step(self, example: str | None) -> None:
        metrics, name = self.history[-1], headline(self.history)
        figure = f"{name} {metrics[name]:.3f}" if name in metrics else f"no {name} yet"
        parts = [f"step {metrics['step']:>{len(str(self.steps))}}/{self.steps}", figure, *self.mishaps(), self.speed()]
        quoted = "" if example is None else f'  "{example[:60]}"'
        self.say("  ".join([*parts, f"{self.time_left()} left"]) + quoted)

    def evaluation(self, scores: Metrics) -> None:
        self.say(f"eval at step {scores['step']}: {describe_scores(scores)}")
        self.by_domain(scores)

    def by_domain(self, scores: Metrics) -> None:
        for prefix in (name.removesuffix("low") for name in scores if re.fullmatch(r"domain/[^/]+/low", name)):
            own = {name.removeprefix(prefix): value for name, value in scores.items() if name.startswith(prefix)}
            self.say(f"  {prefix.split('/')[1]}: {describe_scores(own)}")

    def finding(self, finding: Finding) -> None:
        """Print a finding. A quiet display shows only warnings, so there a serious finding is logged as one."""
        text = printable(f"{finding.title}. {finding.evidence} {finding.advice}")
        if self._quiet and finding.serious:
            log.warning("%s", text)
        self.say(f"finding: {text}")

    def verdict(self, health: Health) -> None:
        lines = [*health.evidence, *(f"{finding.title}. {finding.evidence}" for finding in health.findings)]
        if health.findings_from and not health.findings:
            lines.append(f"It is too early for most findings, which are looked for from step {health.findings_from}.")
        self.say(printable("\n  ".join([f"\nVerdict: {health.title}.", *lines])))

    def mishaps(self) -> list[str]:
        """Return phrases for the last step's episodes that were cut off or failed, if a language model had any."""
        metrics = self.history[-1]
        cut = metrics.get("truncated") if "trained_tokens" in metrics else None
        failed = metrics.get("failed")
        return ([f"{cut:.0%} cut off"] if cut else []) + ([f"{failed} failed"] if failed else [])

    def speed(self) -> str:
        metrics = self.history[-1]
        for name, unit in THROUGHPUTS.items():
            if name in metrics:
                return f"{metrics[name] / metrics['seconds']:,.0f} {unit}/s"
        return f"{metrics['seconds']:.3g} s/step"

    def time_left(self) -> str:
        pace = fmean(metrics["seconds"] for metrics in self.history[-RECENT_STEPS:])
        return clock(pace * (self.steps - self.history[-1]["step"]))

    def finish(self, evals: Sequence[Metrics], model: Path, usage: Callable[[str], str], changes: Changes = ()) -> None:
        """Print the scores before and after. Those from before one of the `changes` are left out if they are unlike."""
        run = Trend(self.history, evals, {}, [each for each in changes if each["step"] <= self.last_step()])
        seconds = sum(row["seconds"] for row in self.history)
        self.say(f"\nTrained {len(self.history)} step{'' if len(self.history) == 1 else 's'} in {clock(seconds)}.")
        if run.evals:
            first, last = run.evals[0], run.evals[-1]
            if not run.start or first is not last:
                when = f"Step {first['step']}" if run.start else "Before"
                self.say(f"{when}: {describe_scores(first)}")
            self.say(f"After:  {describe_scores(last)}")
        elif curve := _curve(run.steps):
            when = f"at step {run.first_step}" if run.first_step else "before"
            before = f"{curve[0]:.3f} {when}, " if curve[1:] or not run.first_step else ""
            self.say(
                f"Training {headline(run.steps)}: {before}{curve[-1]:.3f} after. "
                "Set eval.tasks or eval.hold_out for a held-out score."
            )
        self.say(f"The model is in {shown(model)}. Load it with:\n\n{textwrap.indent(usage(shown(model)), ' ' * 4)}")

    def last_step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    def saved(self, step: int, folder: Path, by_script: bool) -> None:
        how = "run the script again with resume=True" if by_script else f"burnish resume {shlex.quote(shown(folder))}"
        self.say(f"Saved at step {step}. To go on: {how}" if step else f"No step was taken. To start again: {how}")


def _curve(history: Sequence[Metrics]) -> list[float]:
    name = headline(history)
    return [metrics[name] for metrics in history if name in metrics]


def describe_scores(scores: Metrics) -> str:
    pass_rates = [f", {name} {value:.3f}" for name, value in scores.items() if name.startswith("pass@")]
    interval = f"95% interval {scores['low']:.3f} to {scores['high']:.3f}"
    figure = f"{scores['reward']:.3f}" if "reward" in scores else f"loss {scores['loss']:.3f}"
    others = "".join(f", {name} {scores[name]:.3f}" for name in ("accuracy", "divergence") if name in scores)
    if len(pass_rates) > 1:
        others += "".join(pass_rates)
    seen = f". It is a training score: {scores[TRAINED_ON]} of the tasks are trained on" if TRAINED_ON in scores else ""
    return f"{figure} ({interval}, {scores['tasks']} tasks){others}{seen}"


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes}:{second:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def printable(text: str) -> str:
    """Return the text with its control characters escaped, except for newlines, so that no terminal obeys them."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """Return the start of a model's text as one line, without control characters."""
    return " ".join("".join(" " if unicodedata.category(char)[0] == "C" else char for char in text[:400]).split())


def exact_episodes(
    detokenise: Callable[[list[int]], str], groups: list[Group], blank: Callable[[str], str] = str
) -> Iterator[str]:
    """Yield the text of the best and worst episode of the first groups, without repeating context already shown.

    `blank` takes private text out of an episode's error.
    """
    for group in groups[:GROUPS]:
        ranked = sorted(group.episodes, key=lambda each: float("-inf") if each.reward is None else each.reward)
        shown: list[list[int]] = []
        for episode in dict.fromkeys([ranked[-1], ranked[0]]):
            answer = f" (its answer is {episode.task['answer']!r:.80})" if "answer" in episode.task else ""
            lines = [f"Task {episode.task_id}{answer}: {_describe_outcome(episode, blank)}"]
            for call in episode.calls:
                context = call.context_ids
                known = max((len(ids) for ids in shown if context[: len(ids)] == ids), default=0)
                if context[known:]:
                    lines += [f"  {'then' if known else 'prompt'}:", _quoted(detokenise(context[known:]))]
                lines += [f"  reply ({len(call.sampled_ids)} tokens):", _quoted(detokenise(call.sampled_ids))]
                shown += [context, context + call.sampled_ids]
            yield "\n".join(lines)


def _describe_outcome(episode: Episode, blank: Callable[[str], str]) -> str:
    if episode.failure:
        return printable(f"failed ({blank(episode.error or episode.failure)})")
    if episode.reward is None:
        return episode.outcome
    parts = ", ".join(f"{name} {value:.3g}" for name, value in episode.rewards.items())
    detail = f" ({parts})" if len(episode.rewards) > 1 else ""
    return printable(f"reward {episode.reward:.3g}{detail}, {episode.outcome}")


def _quoted(text: str) -> str:
    lines = textwrap.indent(printable(text), "    | ", lambda _: True)
    return lines + "    |" if text.endswith("\n") else lines


class LiveDisplay(Display):
    """A LiveDisplay redraws a progress bar, a curve and the latest reply in place, in a terminal."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        # What the user's code prints passes through this console too, and must not be read as markup.
        self._console = Console(file=console.file, force_terminal=True, markup=False, emoji=False, highlight=False)
        self._activity = Spinner("dots")
        self._example: str | None = None

    def say(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    @contextlib.contextmanager
    def following(self, history: Sequence[Metrics], steps: int) -> Iterator[None]:
        # What is written to stderr goes above the display, unless the user has sent it elsewhere.
        live = Live(console=self._console, get_renderable=self._render, redirect_stderr=sys.stderr.isatty())
        with super().following(history, steps), live:
            try:
                yield
            finally:
                self.phase("")

    def phase(self, name: str) -> None:
        self._activity.text = Text(name, style="dim")

    def show_step(self, example: str | None) -> None:
        self._example = example

    def _render(self) -> Table:
        history = self.history[:]
        done = int(history[-1]["step"]) if history else 0
        width = min(max(self._console.width - BESIDE, 5), WIDTH)
        progress = Table.grid(*(Column(no_wrap=True) for _ in range(3)), padding=(0, 2))
        progress.add_row(
            ProgressBar(self.steps, done, width=width),
            f"{done}/{self.steps}" + (f"  {self.time_left()} left" if history and done < self.steps else ""),
            self._activity if self._activity.text else "",
        )
        table = Table.grid(padding=(0, 2))
        table.width = max(self._console.width - 3, 1)  # An echoed ^C that wrapped would leave a stale line behind.
        table.add_column(style="bold", width=6)
        table.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
        table.add_row("step", progress)
        if curve := _curve(history):
            line = Text.assemble((sparkline(curve, width).ljust(width), "green"), f"  {curve[-1]:.3f}")
            table.add_row(headline(history).partition("/")[0], line)
            table.add_row("speed", self.speed())
            if mishaps := self.mishaps():
                table.add_row("", Text(", ".join(mishaps), style="yellow"))
        if self._example is not None:
            table.add_row("reply", Text(self._example, style="italic"))
        return table


def sparkline(values: Sequence[float], width: int) -> str:
    """Draw the values as at most `width` bars, averaging neighbours to fit."""
    count = min(len(values), width)
    means = [fmean(values[i * len(values) // count : (i + 1) * len(values) // count]) for i in range(count)]
    low, span = min(means), (max(means) - min(means)) or 1
    return "".join(BARS[round((mean - low) / span * (len(BARS) - 1))] for mean in means)
