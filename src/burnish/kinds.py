"""The kinds of run. This is the only place that lists them.

Each kind is a package with a config.py, which holds its settings, and a commands.py, which runs it.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from burnish.config import validate as validation
from burnish.config.base import Layer, RunConfig
from burnish.control.config import ControlConfig
from burnish.core.errors import BurnishError, suggestion
from burnish.core.records import Metrics
from burnish.diffusion.config import DiffusionConfig
from burnish.language.config import LanguageConfig
from burnish.loop.job import Job, RunStep
from burnish.report.display import Display
from burnish.store.folder import RunFolder

KINDS: dict[str, type[RunConfig]] = {kind.KIND: kind for kind in (LanguageConfig, DiffusionConfig, ControlConfig)}


class Commands(Protocol):
    """Each kind's commands.py has these functions. `config` is of that kind's own class."""

    def train(self, config: Any, job: Job) -> None: ...

    def evaluate(self, config: Any, display: Display, at: RunStep | None, rows: Path | None) -> Metrics:
        """Score `config.model`, which is a run's step if `at` is given. Only a language model is given `rows`."""

    def write_checkpoint(self, config: Any, folder: RunFolder, step: int, to: Path, adapter: bool, dtype: str) -> None:
        """Write a checkpoint of a run in the form of its model/, or with `adapter` in that of its adapter/."""


def kind_of(layer: Mapping[str, Any]) -> type[RunConfig]:
    """Return the config class of the kind of run that some settings ask for."""
    kind = str(layer.get("kind", "language"))
    if kind not in KINDS:
        raise BurnishError(f"kind is {kind!r:.60}.{suggestion(kind.lower(), KINDS)} Choose from {', '.join(KINDS)}.")
    return KINDS[kind]


def validate(layer: Layer) -> Any:
    """Return the config of whichever kind of run a layer is for."""
    return validation.validate(kind_of(layer), layer, KINDS.values())


def commands_of(config: RunConfig) -> Commands:
    """Import the commands of a config's kind. That waits until now because they may load torch."""
    return importlib.import_module(f"burnish.{config.KIND}.commands")
