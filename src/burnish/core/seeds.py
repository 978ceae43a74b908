"""Seeds are derived from what the randomness is for, never from the order in which it is requested."""

import hashlib

import numpy as np

LONGEST_STORED = 2**16


def derive_seed(*key: int | str) -> int:
    """Return a 63-bit seed that depends only on the key, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


class Shuffle:
    """A Shuffle permutes range(count). A long one takes no memory: it repeats a Feistel cipher until it is in range."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed, self._bits = count, seed, (count.bit_length() + 1) // 2
        self._stored = np.random.default_rng(seed).permutation(count) if count <= LONGEST_STORED else None

    def __getitem__(self, place: int) -> int:
        if self._stored is not None:
            return int(self._stored[place])
        while True:
            left, right = divmod(place, 1 << self._bits)
            for turn in range(4):
                left, right = right, left ^ derive_seed(self._seed, turn, right) % (1 << self._bits)
            if (place := left << self._bits | right) < self._count:
                return place
