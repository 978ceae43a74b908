"""Finding the wiring of a kind of run. Each is the module of that name here, and is imported only when it is used."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from burnish.core.records import Metrics
from burnish.report.display import Display
from burnish.store.folder import RunFolder


@dataclass(frozen=True)
class Job:
    """Where a run is written, and who watches it."""

    folder: RunFolder
    display: Display
    on_step: Callable[[Metrics], Any] | None = None
    dry: bool = False  # whether to take one step, and keep nothing
    out: Path = Path()  # of a dry run, where the real one would be written


class Wiring(Protocol):
    def train(self, config: Any, job: Job) -> None: ...

    def evaluate(self, config: Any, display: Display) -> Metrics: ...

    def write_checkpoint(self, folder: RunFolder, step: int, destination: Path) -> None:
        """Write a checkpoint of a run in the form of its model/."""


def wiring(kind: str) -> Wiring:
    return importlib.import_module(f"burnish.build.{kind}")
