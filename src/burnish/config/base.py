"""This module defines the settings that every kind of run has."""

from collections.abc import Collection, Mapping
from datetime import date
from typing import Any, ClassVar, Self

from pydantic import Field

from burnish.core.errors import BurnishError, suggestion
from burnish.core.references import TASKS_FORMAT
from burnish.core.settings import PathText, Settings
from burnish.store.settings import CheckpointSettings, SinkSettings

Layer = dict[str, Any]  # nested settings, of which only those that one source sets are present


def known_method(method: str, methods: Collection[str], lacking: str = "there is") -> str:
    """Return a method's name in lower case, or raise ValueError if it is not one of `methods`."""
    if (name := method.lower()) not in methods:
        raise ValueError(f"{lacking} none called {method}.{suggestion(name, methods)} Choose from {', '.join(methods)}")
    return name


def is_under(name: str, *settings: str) -> bool:
    """Return whether a dotted name is one of these settings, or is in one that ends in a dot, which is a section."""
    return any(name == each or (each.endswith(".") and name.startswith(each)) for each in settings)


class RunConfig(Settings):
    """A RunConfig holds every setting of a run. Each kind of run has a subclass, in its own package's config.py."""

    KIND: ClassVar[str]
    # These are chosen automatically when a run starts, and are then stored with it.
    CHOSEN: ClassVar[tuple[str, ...]] = ("device", "threads")
    # These, too, change how a run is watched and laid out, and not what it learns. So a resume does not record them.
    # A name that ends in a dot stands for a whole section.
    UNRECORDED: ClassVar[tuple[str, ...]] = ()
    # These cannot change when a run is resumed, each for its reason. All other settings can.
    FIXED: ClassVar[Mapping[str, str]] = {
        "seed": "the checkpoint's place in the data is a place in that seed's order",
        "data.columns": "it decides what the tasks are",
        "eval.hold_out": "it decides which tasks are trained on, and none of those may be called held out",
        "lora.": "the checkpoint's weights fit only the adapters that it was trained with",
        "optim.betas": "Adam's stored moments are averages at those rates",
    }
    MODELS: ClassVar[tuple[str, ...]] = ()  # These name models, which a resume compares by their contents.
    FROM_PRESET: ClassVar[tuple[str, ...]] = ()  # Settings that begin so are filled in by the method's preset.
    ALIASES: ClassVar[Mapping[str, str]] = {}  # This maps another name for a setting to the setting's own.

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
    # The next four are not settings. They are facts about one run, which its folder keeps.
    tasks_format: int = Field(default=TASKS_FORMAT, ge=1, le=TASKS_FORMAT, exclude=True)  # how rows are read
    began: date | None = Field(default=None, exclude=True)  # the date that chat templates are given
    commits: dict[str, str] = Field(default={}, exclude=True)  # the commit of each hub model, by its name
    kept: dict[str, str] = Field(default={}, exclude=True)  # the folder that is read in place of a model, by its name
    checkpoint: CheckpointSettings = CheckpointSettings()
    sinks: SinkSettings = SinkSettings()

    @classmethod
    def expand(cls, layer: Layer) -> Layer:
        """Return the user's settings laid over the presets that they choose. This comes before validation."""
        return layer

    def settle(self, layer: Layer) -> Self:
        """Return this config with the values that follow from other settings. `layer` is what the user gave."""
        return self

    @classmethod
    def fields_around(cls, name: str) -> dict[str, Any]:
        """Return, by dotted name, the pydantic fields among which a setting of this name is to be looked up."""
        return dict(cls.leaves())

    def heading(self) -> str:
        """Return the comment that opens the run's config.toml."""
        return ""

    def unread(self) -> dict[str, str]:
        """Return the settings that this run never reads, each with the condition under which it would be read.

        Such a setting is refused if it is given, and is not stored.
        """
        return {}

    def why_fixed(self, name: str, before: Self) -> str | None:
        """Return why a run cannot go on with this config's value of a setting in place of `before`'s, or None."""
        return next((reason for fixed, reason in self.FIXED.items() if is_under(name, fixed)), None)

    def stale_choices(self, before: Self) -> tuple[str, ...]:
        """Return those of a run's stored choices that must be made again, now that this config follows `before`."""
        return ()

    def check_for_training(self) -> None:
        """Refuse settings with which a run cannot train, although they may do for an evaluation."""
        if self.resume and self.out is None:
            raise BurnishError("resume needs to know where the run is. Set `out` to its folder.")
