"""This module blanks private text in an error's message or traceback, before it is stored, logged or printed."""

import base64
import contextlib
import html
import json
import logging
import re
import shlex
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from urllib.parse import quote, quote_plus, unquote

from burnish.core.errors import BurnishError

log = logging.getLogger("burnish")
BLANK = "<private>"
FRAGMENT = 12  # Any run of this many characters of a text is blanked, since a message may quote only a part of it.
SHORTEST = 4  # A shorter text is blanked only where it is a whole word.
MOST_ESCAPED = 100_000  # characters, of the shortest texts. Of a larger collection, the rest is matched by fragments.
# These are the ways in which a message may write a text. One may be applied to another's result, as in a repr of JSON.
_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'{text}"')[1:-2],  # Within a longer string that has both kinds of quote, ' is escaped too.
    lambda text: ascii(text)[1:-1],
    lambda text: repr(_bytes(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: quote(_bytes(text)),
    lambda text: quote(_bytes(text), safe=""),
    lambda text: quote_plus(_bytes(text)),
    lambda text: shlex.quote(f" {text}")[2:-1],
    lambda text: text.replace("'", "''"),  # as SQL does
    lambda text: text.replace('"', '""'),  # as CSV does
    html.escape,
    re.escape,
)
# These find the parts of a text that are secrets by themselves.
_PARTS = re.compile(
    r"://[^/:@\s]*:([^/\s]+)@"  # the password of an address
    r"|(?:key|token|secret|password|pwd)[\w-]*(?:=|: ?| )([^\s&;]+)|(?:bearer|basic) (\S+)",
    re.IGNORECASE,
)


class Blanker:
    """A Blanker replaces each of some texts with a marker, whether it is written as it is, escaped or quoted."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = set(texts)
        # Episodes often fail alike, so most of the fragments of a message have been looked for before.
        self._is_fragment = lru_cache(maxsize=2**16)(lambda fragment: fragment in self._forms[1])

    @cached_property
    def _forms(self) -> tuple[list[str], str]:
        """Return the short ways to write the texts, and all of the ways joined, in lower case."""
        parts = sorted({part for text in self._texts for part in _parts(text) if part.strip()}, key=len)
        forms = {part for part, total in zip(parts, accumulate(map(len, parts)), strict=True) if total <= MOST_ESCAPED}
        encoded = {base64.b64encode(_bytes(text)).decode().rstrip("=") for text in forms if len(text) >= SHORTEST}
        for _ in range(2):
            forms = {escape(form) for form in forms for escape in _ESCAPES}
        forms = set(map(_lower, {*parts, *forms, *encoded}))
        return [form for form in forms if len(form) < FRAGMENT], "\0".join(forms)

    def __call__(self, message: str) -> str:
        if not self._texts:
            return message
        text, hidden = _lower(message), [False] * len(message)
        starts = range(len(text) - FRAGMENT + 1)
        spans = [(at, at + FRAGMENT) for at in starts if self._is_fragment(text[at : at + FRAGMENT])]
        for form in (form for form in self._forms[0] if form in text):
            pattern = re.escape(form) if len(form) >= SHORTEST else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
            spans += [found.span() for found in re.finditer(pattern, text)]
        for start, stop in spans:
            hidden[start:stop] = [True] * (stop - start)
        runs = groupby(zip(message, hidden, strict=True), key=lambda pair: pair[1])
        return "".join(BLANK if is_hidden else "".join(char for char, _ in run) for is_hidden, run in runs)


@contextlib.contextmanager
def blanking(texts: Iterable[str]) -> Iterator[None]:
    """Blank the texts in all that burnish logs during the block, and in a BurnishError that ends it.

    Any other exception is the user's own, and its message is left as it is. See `blanked_traceback`.
    """
    blank = Blanker(texts)

    def blank_record(record: logging.LogRecord) -> bool:
        if (blanked := blank(message := record.getMessage())) != message:
            record.msg, record.args = blanked, ()
        if record.exc_info:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
        if record.exc_text and (blanked := blank(record.exc_text)) != record.exc_text:
            record.exc_info, record.exc_text = None, blanked
        return True

    log.addFilter(blank_record)
    try:
        yield
    except Exception as error:
        if isinstance(error, BurnishError):
            _blank_error(error, blank)
        elif (blanked := blank(text := "".join(traceback.format_exception(error)))) != text:
            vars(error)["_blanked_traceback"] = blanked
        raise
    finally:
        log.removeFilter(blank_record)


def blanked_traceback(error: BaseException) -> str | None:
    """Return what to print in place of the traceback of an exception that left `blanking` with private text in it."""
    return vars(error).get("_blanked_traceback")


def _blank_error(error: BurnishError, blank: Blanker) -> None:
    """Blank all that Python prints of an error. A cause that holds private text is replaced by a note."""
    error.args = tuple(blank(each) if isinstance(each, str) else each for each in error.args)
    if hasattr(error, "__notes__"):
        error.__notes__ = list(map(blank, error.__notes__))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and (blanked := blank(text := "".join(traceback.format_exception(cause)))) != text:
        error.__cause__, error.__suppress_context__ = None, True
        error.add_note(f"It was caused by this:\n{blanked}")


def _parts(text: str) -> set[str]:
    """Return a text, and the parts of it that a message may quote alone. An error is cut to its first line."""
    secrets = {part for found in _PARTS.findall(text) for part in found}
    lines = {line.strip().rstrip(".") for line in text.splitlines()}
    return {text, *secrets, *map(unquote, secrets), *(line for line in lines if len(line) >= SHORTEST)}


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _lower(text: str) -> str:
    """Return a text in lower case, with every character in its place."""
    return text.replace("İ", "I").lower().replace("ς", "\N{GREEK SMALL LETTER SIGMA}")
