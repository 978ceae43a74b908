"""This module estimates the disk space that a run will need, and refuses a run that cannot fit."""

import logging
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.config.base import RunConfig
from burnish.core.errors import BurnishError
from burnish.core.images import Picture
from burnish.core.protocols import Credit, State
from burnish.core.records import Group
from burnish.store.checkpoints import Shards
from burnish.store.episodes import StepEncoder, encode_groups
from burnish.store.folder import RunFolder

log = logging.getLogger("burnish")
COPIES_IN_A_CHECKPOINT = 3  # of each trained weight: itself, and Adam's two moments


@dataclass(frozen=True)
class DiskNeed:
    """A DiskNeed is what the remaining steps of a run will add to its folder, in bytes."""

    steps: int
    checkpoint: int
    held: int  # checkpoints, at the most, while another is being written
    kept: int  # at the end
    model: int
    present: int = 0  # in the checkpoints that are there already, whose place the new ones take
    step_episodes: int = 0
    step_tasks: int = 0  # with their pictures. A task that comes again takes nothing
    base: int = 0  # the starting model, where it is kept by a copy and not by links

    @classmethod
    def of(cls, config: RunConfig, state: State, model: int | None, evaluates: bool, start: int = 0) -> "DiskNeed":
        """Estimate a run's need from its learner's `state`. `model` is the size of model/, if that is known."""
        checkpoint = sum(getattr(value, "nbytes", 0) for value in state.values())
        adapters = getattr(getattr(config, "lora", None), "rank", 0)
        if model and not adapters and any(isinstance(value, Shards) for value in state.values()):
            checkpoint = COPIES_IN_A_CHECKPOINT * model  # Other processes hold the tensors.
        settings = config.checkpoint
        saves = (math.ceil(config.steps / settings.every) if settings.every else 1) + bool(start)
        keeps_best, every = evaluates and settings.best is not False, getattr(getattr(config, "eval", None), "every", 0)
        saves += config.steps // every if keeps_best and every else 0
        saves = min(saves, config.steps)
        kept = settings.keep + keeps_best + bool(start)  # That of a finished run stays until its model is replaced.
        model = checkpoint // COPIES_IN_A_CHECKPOINT if model is None else model
        return cls(config.steps - start, checkpoint, min(saves, kept + 1), min(saves, kept), model)

    @property
    def weights(self) -> int:
        return max(self.held * self.checkpoint, self.kept * self.checkpoint + self.model) + self.base - self.present

    @property
    def total(self) -> int:
        return self.weights + self.steps * self.step_episodes

    def with_episodes(self, groups: Any) -> "DiskNeed":
        """Return the need if every step's episodes are as large as these. Only a language model's are counted."""
        if not (isinstance(groups, list) and all(isinstance(group, Group) for group in groups)):
            return self
        pictures: set[Picture] = set()
        files = StepEncoder(pictures.add).encode(1, encode_groups(groups))
        tasks = len(files.shared) + sum(len(picture.data) for picture in pictures)
        return replace(self, step_episodes=len(files.lines) + len(files.calls or b""), step_tasks=tasks)

    def described(self) -> str:
        parts = [f"checkpoints ({self.held} of {_size(self.checkpoint)})", f"the model ({_size(self.model)})"]
        if self.base:
            parts.append(f"a copy of the starting model ({_size(self.base)})")
        if self.step_episodes:
            parts.append(f"episodes ({self.steps} steps of {_size(self.step_episodes)})")
        return f"{_size(self.total)} at the peak, for {', '.join(parts)}"

    def shortage(self, path: Path) -> str | None:
        """Return why the run cannot fit in this folder, and what to do; or None if it can."""
        if (free := free_bytes(path)) >= self.total:
            return None
        fixes = ["Free some space", "set `out` to a folder on a larger disk"]
        if replace(self, held=min(self.held, 2), kept=1).total <= free:
            fixes.append("set checkpoint.keep = 1 and checkpoint.best = false")
        if self.step_episodes and (fitting := (free - self.weights) // self.step_episodes) > 0:
            fixes.append(f"take at most {fitting * 3 // 4 or 1} steps, which leaves room for longer episodes")
        advice = ", or ".join(fixes)
        return f"The run needs {self.described()}, but the disk of {path} has {_size(free)} free. {advice}."


class CheckingRoom:
    """This wraps a credit, to refuse a run that the disk cannot hold: at once for weights, at step 1 for episodes."""

    def __init__(self, credit: Credit[Any, Any], need: DiskNeed, folder: RunFolder, may_stop: bool) -> None:
        """Check the weights now. With `may_stop`, a callback may end the run, whose `steps` are then only a limit."""
        present = sum(path.stat().st_size for path in folder.checkpoints.glob("step-*/**/*") if path.is_file())
        self._credit, self._folder, self._may_stop = credit, folder, may_stop
        self._need: DiskNeed | None = replace(need, present=present)  # until the first batch has been seen
        if need.steps and (shortage := replace(need, present=present).shortage(folder.path)):
            raise BurnishError(shortage)

    async def __call__(self, groups: Any) -> Any:
        need, self._need = self._need, None
        if need is not None and (shortage := need.with_episodes(groups).shortage(self._folder.path)):
            if not self._may_stop:
                raise BurnishError(shortage)
            log.warning("Unless on_step ends the run early, the disk will fill up. %s", shortage)
        return await self._credit(groups)

    def state_dict(self) -> State:
        return self._credit.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._credit.load_state_dict(state)


def disk_report(need: DiskNeed, path: Path) -> str:
    """Return a dry run's lines about the disk of a run in this folder."""
    lines = [f"Disk: {need.described()}"]
    if need.step_tasks:
        lines.append(f"Evaluations add their episodes, and a step's tasks {_size(need.step_tasks)} when they are new.")
    return "\n".join([*lines, *filter(None, [need.shortage(path)])])


def free_bytes(path: Path) -> int:
    """Return the free space of the disk that a folder is on, or will be on once it exists."""
    usage = shutil.disk_usage(next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists()))
    return usage.free if usage.total else 2**63  # Some network file systems report no size at all.


def _size(count: int) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
