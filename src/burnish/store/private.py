"""Text that a run needs again, but that may be a secret, is kept in the user's state folder and not in the run."""

import hmac
import os
import secrets
import tempfile
from pathlib import Path

from burnish.runtime.system import state_folder

NAME_LENGTH = 32  # hexadecimal digits


def private_folder() -> Path:
    return state_folder() / "arguments"


def keep(text: str) -> str | None:
    """Store a text and return its name, or None if the state folder cannot be written."""
    # The name is a digest under the user's random key, so a text is stored once and its name reveals nothing.
    folder = private_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (folder / "key").is_file():
            _write(folder / "key", secrets.token_hex())
        name = hmac.new((folder / "key").read_bytes(), text.encode(), "sha256").hexdigest()[:NAME_LENGTH]
        if fetch(name) != text:
            _write(folder / name, text)
    except OSError:
        return None
    return name


def fetch(name: str) -> str | None:
    """Return the text that `keep` gave this name, or None if this user does not have it."""
    try:
        return (private_folder() / name).read_text(encoding="utf-8")
    except (OSError, ValueError):
        return None


def _write(path: Path, text: str) -> None:
    """Write a whole file that only its owner could read at any time."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(descriptor)
    Path(temporary).replace(path)
