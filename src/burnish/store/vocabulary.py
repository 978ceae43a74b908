"""A run's own copy of its tokens' spellings, so that its ids can be read with no model at hand.

The file is a tokenizer that only decodes. Whatever reads it also reads a model's tokenizer.json.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

from burnish.store import durable

VOCABULARY = "vocabulary.json"
_UNFINISHED = "\ufffd"
_MOST_PENDING = 8  # tokens that may pass before one ends on a whole character


def write_vocabulary(run: Path, tokenizer: Any) -> None:
    shell = Tokenizer(models.WordLevel())
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:  # SentencePiece's conventions
        shell.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    elif backend.decoder is not None:
        shell.decoder = backend.decoder
    stored = json.loads(shell.to_str())
    stored["model"]["vocab"] = tokenizer.get_vocab()
    durable.replace_file(run / VOCABULARY, json.dumps(stored, separators=(",", ":"), sort_keys=True))


class Vocabulary:
    def __init__(self, file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(file))

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Each id's text. A character that takes several is given to the last of them.

        Each is read after its predecessor, since some tokenizers drop the space that opens a text.
        """
        settled: list[int] = [token for token in before[-1:] if _UNFINISHED not in self.text([token])]
        pending: list[int] = []
        for number, token in enumerate(ids, 1):
            pending.append(token)
            text = self.text(settled + pending)[len(self.text(settled)) :]
            if text.endswith(_UNFINISHED) and len(pending) < _MOST_PENDING and number < len(ids):
                yield ""
            else:
                yield text
                settled, pending = pending, []
