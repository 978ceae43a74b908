"""Writes that a crash leaves either undone or whole."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, first_line

PARTIAL = ".partial"


def json_lines(rows: Iterable[Any], default: Callable[[Any], Any] | None = None) -> str:
    return "".join(json.dumps(row, separators=(",", ":"), default=default) + "\n" for row in rows)


def append(path: Path, text: str) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write a file or folder under. It takes the real name only once all of it is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _delete(partial)
            yield partial
            for written in (*partial.rglob("*"), partial):
                _sync(written)
            if path.is_dir():
                remove(path)
            partial.replace(path)
            _sync(path.parent)
    finally:
        _delete(partial)


@contextlib.contextmanager
def filling(folder: Path, last: str) -> Iterator[Path]:
    """As `replacing`, for a folder that has to stay: it may be a mount point, or a shell's working directory.

    The file named `last` is moved in after the others, so that it marks the folder as whole.
    """
    partial = folder / PARTIAL
    try:
        with writing(folder):
            _delete(partial)
            yield partial
            for written in partial.rglob("*"):
                _sync(written)
            for entry in sorted(partial.iterdir(), key=lambda entry: entry.name == last):
                entry.replace(folder / entry.name)
            _sync(folder)
    finally:
        _delete(partial)


def remove(folder: Path) -> None:
    """Rename first, so that a half-deleted folder never stands under its real name."""
    doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    _delete(doomed)
    folder.rename(doomed)
    _delete(doomed)


def sweep(folder: Path) -> None:
    """Delete what a killed writer left half done."""
    for partial in folder.glob(f"*{PARTIAL}"):
        _delete(partial)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:  # torch and safetensors each wrap an OSError in a type of their own
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        raise BurnishError(
            f"{path} could not be written: {getattr(cause, 'strerror', None) or first_line(error)}. "
            "Check the disk's free space and the folder's permissions. What was saved before is intact."
        ) from error


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
