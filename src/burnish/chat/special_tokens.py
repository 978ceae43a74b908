"""Keeping text from becoming control tokens, and encoding a text that continues another.

A control token that stands in someone's text gets BREAK after its first character. The template copies that like any
other letters, and the pieces on its two sides are then encoded apart, so the token is spelt out as the text it was.
"""

import re
import secrets
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from burnish.core.records import shared_length

BREAK = f"q{secrets.token_hex(8)}q"
_ANCHORS = "☃0§"


class SpecialTokens:
    def __init__(self, tokenizer: Any, reserved: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self.special = {id_: token.content for id_, token in added.items() if token.special or id_ in reserved}
        # Some families do not mark their role markers as special.
        written = (token.content for token in added.values() if re.fullmatch(r"[<\[]\S+", token.content))
        self.texts = {*self.special.values(), *(text for text in written if text in template)}
        choices = any_of(self.texts)
        self.pattern, self._starts = re.compile(choices), re.compile(f"(?=({choices}))")
        self._backend = getattr(tokenizer, "backend_tokenizer", None)  # One that is written in Python has none.
        pair = [id_ for letter in "ab" for id_ in tokenizer.encode(letter, add_special_tokens=False)]
        self._opens_with_space = tokenizer.decode(pair, clean_up_tokenization_spaces=False) != "ab"

    def escaped(self, value: Any, allowed: Callable[[str], bool] = lambda _: False) -> Any:
        """With every control token broken that is not `allowed`, in each string of some JSON data."""
        if isinstance(value, str):
            return self._escaped_text(value, allowed)
        if isinstance(value, list | tuple):
            return [self.escaped(item, allowed) for item in value]
        if isinstance(value, dict | Mapping):
            return {self.escaped(key, allowed): self.escaped(item, allowed) for key, item in value.items()}
        return value

    def _escaped_text(self, value: str, allowed: Callable[[str], bool]) -> str:
        # A tokenizer may fold full-width brackets into plain ones.
        folded = value if unicodedata.is_normalized("NFKC", value) else "".join(map(_folded, value))
        if not (self.pattern.search(value) or (folded is not value and self.pattern.search(folded))):
            return value
        found = (match for text in {value, folded} for match in self._starts.finditer(text))
        cuts = sorted({match.start() + 1 for match in found if not allowed(match[1])})
        return BREAK.join(value[start:end] for start, end in zip([0, *cuts], [*cuts, len(value)], strict=True))

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        first, *others = text.split(BREAK)
        ids = self._continue(first) if continuing else self._encode(first)
        return ids + [id_ for piece in others for id_ in self._continue(piece)]

    def _continue(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. So this one is encoded behind an anchor, which is then cut off."""
        for anchor in _ANCHORS if self._opens_with_space else ():
            alone, together = self._encode(anchor), self._encode(anchor + text)
            if together[: len(alone)] == alone:
                return together[len(alone) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair
        backend = self._backend
        if backend is None or backend.truncation or backend.padding:  # transformers turns those two off again.
            return self._tokenizer.encode(whole, add_special_tokens=False, verbose=False)
        return backend.encode_batch_fast([whole], add_special_tokens=False)[0].ids  # With no offsets, in half the time.


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these that stands at a place."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def parting(first: str, second: str) -> int:
    """Where two rendered texts part. If that is inside a marker, where the marker begins."""
    shared = first[: shared_length(first, second)]
    return shared.rfind("<") if shared.rfind("<") > shared.rfind(">") else len(shared)


def _folded(char: str) -> str:
    return unicodedata.normalize("NFKC", char)[:1]
