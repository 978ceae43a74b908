"""Decoding for byte-level tokenizers, which most models have. A table is several times as fast as their own decoder."""

from typing import Any

# Such a tokenizer writes a printable byte as itself, and each other one as the next character after U+00FF.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + place): byte for place, byte in enumerate(_OTHERS)}


class TokenBytes(dict[int, bytes]):
    """The bytes of each token, which are found when it is first met. An id with no token has none."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __missing__(self, id_: int) -> bytes:
        token = self._backend.id_to_token(id_) or ""
        is_spelt = all(char in _BYTE_OF for char in token)  # An added token may be plain text.
        self[id_] = found = bytes(map(_BYTE_OF.__getitem__, token)) if is_spelt else token.encode()
        return found

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")
