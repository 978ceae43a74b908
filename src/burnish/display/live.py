"""The display for a terminal, redrawn in place."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from burnish.core.figures import headline
from burnish.core.records import Metrics
from burnish.display.display import Display

WIDTH = 30  # of the bar and the curve, where there is room
BESIDE = 45  # columns for the words on their lines
BARS = "▁▂▃▄▅▆▇█"


class LiveDisplay(Display):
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
        table.width = max(self._console.width - 3, 1)  # an echoed ^C that wrapped would leave a stale line behind
        table.add_column(style="bold", width=6)
        table.add_column(no_wrap=True, overflow="ellipsis", ratio=1)
        table.add_row("step", progress)
        if curve := self.curve():
            line = Text.assemble((sparkline(curve, width).ljust(width), "green"), f"  {curve[-1]:.3f}")
            table.add_row(headline(history).partition("/")[0], line)
            table.add_row("speed", self.speed())
        if self._example is not None:
            table.add_row("reply", Text(self._example, style="italic"))
        return table


def sparkline(values: Sequence[float], width: int) -> str:
    """The whole run, averaged down to fit."""
    count = min(len(values), width)
    means = [fmean(values[i * len(values) // count : (i + 1) * len(values) // count]) for i in range(count)]
    low, span = min(means), (max(means) - min(means)) or 1
    return "".join(BARS[round((mean - low) / span * (len(BARS) - 1))] for mean in means)
