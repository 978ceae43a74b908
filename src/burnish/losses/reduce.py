"""This module has the `Loss` protocol, and the reductions in which a masked entry reaches no value or gradient."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from burnish.core.records import Metrics
from burnish.core.targets import Array, Scores, Targets

Reduction = Literal["mean", "sum", "none"]


def combine_masks(like: Tensor, *masks: Tensor | None) -> Tensor:
    """Return the AND of the masks, in the shape of `like`.

    A mask lines up with the leading axes: it loses surplus trailing axes of size 1, and is broadcast over the rest.
    """
    valid = torch.ones_like(like, dtype=torch.bool)
    for mask in masks:
        if mask is not None:
            valid = valid & _align(mask, like).bool()
    return valid


def scrub(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked inputs. Call this before any arithmetic: masking only the output leaves NaN in the gradient."""
    return values if mask is None else values.masked_fill(~combine_masks(values, mask), 0.0)


def masked_reduce(
    values: Tensor,
    *masks: Tensor | None,
    weights: Tensor | None = None,
    reduction: Reduction = "mean",
    divisor: float | None = None,
) -> Tensor:
    """Reduce weights * values over the entries that every mask keeps. With none kept, the result is 0.

    A mean divides by the kept weight, or by `divisor` when these values are only one part of a batch.
    """
    if reduction == "mean" and weights is None and divisor is None and all(mask is None for mask in masks):
        return values.sum() / max(values.numel(), 1)  # For a small network, fewer operations mean less time.
    valid = combine_masks(values, *masks)
    kept_weights = valid.to(values.dtype) if weights is None else torch.where(valid, _align(weights, values), 0)
    terms = torch.where(valid, values, 0) * kept_weights
    if reduction == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    if reduction != "mean":
        raise ValueError(f"reduction is {reduction!r}; use 'mean', 'sum' or 'none'")
    total = kept_weights.sum() if divisor is None else terms.new_tensor(divisor)
    return terms.sum() / torch.where(total == 0, 1, total)


def _align(column: Tensor, like: Tensor) -> Tensor:
    shape = column.shape
    while column.ndim > like.ndim and column.shape[-1] == 1:
        column = column[..., 0]
    broadcasts = all(size in (1, full) for size, full in zip(column.shape, like.shape, strict=False))
    if column.ndim > like.ndim or not broadcasts:
        raise ValueError(f"A mask or weight of shape {tuple(shape)} does not fit values of shape {tuple(like.shape)}")
    return column.reshape(*column.shape, *[1] * (like.ndim - column.ndim))


@dataclass(frozen=True)
class Divisors:
    """Divisors normalise a loss. They are counted over a whole update, so that no split of it changes the gradient."""

    tokens: int  # eligible tokens
    episodes: int  # episodes with an eligible token
    kept_tokens: int  # the part of those tokens that the loss divides by, such as those that no mask drops

    @classmethod
    def of(cls, targets: Targets[Tensor], kept: Tensor | None = None) -> "Divisors":
        eligible = targets.eligible
        kept = eligible if kept is None else kept
        return cls(int(eligible.sum()), len(targets.episode[eligible].unique()), int(kept.sum()))


def episode_sum(values: Tensor, episode: Tensor, mask: Tensor) -> Tensor:
    """Return, for each target, the masked sum of the values of its episode. All shapes are [targets]."""
    _, lengths = episode.unique_consecutive(return_counts=True)
    parts = zip(values.split(lengths.tolist()), mask.split(lengths.tolist()), strict=True)
    sums = [masked_reduce(part, part_mask, reduction="sum") for part, part_mask in parts]
    return torch.stack(sums).repeat_interleave(lengths) if sums else values


def episode_mean(values: Tensor, episode: Tensor, mask: Tensor) -> Tensor:
    return episode_sum(values, episode, mask) / episode_sum(torch.ones_like(values), episode, mask).clamp(min=1)


@dataclass(frozen=True)
class Terms:
    """Terms are what a Loss returns for one micro-batch."""

    loss: Tensor  # this micro-batch's share of the update's loss: a scalar, or [targets] that sum to it
    statistics: dict[str, Tensor]  # each [targets]; the learner sums them over eligible tokens


class Loss(Protocol):
    """A Loss is what the learner minimises. An update calls `divisors`, the loss on each micro-batch, and `report`."""

    sampled: bool  # whether its targets were drawn from the policy, in which case the learner reports their drift
    needs_preview: bool  # whether its divisors depend on the policy, and so need a pass without gradients
    needs_start: bool  # whether it reads `start_logp`, once the policy has moved

    def active(self, targets: Targets[Array]) -> Array:
        """Return which targets can add to the loss. An episode with none is skipped, but counts in the divisors."""

    def divisors(self, targets: Targets[Tensor], preview: Tensor | None) -> Divisors:
        """Count a whole update's divisors. `preview` holds the policy's log-probabilities if `needs_preview` is set."""

    def __call__(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> Terms:
        """Return the loss and the statistics of one micro-batch, which holds only whole episodes."""

    def report(self, sums: Mapping[str, float], passed: int, skipped: Targets[Array]) -> Metrics:
        """Return metrics, given the statistics summed over `passed` tokens and the eligible targets left out."""
