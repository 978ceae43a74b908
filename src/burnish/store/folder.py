"""This module lays out a run folder and reads it. Reading is safe while the run is written, and after a kill."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout

from burnish.core.errors import BurnishError

FORMAT = 2
ADAPTER_CONFIG = "adapter_config.json"
Status = Literal["running", "finished", "stopped", "interrupted", "failed"]
SAMPLES, SAMPLE_BYTES = 256, 256  # `fingerprint_weights` reads this many samples, of this size, from each file.
_SCORED_BY = re.compile(
    r"(domains\.[^.]+\.)?(reward|env|group_reward|tools|reward_weights)|(chat|dpo|kto|orpo|simpo|distill|video)\..*|seed"
    r"|eval\.(tasks|samples|temperature|shuffle_images|episodes|greedy)|odt\.target_return"
    r"|rollout\.(max_(tokens|episode_tokens|episode_steps|turns|seconds)|top_k|top_p|stop)"
)


class RunFolder:
    """A RunFolder names the files of one run, and reads its status and logs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.about_file = path / "run.json"
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.evals_file = path / "evals.jsonl"
        self.lock_file = path / ".lock"
        self.episodes = path / "episodes"
        self.shared_file = self.episodes / "tasks.jsonl"
        self.images = path / "images"
        self.checkpoints = path / "checkpoints"
        self.tasks = path / "tasks"
        self.seen_file = path / "trained-on.npz"  # digests of the tasks of this run, and of the runs before it
        self.trace_file = path / "trace.json"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.base = path / "base"  # the starting model's weights, if the run keeps them
        self.start = path / "start"  # the adapter that the run began with, if it began with one
        self.handover = path / "handover.partial"  # Weights pass to samplers here. A resume deletes any that are left.

    @property
    def holds_run(self) -> bool:
        return self.about_file.is_file() and self.config_file.is_file()

    @property
    def resumable(self) -> bool:
        """Return whether the folder holds a run to go on with. One that failed before its first step does not count."""
        if not self.holds_run:
            return False
        failed = self.about()["status"] == "failed"
        return not failed or any(self.checkpoints.glob("step-*")) or bool(read_lines(self.metrics_file))

    def file(self, path: Path) -> Path | None:
        """Return the path if it names a file that may be read."""
        return path if path.is_file() else None

    def tasks_file(self, setting: str) -> Path:
        return self.tasks / f"{setting}.jsonl"

    def episodes_file(self, step: int, evaluation: bool = False) -> Path:
        return self.episodes / f"{'eval' if evaluation else 'step'}-{step:06}.jsonl"

    def about(self) -> dict[str, Any]:
        """Return run.json: the format version, the status, the tasks' fingerprints and the step that `model/` holds."""
        if not self.holds_run:
            state = "has no run.json and config.toml" if self.path.is_dir() else "does not exist"
            raise BurnishError(f"The run folder {self.path} {state}. Name a folder that `burnish train` wrote.")
        try:
            about = json.loads(self.about_file.read_bytes())
            newer = about["format"] > FORMAT
            if not newer and (about["status"] not in get_args(Status) or not isinstance(about["fingerprints"], dict)):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise BurnishError(f"{self.about_file} is damaged. Restore it from a copy of the run.") from None
        if newer:
            raise BurnishError(f"{self.path} has format {about['format']}, newer than {FORMAT}. Upgrade burnish.")
        return about

    def logged(self, path: Path) -> list[dict[str, Any]]:
        """Return the rows of the metrics or the evaluations, without those of a failed attempt to extend the run."""
        last = self.finished_step()
        return [row for row in read_lines(path) if last is None or row["step"] <= last]

    def model_step(self) -> int | None:
        """Return the step of the weights in model/ and adapter/, or None if neither has them."""
        return self.about().get("model_step") if self.model.is_dir() or self.holds_adapter else None

    @property
    def holds_adapter(self) -> bool:
        """Return whether adapter/ has a language model's trained weights. In format 1 it may be of another step."""
        return (self.adapter / ADAPTER_CONFIG).is_file() and self.about()["format"] > 1

    @property
    def unmerged(self) -> bool:
        """Return whether the trained weights are only in adapter/, since nobody has asked for a merged model."""
        return self.holds_adapter and not (self.model / "config.json").is_file()

    def finished_step(self) -> int | None:
        """Return the last step of a finished run, or None. A failed attempt to extend it may have saved later steps."""
        about = self.about()
        return about.get("model_step") if about["status"] == "finished" else None

    def scored_alike_since(self) -> int:
        """Return the first step since which evaluations are scored alike. Earlier scores are not comparable."""
        rescored = (change for change in self.changes() if changes_scores(change["setting"], change.get("now")))
        return max((change["step"] for change in rescored), default=0)

    def changes(self) -> list[dict[str, Any]]:
        """Return the changes of settings, without those of a failed attempt to extend the run."""
        about = self.about()
        last = self.finished_step() if about.get("undone") else None
        return [change for change in about.get("changes", ()) if last is None or change["step"] <= last]

    def status(self) -> Status:
        if self.about()["status"] == "running" and self._locked():
            return "running"
        status = self.about()["status"]  # Read it again, since the writer may have ended meanwhile.
        return "interrupted" if status == "running" else status

    def _locked(self) -> bool:
        try:
            with FileLock(self.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # A read-only copy has no writer.
            return False


def changes_scores(setting: str, now: object = None) -> bool:
    """Return whether the same weights could get another score in an evaluation once a setting has changed to `now`."""
    if setting == "method":  # These are scored by their own loss, and all others by a reward.
        return now in ("sft", "distill", "dpo", "orpo", "simpo")
    return _SCORED_BY.fullmatch(setting) is not None


def describe_change(change: Mapping[str, Any]) -> str:
    """Return a sentence about one of the `changes` of a run."""
    rescored = changes_scores(str(change["setting"]), change.get("now"))
    scores = ", so scores from before and after it cannot be compared" if rescored else ""
    was, now = ("none" if value is None else json.dumps(value) for value in map(change.get, ("was", "now")))
    values = f" from {was} to {now}" if "was" in change else ""
    return f"{change['setting']} changed at step {change['step']}{values}{scores}."


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a JSON Lines log. A last line with no line end was cut short, and is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
            if not isinstance(rows[-1], dict):
                raise ValueError
        except ValueError:
            raise BurnishError(f"{path}, line {number} is damaged. Restore the file, or delete that line.") from None
    return rows


def trained_model(name: str | os.PathLike[str]) -> str:
    """Return the path of a run's adapter or else its model, given its folder. Any other name is returned as it is."""
    folder = RunFolder(Path(name))
    # Path.is_file raises for a name that is too long.
    if not (name and os.path.isdir(name) and folder.holds_run):  # noqa: PTH112
        return os.fspath(name)
    if (status := folder.status()) not in ("finished", "stopped"):
        going_on = "Wait for it" if status == "running" else f"Finish it with `burnish resume {folder.path}`"
        raise BurnishError(
            f"The run in {folder.path} is {status}, so its newest model is not written yet. {going_on}, "
            f"or write its last checkpoint with `burnish export {folder.path} DEST` and name DEST."
        )
    has_its_base = folder.base.is_dir() or not folder.about().get("base")  # One on the hub has no fingerprint.
    if folder.unmerged or (folder.holds_adapter and has_its_base):
        return str(folder.adapter)
    if not folder.model.is_dir():
        raise BurnishError(
            f"{folder.model} was deleted. Write it again with `burnish export {folder.path} DEST`, and name DEST."
        )
    return str(folder.model)


def fingerprint_weights(model: str | Path) -> str | None:
    """Return a digest of samples from all over a model folder's weights, or None for a name on the hub."""
    names = "*/*model*" if Path(model, "model_index.json").is_file() else "*model*"  # A pipeline has subfolders.
    files = [file for suffix in ("safetensors", "bin") for file in sorted(Path(model).glob(f"{names}.{suffix}"))]
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as weights:
            for sample in range(SAMPLES):
                weights.seek(sample * file.stat().st_size // SAMPLES)
                digest.update(weights.read(SAMPLE_BYTES))
    return digest.hexdigest() if files else None


def check_base(folder: RunFolder, model: str) -> None:
    """Raise if the base model has changed since the run began. Weights that are not trained are in no checkpoint."""
    was, now = folder.about().get("base"), fingerprint_weights(model)
    if was and now and was != now:
        raise BurnishError(
            f"The weights in {model} have changed since the run in {folder.path} began, and its checkpoints hold only "
            "the part that it trained. Put back the same model, or start a new run with another `out`."
        )
