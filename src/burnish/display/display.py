"""Plain lines: what a run shows in a log or a notebook, and the ending that every display shares."""

import contextlib
import re
import shlex
import sys
import textwrap
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from burnish.core.figures import TRAINED_ON, headline
from burnish.core.records import Metrics

RECENT_STEPS = 10
PACES = {"sampled_tokens": "tokens", "unique_tokens": "tokens", "env_steps": "steps"}  # the first that a run has


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.steps = 0
        self.history: list[Metrics] = []

    def say(self, line: str) -> None:
        if not self._quiet:
            try:
                encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
                print(line.encode(encoding, "replace").decode(encoding), flush=True)
            except OSError:  # the reader went away, which is no reason to lose a run
                self._quiet = True

    @contextlib.contextmanager
    def following(self, history: Sequence[Metrics], steps: int) -> Iterator[None]:
        """Show a run that has these steps behind it."""
        self.history, self.steps = list(history), steps
        yield

    def phase(self, name: str) -> None:
        """The run has begun to do something else."""

    def step(self, metrics: Metrics, example: str | None) -> None:
        self.history.append(metrics)
        self.show_step(example and one_line(example))

    def show_step(self, example: str | None) -> None:
        metrics, name = self.history[-1], headline(self.history)
        figure = f"{name} {metrics[name]:.3f}" if name in metrics else f"no {name} yet"
        parts = [f"step {metrics['step']:>{len(str(self.steps))}}/{self.steps}", figure, self.speed()]
        self.say("  ".join([*parts, f"{self.time_left()} left", *([] if example is None else [f'"{example[:60]}"'])]))

    def evaluation(self, scores: Metrics) -> None:
        self.say(f"eval at step {scores['step']}: {describe_scores(scores)}")
        self.by_domain(scores)

    def by_domain(self, scores: Metrics) -> None:
        for prefix in (name.removesuffix("low") for name in scores if re.fullmatch(r"domain/[^/]+/low", name)):
            own = {name.removeprefix(prefix): value for name, value in scores.items() if name.startswith(prefix)}
            self.say(f"  {prefix.split('/')[1]}: {describe_scores(own)}")

    def finding(self, title: str, evidence: str, advice: str) -> None:
        self.say(printable(f"finding: {title}. {evidence} {advice}"))

    def speed(self) -> str:
        metrics = self.history[-1]
        paces = (
            f"{metrics[name] / metrics['seconds']:,.0f} {unit}/s" for name, unit in PACES.items() if name in metrics
        )
        return next(paces, f"{metrics['seconds']:.3g} s/step")

    def time_left(self) -> str:
        pace = fmean(metrics["seconds"] for metrics in self.history[-RECENT_STEPS:])
        return clock(pace * (self.steps - self.history[-1]["step"]))

    def finish(self, evals: Sequence[Metrics], model: Path, usage: Callable[[str], str]) -> None:
        seconds = sum(row["seconds"] for row in self.history)
        self.say(f"\nTrained {len(self.history)} step{'s' * (len(self.history) != 1)} in {clock(seconds)}.")
        if evals:
            self.say(f"Before: {describe_scores(evals[0])}\nAfter:  {describe_scores(evals[-1])}")
        elif curve := self.curve():
            self.say(
                f"Training {headline(self.history)}: {curve[0]:.3f} before, {curve[-1]:.3f} after. "
                "Set eval.tasks or eval.hold_out for a held-out score."
            )
        self.say(f"The model is in {shown(model)}. Load it with:\n\n{textwrap.indent(usage(shown(model)), ' ' * 4)}")

    def curve(self) -> list[float]:
        history = self.history[:]
        name = headline(history)
        return [metrics[name] for metrics in history if name in metrics]

    def saved(self, step: int, folder: Path, by_script: bool) -> None:
        how = "run the script again with resume=True" if by_script else f"burnish resume {shlex.quote(shown(folder))}"
        self.say(f"Saved at step {step}. To go on: {how}" if step else f"No step was taken. To start again: {how}")


def describe_scores(scores: Metrics) -> str:
    passes = [f", {name} {value:.3f}" for name, value in scores.items() if name.startswith("pass@")]
    interval = f"95% interval {scores['low']:.3f} to {scores['high']:.3f}"
    figure = f"{scores['reward']:.3f}" if "reward" in scores else f"loss {scores['loss']:.3f}"
    others = "".join(f", {name} {scores[name]:.3f}" for name in ("accuracy", "divergence") if name in scores)
    seen = f". It is a training score: {scores[TRAINED_ON]} of the tasks are trained on" if TRAINED_ON in scores else ""
    return f"{figure} ({interval}, {scores['tasks']} tasks){others}" + "".join(passes) * (len(passes) > 1) + seen


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes}:{second:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def printable(text: str) -> str:
    """With its lines kept, and whatever else a terminal would obey spelt out."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """A model's text, with nothing in it that a terminal would obey."""
    return " ".join("".join(" " if unicodedata.category(char)[0] == "C" else char for char in text[:400]).split())
