"""This module keeps the one bf16 copy of a model's weights that a GPU's sampler and learner both multiply by."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Copy:
    tensor: Tensor
    sources: Sequence[Tensor]
    make: Callable[[], Tensor]
    versions: list[tuple[int, int]]

    def current(self) -> Tensor:
        if self.versions != (versions := _versions(self.sources)):
            with torch.no_grad():
                self.tensor.copy_(self.make())
            self.versions = versions
        return self.tensor


class WeightCopies:
    """WeightCopies makes each copy at first use, and rewrites it in place once one of its sources has changed.

    A copy's address never changes, so a CUDA graph that reads it stays valid through every update.
    """

    def __init__(self) -> None:
        self._copies: dict[Hashable, _Copy] = {}

    def joined(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Return weights that share an input as one matrix. Frozen weights in `dtype` become views of that matrix."""
        if len(weights) == 1 and weights[0].dtype == dtype:
            return weights[0]
        key = tuple(map(id, weights))
        if key not in self._copies and all(each.dtype == dtype and not each.requires_grad for each in weights):
            matrix = self.derived(key, (), lambda: torch.cat(list(weights)), dtype)
            for weight, part in zip(weights, matrix.split(list(map(len, weights))), strict=True):
                weight.data = part
        return self.derived(key, weights, lambda: joined_weights(weights), dtype)

    def derived(
        self, key: Hashable, sources: Sequence[Tensor], make: Callable[[], Tensor], dtype: torch.dtype
    ) -> Tensor:
        """Return the copy of whatever `make` computes from some weights."""
        if key not in self._copies:
            with torch.no_grad():
                self._copies[key] = _Copy(make().to(dtype).detach(), sources, make, _versions(sources))
        return self._copies[key].current()

    def refresh(self) -> None:
        """Bring every copy up to date. A graph asks for none of them, so this must come before it is replayed."""
        for copy in self._copies.values():
            copy.current()

    def clear(self) -> None:
        self._copies.clear()


def joined_weights(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(weights)) if len(weights) > 1 else weights[0]


def _versions(weights: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Return each weight's version counter and address. One or the other changes whenever the weight does."""
    return [(weight._version, weight.data_ptr()) for weight in weights]
