"""The one masked reduction. What is masked reaches neither a value nor a gradient."""

from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["mean", "sum", "none"]


def combine_masks(like: Tensor, *masks: Tensor | None) -> Tensor:
    """The AND of the masks, in the shape of `like`.

    A mask lines up with the leading axes: it loses surplus trailing axes of size 1, and is broadcast over the rest.
    """
    valid = torch.ones_like(like, dtype=torch.bool)
    for mask in masks:
        if mask is not None:
            valid = valid & _align(mask, like).bool()
    return valid


def scrub(values: Tensor, mask: Tensor | None, harmless: float = 0.0) -> Tensor:
    """Replace masked inputs. Do it before any arithmetic: masking only the output leaves 0 * NaN in the gradient."""
    return values if mask is None else values.masked_fill(~combine_masks(values, mask), harmless)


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
        return values.sum() / max(values.numel(), 1)  # a small network's time goes by the number of operations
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
    if column.ndim > like.ndim or any(
        size not in (1, full) for size, full in zip(column.shape, like.shape, strict=False)
    ):
        raise ValueError(f"A mask or weight of shape {tuple(shape)} does not fit values of shape {tuple(like.shape)}")
    return column.reshape(*column.shape, *[1] * (like.ndim - column.ndim))
