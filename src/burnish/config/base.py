"""The settings that every kind of run has."""

from collections.abc import Collection
from datetime import date
from typing import ClassVar

from pydantic import Field

from burnish.core.errors import BurnishError, suggestion
from burnish.core.references import TASKS_FORMAT
from burnish.core.settings import PathText, Settings
from burnish.store.settings import CheckpointSettings, SinkSettings


def known_method(method: str, methods: Collection[str], lacking: str = "there is") -> str:
    if (name := method.lower()) not in methods:
        raise ValueError(f"{lacking} none called {method}.{suggestion(name, methods)} Choose from {', '.join(methods)}")
    return name


class RunConfig(Settings):
    CHOSEN: ClassVar[tuple[str, ...]] = ("device", "threads")  # automatically, once, and then stored
    MAY_CHANGE: ClassVar[tuple[str, ...]] = ()  # on a resume, besides those; a name that ends in a dot is a section
    MODELS: ClassVar[tuple[str, ...]] = ()  # These name models, which a resume compares by their contents.

    kind: str = "language"
    """What is trained: language, diffusion or control. Each has its own settings: burnish train --kind KIND --help."""
    steps: int = Field(default=100, ge=1)
    """Batches of tasks, which are reshuffled and reused."""
    seed: int = 0
    """Fixes the order of the tasks and everything that is sampled."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """cpu, cuda or cuda:N. auto is a GPU if there is one."""
    threads: int | None = Field(default=None, ge=1)
    """CPU threads for tensor work. Unset, it is torch's choice."""
    profile: bool = False
    """Write a trace of the first step to trace.json in the run folder, for Perfetto or chrome://tracing."""
    out: PathText | None = None
    """The run folder. Unset, it is a new one under runs/."""
    resume: bool = False
    """Go on with the run in out, or start it if there is none. Otherwise a used folder is refused."""
    quiet: bool = False
    """Show only warnings."""
    tasks_format: int = Field(default=TASKS_FORMAT, ge=1, le=TASKS_FORMAT, exclude=True)  # No setting: a run's own.
    began: date | None = Field(default=None, exclude=True)  # Nor is this, the date that chat templates are given.
    commits: dict[str, str] = Field(default={}, exclude=True)  # Nor is this, the commit of each hub model by its name.
    checkpoint: CheckpointSettings = CheckpointSettings()
    sinks: SinkSettings = SinkSettings()

    def unread(self) -> dict[str, str]:
        """The settings that this run never reads, each with what it would take. They are refused, and not stored."""
        return {}

    def check_for_training(self) -> None:
        """Refuse what makes sense only in an evaluation."""
        if self.resume and self.out is None:
            raise BurnishError("resume needs to know where the run is. Set `out` to its folder.")
