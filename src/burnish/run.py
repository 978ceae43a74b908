"""This module defines Run, through which users read a run folder."""

import contextlib
import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from burnish.config.stored import stored_layer
from burnish.core.errors import BurnishError
from burnish.core.records import LEFT_OUT, Episode, Metrics
from burnish.core.targets import Array
from burnish.kinds import commands_of, validate
from burnish.store import durable
from burnish.store.episodes import StepReader, decode_episode, token_table
from burnish.store.folder import RunFolder, Status, read_lines
from burnish.store.model_folder import updating_model


class Run:
    """A Run reads a run folder, even while that folder is being written."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(Path(folder).expanduser().absolute())
        self._folder.about()

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        """Return the run's folder, so that a run can be the next one's model."""
        return str(self.folder)

    @property
    def folder(self) -> Path:
        return self._folder.path

    @property
    def model(self) -> Path:
        """Return the folder of the model and its tokenizer, which plain transformers loads once the run has ended.

        A LoRA run's adapter is merged into its base when you first ask for this.
        """
        folder = self._folder
        while self._can_merge():
            with durable.writing(folder.model), contextlib.suppress(Timeout), FileLock(folder.lock_file, timeout=1):
                if step := self._can_merge():  # Another process may have had the lock, to merge or to train on.
                    with updating_model(folder.model, only_missing=False) as staged:
                        commands_of(self.config).write_checkpoint(self.config, folder, step, staged, False, "fp32")
        return folder.model

    def _can_merge(self) -> int | None:
        """Return the step of an adapter that has not been merged, unless the run is being trained further."""
        return self._folder.model_step() if self._folder.unmerged and self.status != "running" else None

    @property
    def config(self) -> Any:
        """Return every setting, with the automatic ones as they were chosen."""
        return validate(stored_layer(self._folder))

    @property
    def status(self) -> Status:
        """Return running, finished, stopped (by on_step), interrupted (by a signal or a kill) or failed."""
        return self._folder.status()

    def metrics(self) -> list[Metrics]:
        """Return a dict for each step, from step 1."""
        return self._folder.logged(self._folder.metrics_file)

    def evals(self) -> list[Metrics]:
        """Return a dict for each evaluation: `step`, the mean `reward`, and its 95% interval from `low` to `high`."""
        return self._folder.logged(self._folder.evals_file)

    def episodes(self, step: int, *, evaluation: bool = False, left_out: bool = False) -> list[Any]:
        """Return the episodes of a step, group by group, or with `evaluation` those of the evaluation after it.

        `left_out` adds what was sampled for no group: stragglers, and calls that no episode claimed. Each is an
        `Episode`, or in a diffusion or control run a dict.
        """
        path = self._folder.episodes_file(step, evaluation)
        if not path.is_file():
            steps = [row["step"] for row in (self.evals() if evaluation else self.metrics())]
            known = f"Choose from {steps if evaluation else f'1 to {len(steps)}'}." if steps else "There are none yet."
            raise BurnishError(f"{self.folder} has no episodes for step {step}. {known}")
        if stored_layer(self._folder).get("kind", "language") != "language":
            return read_lines(path)
        rows = StepReader(self._folder, path).rows()
        return [decode_episode(row, self.folder) for row in rows if left_out or row["dropped"] not in LEFT_OUT]

    def tokens(self, step: int, *, evaluation: bool = False) -> dict[str, Array]:
        """Return the tokens that a language model sampled in a step, as columns that `pandas.DataFrame` takes.

        They are `episode` (its place in `episodes(step)`), `call`, `position`, `id`, `sampler_logp`, `version`,
        `advantage` and `drift`. A number that was not recorded is NaN.
        """
        episodes = self.episodes(step, evaluation=evaluation)
        if not all(isinstance(episode, Episode) for episode in episodes):
            raise BurnishError(f"{self.folder} is not a language model's run, so it has no tokens. Use episodes().")
        return token_table(episodes)
