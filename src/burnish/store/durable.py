"""These functions write so that a crash leaves each write either whole or undone.

An unfinished file or folder has a name that ends in PARTIAL. Nobody else would choose it, so these can be deleted.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, first_line

PARTIAL = ".burnish.partial"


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
    """Yield a temporary path for a file or a new folder, and rename it to `path` once all of it is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    with staging(partial, path):
        yield partial
        sync(partial)
        partial.replace(path)  # This fails if `path` is a folder with anything in it.
        sync(path.parent, below=False)


@contextlib.contextmanager
def staging(partial: Path, path: Path) -> Iterator[None]:
    """Keep `partial` free for what is to become `path`, and delete whatever is left there at the end."""
    try:
        with writing(path):
            partial.parent.mkdir(parents=True, exist_ok=True)
            delete(partial)
            yield
    finally:
        delete(partial)


def final_path(partial: Path) -> Path:
    return partial.with_name(partial.name.removesuffix(PARTIAL))


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder never stands under its real name."""
    doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    delete(doomed)
    folder.rename(doomed)
    delete(doomed)


def sweep(folder: Path) -> None:
    """Delete what a killed writer left half done."""
    for partial in folder.glob(f"*{PARTIAL}"):
        delete(partial)


def checksum(path: Path) -> str:
    """Return the SHA-256 digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def try_link(original: Path, path: Path) -> bool:
    """Make a hard link to a file, and return whether that worked."""
    try:
        os.link(original, path)
    except OSError:  # It is on another disk, or belongs to another user, or the file system has no links.
        return False
    return True


def files_in(folder: Path) -> list[Path]:
    """Return the relative paths of all the files below a folder. A link is listed and not followed."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def delete_files(folder: Path, names: Iterable[Path]) -> None:
    """Delete these files of a folder, and the folders inside it that this leaves empty."""
    for name in names:
        (folder / name).unlink()
        for parent in name.parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any failure of the block into an error which says that `path` could not be written."""
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:  # torch and safetensors each wrap an OSError in a type of their own.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        raise BurnishError(
            f"{path} could not be written: {getattr(cause, 'strerror', None) or first_line(error)}. "
            "Check the disk's free space and the folder's permissions. What was saved before is intact."
        ) from error


def delete(path: Path) -> None:
    """Delete a file or a whole folder, as far as that is possible. It must be one that only burnish writes in."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def sync(path: Path, below: bool = True) -> None:
    """Wait until a file or a folder is on the disk, and with `below`, everything inside the folder too."""
    paths = [*path.rglob("*"), path] if below else [path]
    for each in paths:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
