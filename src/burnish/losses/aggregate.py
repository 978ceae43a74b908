"""From a term for each token to a share of one update's loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.core.targets import Targets
from burnish.losses.reduce import masked_reduce


@dataclass(frozen=True)
class Divisors:
    """Counted over a whole update before it is split, which is why no split changes the gradient."""

    tokens: int
    episodes: int
    kept_tokens: int  # those that no mask drops, if the loss divides by them

    @classmethod
    def of(cls, targets: Targets[Tensor], kept: Tensor | None = None) -> "Divisors":
        eligible = targets.eligible
        kept = eligible if kept is None else kept
        return cls(int(eligible.sum()), len(targets.episode[eligible].unique()), int(kept.sum()))


def episode_sum(values: Tensor, episode: Tensor, mask: Tensor) -> Tensor:
    """For each target, the masked sum over its episode."""
    _, lengths = episode.unique_consecutive(return_counts=True)
    parts = zip(values.split(lengths.tolist()), mask.split(lengths.tolist()), strict=True)
    sums = [masked_reduce(part, part_mask, reduction="sum") for part, part_mask in parts]
    return torch.stack(sums).repeat_interleave(lengths) if sums else values


def episode_mean(values: Tensor, episode: Tensor, mask: Tensor) -> Tensor:
    return episode_sum(values, episode, mask) / episode_sum(torch.ones_like(values), episode, mask).clamp(min=1)


@dataclass(frozen=True)
class Aggregation:
    mode: str
    length_constant: int | None = None

    def __call__(
        self, terms: Tensor, episode: Tensor, weight: Tensor, counted: Tensor, tokens: int, episodes: int
    ) -> Tensor:
        """`counted` marks the tokens that count; the whole update has `tokens` of them, in `episodes`."""
        if self.mode == "none":
            return masked_reduce(terms, counted, weights=weight, reduction="none")
        if self.mode == "sequence_mean":
            weight = weight / episode_sum(torch.ones_like(terms), episode, counted).clamp(min=1)
        length = (self.length_constant or 1) if self.mode == "constant" else 1
        divisor = tokens if self.mode == "token_mean" else episodes * length
        return masked_reduce(terms, counted, weights=weight, divisor=divisor)
