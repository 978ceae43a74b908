"""Token trees: sequences merged on their common prefixes, and packed with no padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from burnish.core.media import Placed, unkeyed
from burnish.core.records import Call, shared_length
from burnish.core.targets import Array, Targets


@dataclass(frozen=True)
class Tree:
    """Rows in depth-first order, so row j is an ancestor of row i, or i itself, exactly when j <= i < end[j]."""

    ids: Array  # [rows]
    depth: Array  # [rows], from which the position ids follow
    end: Array  # [rows], one past the last row of each row's subtree
    paths: list[Array]  # the rows of each sequence that was packed, in the order given
    media: tuple[Placed, ...] = ()  # the rows of each picture, in row order

    def leaf_paths(self) -> list[Array]:
        """The distinct paths that are a prefix of no other, in row order. Together they cover every row."""
        by_leaf = {int(path[-1]): path for path in self.paths if self.end[path[-1]] == path[-1] + 1}
        return [by_leaf[leaf] for leaf in sorted(by_leaf)]


@dataclass(frozen=True)
class Batch:
    """A tree, and for each target the row that predicts it and the distribution that it was drawn from."""

    tree: Tree
    rows: Array  # [targets]
    labels: Array  # [targets]
    temperature: Array  # [targets]
    kept_ids: Array | None  # [targets, most kept]; a shorter set repeats its first id, and -1 keeps everything


def build_tree(sequences: Sequence[list[int]]) -> Tree:
    """Merge sequences of keys wherever they share a prefix. Sorted, each shares most with the one before it."""
    ids: list[int] = []
    depth: list[int] = []
    paths = [np.empty(0, dtype=np.int64)] * len(sequences)
    end = np.empty(sum(map(len, sequences)), dtype=np.int64)
    previous: list[int] = []
    path = np.empty(0, dtype=np.int64)
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        path = np.concatenate([path[:shared], np.arange(len(ids), len(ids) + len(sequence) - shared)])
        ids += sequence[shared:]
        depth += range(shared, len(sequence))
        end[path] = len(ids)
        paths[index], previous = path, sequence
    ids, media = unkeyed(ids)
    return Tree(np.array(ids, dtype=np.int64), np.array(depth, dtype=np.int64), end[: len(ids)], paths, media)


def input_ids(call: Call) -> list[int]:
    """The keys that a model must read to predict a call's reply. The last sampled one predicts nothing."""
    return call.context_keys + call.sampled_ids[:-1]


def pack(targets: Targets[Array]) -> Batch:
    """The tree of the calls that these targets belong to."""
    numbers, own = np.unique(targets.call, return_inverse=True)
    calls = [targets.calls[number] for number in numbers.tolist()]
    tree, lengths = build_tree(list(map(input_ids, calls))), [len(call.sampled_ids) for call in calls]
    place = (np.cumsum(lengths) - lengths)[own] + targets.position  # among all of these calls' sampled tokens
    rows = np.concatenate([path[len(path) - length :] for path, length in zip(tree.paths, lengths, strict=True)])
    labels = np.concatenate([call.sampled_ids for call in calls])
    temperature = np.array([call.sampling.temperature for call in calls])
    return Batch(tree, rows[place], labels[place], temperature[own], _kept_ids(calls, place))


def _kept_ids(calls: list[Call], place: Array) -> Array | None:
    if not any(call.kept_ids for call in calls):
        return None
    every = [ids for call in calls for ids in call.kept_ids or [[-1]] * len(call.sampled_ids)]
    kept = [every[at] for at in place.tolist()]
    width = max(map(len, kept))
    return np.array([ids + ids[:1] * (width - len(ids)) for ids in kept])
