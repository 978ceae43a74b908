"""A run folder has one writer at a time, which holds the folder's lock."""

import contextlib
import json
import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import psutil
from filelock import FileLock, Timeout

from burnish.core.errors import BurnishError, NothingScored, shortened
from burnish.core.images import Picture
from burnish.core.records import Metrics
from burnish.store import durable
from burnish.store.blanking import Blanker
from burnish.store.episodes import STORED, StepEncoder, calls_file, file_name, forget_shared
from burnish.store.folder import FORMAT, RunFolder, Status, read_lines
from burnish.store.model_folder import updating_model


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
    """A RunWriter writes a run folder, and locks it while entered. The lock is released if the process dies."""

    def __init__(self, folder: RunFolder, private_texts: Iterable[str] = ()) -> None:
        """`private_texts` are blanked in every error that is written."""
        self._folder, self._blank = folder, Blanker(private_texts)
        self._place: os.stat_result | None = None  # identifies the folder while it is locked
        self._found: tuple[dict[str, Any], str] | None = None  # the run.json and the config that a resumed run had
        self._lock = FileLock(folder.lock_file, timeout=1, thread_local=False)  # Readers hold it for an instant.
        self._about: dict[str, Any] = {"format": FORMAT}
        self._kept: dict[str, str] = {}  # the names of the images' files, by digest
        self._encoder: StepEncoder | None = None

    def __enter__(self) -> Self:
        with durable.writing(self.folder.path):
            self.folder.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise BurnishError(
                    f"Another process is writing the run in {self.folder.path}. Wait for it to end, or stop it."
                ) from None
            self._place = self.folder.path.stat()
        return self

    def __exit__(self, *_: object) -> None:
        self._place = None
        self._lock.release()

    @property
    def folder(self) -> RunFolder:
        """Return the run's folder. If the folder is renamed while it is locked, the run follows it."""
        if self._place is not None and not self._is_at(self._folder.path):
            self._follow()
        return self._folder

    def _is_at(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return self._place is not None and os.path.samestat(path.stat(), self._place)
        return False

    def _follow(self) -> None:
        """Find the moved folder by its open lock file, and update the RunFolder in place for all who share it."""
        files = (Path(file.path) for file in psutil.Process().open_files())
        found = [file.parent for file in files if file.name == self._folder.lock_file.name and self._is_at(file.parent)]
        if found:
            vars(self._folder).update(vars(RunFolder(found[0])))
        elif not self._folder.lock_file.is_file():  # Some network file systems renumber a folder that has not moved.
            raise BurnishError(
                f"The folder {self._folder.path} was deleted, or moved to another disk, while the run was writing it. "
                "If it was moved, go on with `burnish resume` in its new place."
            )

    def begin(self, config: str, **about: Any) -> None:
        if self.folder.resumable:
            self._about = self.folder.about() | {"format": FORMAT}
            self._about.setdefault("tasks_format", 1)
            self._found = dict(self._about), self.folder.config_file.read_text(encoding="utf-8")
            for path in (self.folder.metrics_file, self.folder.evals_file):
                read_lines(path)  # A damaged log is refused before anything changes.
        elif self.folder.holds_run:  # The settings of a failed start must never pass for those of this run.
            self.write_config(config)
        self._about.pop("error", None)
        self.note(status="running", **about)
        self.write_config(config)

    def put_back(self, keep_notes: bool = False) -> None:
        """Undo `begin` for a resumed run, so that it has its earlier settings and status again."""
        assert self._found is not None
        about, config = self._found
        self.write_config(config)
        self._about = self._about if keep_notes else dict(about)
        self.note(status=about["status"])

    @property
    def running(self) -> bool:
        return self._about.get("status") == "running"

    def note(self, **about: Any) -> None:
        """Update these fields of run.json."""
        durable.replace_file(self.folder.about_file, json.dumps(self._about | about, indent=2) + "\n")
        self._about |= about

    def forget(self, field: str) -> None:
        """Remove a field of run.json, if it is there."""
        if self._about.pop(field, None) is not None:
            self.note()

    def fail(self, error: BaseException) -> None:
        """Mark the run as failed, and keep the error that ended it."""
        message = str(error) if isinstance(error, BurnishError) else f"{type(error).__name__}: {error}"
        of_an_episode = error.traceback if isinstance(error, NothingScored) else None
        texts = {"message": message, "traceback": of_an_episode or "".join(traceback.format_exception(error))}
        self.note(status="failed", error={name: self._blank(shortened(text)) for name, text in texts.items()})

    def write_config(self, config: str) -> None:
        durable.replace_file(self.folder.config_file, config)

    def log(self, metrics: Metrics, episodes: Iterable[Any], evaluation: bool = False) -> None:
        """Write a step's episodes and then its metrics, so that every step in the metrics has its episodes."""
        step, episodes = int(metrics["step"]), map(self._with_error_blanked, episodes)
        self._encoder = self._encoder or StepEncoder(self._keep, self.folder.shared_file)
        files, path = self._encoder.encode(step, episodes), self.folder.episodes_file(step, evaluation)
        if files.calls is not None:  # These go before the lines that refer to them.
            with durable.replacing(calls_file(path)) as partial:
                partial.write_bytes(files.calls)
        if files.shared:
            durable.append(self.folder.shared_file, files.shared)
        durable.replace_file(path, files.lines)
        log_file = self.folder.evals_file if evaluation else self.folder.metrics_file
        durable.append(log_file, durable.json_lines([metrics]))

    def add_to_evaluations(self, figures: Metrics) -> None:
        """Add these metrics to each evaluation that is already logged."""
        rows = (row | figures for row in read_lines(self.folder.evals_file))
        durable.replace_file(self.folder.evals_file, durable.json_lines(rows))

    def _with_error_blanked(self, row: Any) -> Any:
        if not (isinstance(row, dict) and row.get("error")):
            return row
        return row | {name: self._blank(row[name]) for name in ("error", "traceback") if row.get(name)}

    def _keep(self, picture: Picture) -> dict[str, str]:
        """Store a picture once, and return the JSON object that refers to its file."""
        if (name := self._kept.get(picture.digest)) is None:
            name = file_name(picture)
            if not (self.folder.images / name).is_file():
                with durable.replacing(self.folder.images / name) as partial:
                    partial.write_bytes(picture.data)
            self._kept[picture.digest] = name
        return {STORED: f"{self.folder.images.name}/{name}"}

    def write_model(self, saves: Mapping[str, Callable[[Path], None]], step: int, status: Status) -> None:
        """End the run by writing `model/` and any folders beside it. `saves` maps each folder's name to its writer."""
        same_step = self._about.get("model_step") == step
        with contextlib.ExitStack() as stack:
            for name, save in saves.items():
                save(stack.enter_context(updating_model(self.folder.path / name, only_missing=same_step)))
            if not same_step:  # `model_step` is unset while one model replaces another, so it is never wrong.
                self.note(model_step=None)
        self.note(status=status, model_step=step)

    def rewind(self, step: int) -> None:
        """Delete what was logged after a step, since the later steps will be run again. With 0, delete all the logs."""
        last_kept = step or -1
        if (self._about.get("model_step") or 0) > step:
            self.note(model_step=None)
        for path in (self.folder.metrics_file, self.folder.evals_file):
            durable.replace_file(path, durable.json_lines(row for row in read_lines(path) if row["step"] <= last_kept))
        for path in (*self.folder.episodes.glob("*-[0-9]*.jsonl"), *self.folder.episodes.glob("*-[0-9]*.npz")):
            kind, _, number = path.stem.partition("-")
            is_ours = kind in ("step", "eval") and number.isdigit() and number == f"{int(number):06}"
            if is_ours and int(number) > last_kept:
                with durable.writing(path):
                    path.unlink()
        forget_shared(self.folder.shared_file, last_kept)
        self._encoder = None  # It may know of lines that are gone.
        for folder in (self.folder.path, self.folder.episodes, self.folder.checkpoints, self.folder.tasks):
            durable.sweep(folder)
        durable.sweep(self.folder.images)
        durable.delete(self.folder.handover)
