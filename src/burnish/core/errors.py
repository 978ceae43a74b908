"""This module defines the errors that burnish raises on purpose, and helpers for writing their messages."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from burnish.core.hub_kernels import import_bitsandbytes


class BurnishError(Exception):
    """A BurnishError is a fault that the user can fix. Its message names the cause and the fix, with no traceback."""


class BadTask(BurnishError):
    """BadTask means that a row cannot be run or scored. A caller that knows the row's place adds it to the message."""


class UnwantedRow(BadTask):
    """UnwantedRow means that a row is marked as not for training. It is skipped even without data.skip_bad_rows."""


class Stalled(BurnishError):
    """Stalled means that the run has made no progress for rollout.stall_minutes."""


class NothingScored(BurnishError):
    """NothingScored means that every episode of a batch failed. `traceback` is that of the commonest failure."""

    traceback: str | None = None


class Interrupted(BaseException):
    """Interrupted means that the current work was abandoned because a stop was requested."""


def first_of(error: BaseException) -> BaseException:
    """Return the first exception inside any nested exception groups, or the error itself if it is no group."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice nearest to a misspelt word, or "" if no choice is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, to quote inside another message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def shortened(text: str, most: int = 20_000) -> str:
    """Return an error's text without its middle if it is very long, as one that quotes a whole response may be."""
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-(most // 2) :]}"


def kind_and_place(error: BaseException) -> str:
    """Return an exception's type, with the last line of the user's own code in its traceback if there is one."""
    ours = Path(__file__).parents[1]
    places = ((Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__))
    own = [(file, line) for file, line in places if not file.is_relative_to(ours) and not _is_a_library(file)]
    return type(error).__name__ + (f" ({own[-1][0].name}, line {own[-1][1]})" if own else "")


def _is_a_library(file: Path) -> bool:
    standard = Path(traceback.__file__).parent
    return file.is_relative_to(standard) or bool({"site-packages", "dist-packages"} & {*file.parts})


def need(module: str, extra: str, purpose: str) -> Any:
    """Import an optional module, or raise an error that names the extra which installs it."""
    if module in ("peft", "diffusers"):
        import_bitsandbytes()
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise BurnishError(
            f"{purpose} needs {module}, which cannot be imported ({first_line(error)}). "
            f"In burnish's checkout, install its extra: pip install '.[{extra}]'"
        ) from error


class Died(BurnishError):
    """A process ended without being told to."""


class LearnerDied(Died):
    """A learner's process died, so the run can go on only from a checkpoint."""
