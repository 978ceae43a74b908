"""A dry run: one step of the loop, of which nothing is kept."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from burnish.core.records import Metrics
from burnish.loop.disk import DiskNeed, disk_report
from burnish.loop.recorder import RunHooks
from burnish.report.display import Display, clock
from burnish.report.findings import long_wait, why_idle

SHOWN = ("reward", "loss", "episodes", "failed", "truncated", "tool_calls", "constant_groups", "drift", "grad_norm")


class DryRunRecorder:
    """A DryRunRecorder takes the place of the Recorder. It prints what one step showed, and writes nothing."""

    def __init__(
        self,
        hooks: RunHooks[Any],
        steps: int,
        display: Display,
        on_step: Callable[[Metrics], Any] | None,
        disk: DiskNeed,
        out: Path,
    ) -> None:
        self._disk, self._out = disk, out
        self._hooks, self._steps, self._display, self._on_step = hooks, steps, display, on_step
        self._began = 0.0
        self._metrics: Metrics = {}

    @contextlib.asynccontextmanager
    async def run(self, steps: range) -> AsyncIterator[None]:
        self._began = time.perf_counter()
        yield

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with self._hooks.measure(name, self._metrics):
            yield

    async def step(self, step: int, groups: Any, stats: Metrics) -> bool:
        metrics, say = self._metrics, self._display.say
        metrics |= self._hooks.summarise(groups, 0) | stats | {"seconds": time.perf_counter() - self._began}
        for paragraph in self._hooks.show(groups):
            say(f"\n{paragraph}")
        say("\nOne step: " + ", ".join(f"{name} {metrics[name]:.3g}" for name in SHOWN if name in metrics))
        if cause := why_idle(metrics):
            say(f"It taught nothing: {cause}. A step that teaches takes longer than this one.")
        seconds = metrics["seconds"]
        phases = [f"{name[8:]} {value:.1f} s" for name, value in metrics.items() if name.startswith("seconds/")]
        say(f"Time: {seconds:.1f} s ({', '.join(phases)})")
        if advice := long_wait(seconds):
            say(advice)
        say(f"Expected: {clock(self._steps * seconds)} for {self._steps} steps, plus evaluations and checkpoints")
        peak = max(value for name, value in metrics.items() if name.startswith("memory/"))
        say(f"Memory: {peak / 1e9:.1f} GB at the peak, in this process")
        say(f"{disk_report(self._disk.with_episodes(groups), self._out)}\nNothing was saved.")
        if self._on_step is not None:
            self._on_step(metrics)
        return True
