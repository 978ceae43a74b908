"""Cutting a batch into mini-batches, one for each update, and those into micro-batches. An episode is never split."""

import bisect
import math
from collections.abc import Iterator

import numpy as np

from burnish.core.records import shared_length
from burnish.core.targets import Array, Targets, distinct
from burnish.core.tree import covering, input_length

READ_AGAIN = 0.05
EVEN_ENOUGH = 0.02
Piece = tuple[Array, int]  # a micro-batch's rows, and its tokens


def mini_batches(targets: Targets[Array], count: int, seed: int) -> list[Array]:
    """The rows of each, with about equally many episodes. Groups are shuffled whole, so prompts stay shared."""
    episodes = [rows for rows in targets.episode_rows() if targets.weight[rows].any()]
    count = min(count, len(episodes))
    if count <= 1:
        return [np.arange(len(targets.call))]
    place = np.random.default_rng(seed).permutation(targets.group.max() + 1)
    episodes.sort(key=lambda rows: place[targets.group[rows[0]]])
    return [np.concatenate([episodes[i] for i in part]) for part in np.array_split(np.arange(len(episodes)), count)]


def micro_batches(
    targets: Targets[Array], budget: int, shares_prefixes: bool, saturating: float = math.inf
) -> Iterator[Piece]:
    """Each micro-batch's rows in `targets`, and the number of tokens that the model must read for it.

    One that saturates the machine ends early, as soon as the next would have little of it to read again.
    """
    rows: list[Array] = []
    held: list[list[int]] = []
    tokens = 0
    for episode in targets.episode_rows():
        calls = [targets.calls[number] for number in distinct(targets.call[episode]).tolist()]
        sequences = covering(calls)[0] if shares_prefixes else []
        alone = _add([], sequences) if shares_prefixes else sum(map(input_length, calls))
        added = _add(held, sequences) if shares_prefixes else alone
        again = alone - added
        if rows and (tokens + added > budget or (tokens >= saturating and again <= READ_AGAIN * tokens)):
            yield np.concatenate(rows), tokens
            rows, held, tokens, added = [], sorted(sequences), 0, alone
        rows.append(episode)
        tokens += added
    if rows:
        yield np.concatenate(rows), tokens


def deal(targets: Targets[Array], budget: int, shares_prefixes: bool, ranks: int) -> list[list[Piece]]:
    """Rounds of a micro-batch for each rank, which may be empty. Ranks move in step, so each round is made even."""
    pieces = list(micro_batches(targets, budget, shares_prefixes))
    wanted = len(pieces) + -len(pieces) % ranks
    low, high = 0, min(budget, max((tokens for _, tokens in pieces), default=0))
    while high - low > max(1, EVEN_ENOUGH * high):  # the smallest budget that needs no more rounds
        middle = (low + high) // 2
        if len(smaller := list(micro_batches(targets, middle, shares_prefixes))) <= wanted:
            pieces, high = smaller, middle
        else:
            low = middle
    pieces.sort(key=lambda piece: -piece[1])
    pieces += [(np.arange(0), 0)] * (-len(pieces) % ranks)
    rounds, loads = [], np.zeros(ranks, dtype=np.int64)
    for start in range(0, len(pieces), ranks):
        rounds.append([pieces[start + place] for place in loads.argsort(kind="stable").argsort()])
        loads += [tokens for _, tokens in rounds[-1]]
    return rounds


def _add(held: list[list[int]], sequences: list[list[int]]) -> int:
    """Put sequences into a sorted list, and count the rows by which its tree grows."""
    added = 0
    for sequence in sequences:
        place = bisect.bisect(held, sequence)
        neighbours = held[max(place - 1, 0) : place + 1]
        added += len(sequence) - max((shared_length(sequence, other) for other in neighbours), default=0)
        held.insert(place, sequence)
    return added
