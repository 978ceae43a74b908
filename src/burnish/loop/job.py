"""This module holds what the caller of a run asks for, besides the settings."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.base import Layer
from burnish.core.records import Metrics
from burnish.report.display import Display
from burnish.store.folder import RunFolder


@dataclass(frozen=True)
class Job:
    """A Job says where a run is written, and who watches it."""

    folder: RunFolder
    display: Display
    on_step: Callable[[Metrics], Any] | None = None
    dry: bool = False  # whether to take one step and keep nothing
    out: Path = Path()  # where the real run would be written, if this is a dry run
    with_lora: Callable[[Layer], Any] | None = None  # gives the config with other `lora` settings; None on a resume
