"""The errors that burnish raises on purpose."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class BurnishError(Exception):
    """A fault that the user can mend. Its message names the cause and the fix, so it needs no traceback."""


class BadTask(BurnishError):
    """A row that cannot be played or scored. Whoever knows where it is puts that before the message."""


class UnwantedRow(BadTask):
    """A row that is marked as not to be trained. It is left out and counted, with no need for data.skip_bad_rows."""


class Stalled(BurnishError):
    """Nothing has happened for rollout.stall_minutes."""


class Interrupted(BaseException):
    """The work in hand was abandoned because a stop was requested."""


def first_of(error: BaseException) -> BaseException:
    """The exception itself, out of whichever task groups have wrapped it."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A question that offers the choice nearest to a misspelt word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A dependency's exception, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def kind_and_place(error: BaseException) -> str:
    """Its type, and the last line of the user's own code that it came through, if there is one."""
    ours = Path(__file__).parents[1]
    places = ((Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__))
    own = [(file, line) for file, line in places if not file.is_relative_to(ours) and not _is_a_library(file)]
    return type(error).__name__ + (f" ({own[-1][0].name}, line {own[-1][1]})" if own else "")


def _is_a_library(file: Path) -> bool:
    standard = Path(traceback.__file__).parent
    return file.is_relative_to(standard) or bool({"site-packages", "dist-packages"} & {*file.parts})


def need(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise BurnishError(
            f"{purpose} needs {module}, which cannot be imported ({first_line(error)}). "
            f"In burnish's checkout, install its extra: pip install '.[{extra}]'"
        ) from error
