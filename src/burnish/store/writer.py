"""The one writer of a run folder."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from burnish.core.errors import BurnishError
from burnish.core.media import Picture
from burnish.core.records import Metrics
from burnish.store import durable, steps
from burnish.store.episodes import STORED, file_name
from burnish.store.folder import FORMAT, RunFolder, Status, read_lines


def check_unused(folder: RunFolder) -> None:
    """Refuse a folder that holds anything but what a start that failed or was killed leaves behind."""
    if folder.resumable:
        going = "is being written by another process" if folder.status() == "running" else "already holds a run"
        raise BurnishError(f"The folder {folder.path} {going}. Choose another `out`, or set resume = true to go on.")
    if folder.holds_run or not folder.path.exists():
        return
    if not folder.path.is_dir():
        raise BurnishError(f"{folder.path} is a file. Set `out` to a new or empty folder.")
    names = {entry.name.removesuffix(durable.PARTIAL) for entry in folder.path.iterdir()}
    first_written = {path.name for path in (folder.lock_file, folder.about_file, folder.config_file)}
    if names and not (folder.lock_file.name in names and names <= first_written):
        raise BurnishError(f"The folder {folder.path} holds files that are not a run. Set `out` to a new or empty one.")


class RunWriter:
    """Holds the folder's lock while entered. The system releases that lock if the process dies."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._lock = FileLock(folder.lock_file, timeout=1, thread_local=False)  # a reader holds it for an instant
        self._about: dict[str, Any] = {"format": FORMAT}
        self._kept: dict[str, str] = {}  # the names of the images' files, by digest
        self._encoder: steps.StepEncoder | None = None

    def __enter__(self) -> Self:
        with durable.writing(self.folder.path):
            self.folder.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise BurnishError(
                    f"Another process is writing the run in {self.folder.path}. Wait for it to end, or stop it."
                ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def begin(self, config: str, **about: Any) -> None:
        if self.folder.resumable:
            self._about = self.folder.about()
            for path in (self.folder.metrics_file, self.folder.evals_file):
                read_lines(path)  # a damaged log is refused before anything changes
        elif self.folder.holds_run:  # the settings of a failed start must never pass for those of this run
            self.write_config(config)
        self.note(status="running", **about)
        self.write_config(config)

    @property
    def running(self) -> bool:
        return self._about.get("status") == "running"

    def note(self, **about: Any) -> None:
        durable.replace_file(self.folder.about_file, json.dumps(self._about | about, indent=2) + "\n")
        self._about |= about

    def write_config(self, config: str) -> None:
        durable.replace_file(self.folder.config_file, config)

    def log(self, metrics: Metrics, episodes: Iterable[Any], evaluation: bool = False) -> None:
        """The episodes go first, so that every step in the metrics has them."""
        step = int(metrics["step"])
        self._encoder = self._encoder or steps.StepEncoder(self._keep, self.folder.shared_file)
        files, path = self._encoder.encode(step, episodes), self.folder.episodes_file(step, evaluation)
        if files.calls is not None:  # These go before the lines that refer to them.
            with durable.replacing(steps.calls_file(path)) as partial:
                partial.write_bytes(files.calls)
        if files.shared:
            durable.append(self.folder.shared_file, files.shared)
        durable.replace_file(path, files.lines)
        durable.append(
            self.folder.evals_file if evaluation else self.folder.metrics_file, durable.json_lines([metrics])
        )

    def add_to_evaluations(self, figures: Metrics) -> None:
        """Give these figures to each evaluation that is already logged."""
        rows = (row | figures for row in read_lines(self.folder.evals_file))
        durable.replace_file(self.folder.evals_file, durable.json_lines(rows))

    def _keep(self, picture: Picture) -> dict[str, str]:
        """Store it once, and give what refers to it."""
        if (name := self._kept.get(picture.digest)) is None:
            name = file_name(picture)
            if not (self.folder.images / name).is_file():
                with durable.replacing(self.folder.images / name) as partial:
                    partial.write_bytes(picture.data)
            self._kept[picture.digest] = name
        return {STORED: f"{self.folder.images.name}/{name}"}

    def write_model(self, save: Callable[[Path], None], step: int, status: Status) -> None:
        """End the run. `model_step` is unset while one model replaces another, so it never names the wrong one."""
        with durable.replacing(self.folder.model) as partial:
            save(partial)
            self.note(model_step=None)
        self.note(status=status, model_step=step)

    def rewind(self, step: int) -> None:
        """Forget what was logged after a step, which is about to be done again. With 0, forget everything."""
        last_kept = step or -1
        if (self._about.get("model_step") or 0) > step:
            self.note(model_step=None)
        for path in (self.folder.metrics_file, self.folder.evals_file):
            durable.replace_file(path, durable.json_lines(row for row in read_lines(path) if row["step"] <= last_kept))
        for path in (*self.folder.episodes.glob("*-[0-9]*.jsonl"), *self.folder.episodes.glob("*-[0-9]*.npz")):
            kind, _, number = path.stem.partition("-")
            if kind in ("step", "eval") and number.isdigit() and int(number) > last_kept:
                with durable.writing(path):
                    path.unlink()
        steps.forget_shared(self.folder.shared_file, last_kept)
        self._encoder = None  # It may know of lines that are gone.
        for folder in (self.folder.path, self.folder.episodes, self.folder.checkpoints, self.folder.tasks):
            durable.sweep(folder)
        durable.sweep(self.folder.images)
