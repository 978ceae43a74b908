"""This module puts a model in a folder that may hold a user's files, or be a mount point or a working directory.

A folder that exists is never replaced. The model is written to a folder inside it, and moved up file by file.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.store import durable

CARD = "README.md"  # The hub shows this file as the model card.
STAGING = f"new{durable.PARTIAL}"
MOVES = f"moves{durable.PARTIAL}"  # lists the files of an export for as long as only some of them are in place
# A loader takes a folder for a model or a run by one of these, so they are the last to come and the first to go.
CONFIGS = ("config.json", "adapter_config.json", "model_index.json", "run.json")
_WEIGHTS = re.compile(r"model(-\d{5}(-of-\d{5})?)?\.safetensors(\.index\.json)?")


@contextlib.contextmanager
def updating_model(folder: Path, only_missing: bool) -> Iterator[Path]:
    """Yield a path to write a run's model to. Its files then replace those of the earlier model, and no others."""
    if not folder.is_dir():
        with durable.replacing(folder) as partial:
            yield partial
        return
    with durable.staging(staging := folder / STAGING, folder):
        yield staging
        durable.sync(staging)
        new = set(durable.files_in(staging))
        old = {name for name in new if (folder / name).exists()}
        if only_missing:  # The folder already has this very model, so every file that is there stays as it is.
            new -= old
        else:
            old |= {Path(path.name) for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)}
            for name in reversed(_configs_last(old)):
                (folder / name).unlink()
        _move_up(folder, new)


@contextlib.contextmanager
def exporting_to(folder: Path) -> Iterator[Path]:
    """Yield a path to write an export to. `folder` must be new, or empty but for what a killed export left."""
    if folder.is_dir():
        with durable.writing(folder):
            _undo_export(folder)
    if folder.is_file() or any(not entry.name.endswith(durable.PARTIAL) for entry in folder.glob("*")):
        raise BurnishError(f"{folder} is already in use. Export to a new or empty folder.")
    if not folder.is_dir():
        with durable.replacing(folder) as partial:
            yield partial
        return
    with durable.staging(staging := folder / STAGING, folder):
        yield staging
        durable.sync(staging)
        names = set(durable.files_in(staging))
        durable.replace_file(folder / MOVES, json.dumps({str(name): _stamp(staging / name) for name in names}))
        try:
            _move_up(folder, names)
        except BaseException:
            _undo_export(folder)
            raise
    durable.delete(folder / MOVES)


def names_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def _undo_export(folder: Path) -> None:
    """Delete the files that an unfinished export moved into a folder, but for any that were changed since."""
    if (folder / MOVES).is_file():
        moved = json.loads((folder / MOVES).read_bytes())
        own = {name for name in durable.files_in(folder) if moved.get(str(name)) == _stamp(folder / name)}
        durable.delete_files(folder, reversed(_configs_last(own)))
        for parent in sorted({parent for name in moved for parent in Path(name).parents[:-1]}, reverse=True):
            with contextlib.suppress(OSError):  # It may have been made for a file that never came.
                (folder / parent).rmdir()
    durable.sweep(folder)


def _move_up(folder: Path, names: set[Path]) -> None:
    for name in _configs_last(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / STAGING / name).replace(folder / name)
    for parent in {parent for name in names for parent in name.parents}:
        durable.sync(folder / parent, below=False)


def _configs_last(names: set[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (str(name) in CONFIGS, name))


def _stamp(path: Path) -> list[int]:
    """Return a file's size and time, which tell it from a later file of the same name and survive a move."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]
