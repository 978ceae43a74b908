"""The errors that burnish raises on purpose."""

import difflib
from collections.abc import Iterable


class BurnishError(Exception):
    """A fault that the user can mend. Its message names the cause and the fix, so it needs no traceback."""


class BadTask(BurnishError):
    """A row that cannot be played or scored. Whoever knows where it is puts that before the message."""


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
