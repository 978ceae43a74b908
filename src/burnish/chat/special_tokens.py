"""This module stops text from turning into special tokens, and encodes a text that continues another.

A special token inside a message's text gets BREAK after its first character. The template copies BREAK like any other
letters. The pieces on its two sides are then encoded separately, so the token is spelt out as ordinary text.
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
    """SpecialTokens knows a tokenizer's special tokens. It escapes them in text, and encodes the escaped text."""

    def __init__(self, tokenizer: Any, reserved: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)
        self.special = {id_: token.content for id_, token in added.items() if token.special or id_ in reserved}
        # Some families do not mark their role markers as special.
        written = (token.content for token in added.values() if re.fullmatch(r"[<\[]\S+", token.content))
        self.texts = {*self.special.values(), *(text for text in written if text in template)}
        choices = any_of(self.texts)
        self.pattern, self._starts = re.compile(choices), re.compile(f"(?=({choices}))")
        self._backend = getattr(tokenizer, "backend_tokenizer", None)  # A pure-Python tokenizer has none.
        pair = [id_ for letter in "ab" for id_ in tokenizer.encode(letter, add_special_tokens=False)]
        self._opens_with_space = tokenizer.decode(pair, clean_up_tokenization_spaces=False) != "ab"

    def escaped(self, value: Any, allowed: Callable[[str], bool] = lambda _: False) -> Any:
        """Return JSON data in whose strings each special token is broken with BREAK, unless it is `allowed`."""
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
        """Encode a text without the space that SentencePiece would prepend, by adding an anchor and cutting it off."""
        if not self._opens_with_space:
            return self._encode(text)
        for anchor in _ANCHORS:
            alone, together = self._encode(anchor), self._encode(anchor + text)
            if together[: len(alone)] == alone:
                return together[len(alone) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair
        backend = self._backend
        if backend is None or backend.truncation or backend.padding:  # transformers turns those two off again.
            return self._tokenizer.encode(whole, add_special_tokens=False, verbose=False)
        return backend.encode_batch_fast([whole], add_special_tokens=False)[0].ids  # This skips offsets: twice as fast.


def any_of(texts: Iterable[str]) -> str:
    """Return a pattern that matches the longest of these texts."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def first_difference(first: str, second: str) -> int:
    """Return the index at which two rendered texts differ. If it is inside a <tag>, return the start of the tag."""
    shared = first[: shared_length(first, second)]
    return shared.rfind("<") if shared.rfind("<") > shared.rfind(">") else len(shared)


def _folded(char: str) -> str:
    return unicodedata.normalize("NFKC", char)[:1]
