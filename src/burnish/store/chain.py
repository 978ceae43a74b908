"""A run whose model another run starts from."""

import hashlib
import os
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.store.folder import RunFolder

SAMPLES, SAMPLE_BYTES = 256, 256  # of each file of weights


def trained_model(name: str | os.PathLike[str]) -> str:
    """The model that a run's folder stands for. Any other name stays as it is."""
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
    if not folder.model.is_dir():
        raise BurnishError(
            f"{folder.model} was deleted. Write it again with `burnish export {folder.path} DEST`, and name DEST."
        )
    return str(folder.model)


def mark_weights(model: str) -> str | None:
    """A digest of samples from all over a model folder's weights. A hub name has none."""
    names = "*/*model*" if Path(model, "model_index.json").is_file() else "*model*"  # a pipeline has one for each part
    files = [file for suffix in ("safetensors", "bin") for file in sorted(Path(model).glob(f"{names}.{suffix}"))]
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as weights:
            for sample in range(SAMPLES):
                weights.seek(sample * file.stat().st_size // SAMPLES)
                digest.update(weights.read(SAMPLE_BYTES))
    return digest.hexdigest() if files else None


def check_base(folder: RunFolder, model: str) -> None:
    """For a run that leaves some weights untrained: they are in no checkpoint, so they must not have changed."""
    was, now = folder.about().get("base"), mark_weights(model)
    if was and now and was != now:
        raise BurnishError(
            f"The weights in {model} have changed since the run in {folder.path} began, and its checkpoints hold only "
            "the part that it trained. Put back the same model, or start a new run with another `out`."
        )
