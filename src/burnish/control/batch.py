"""This module defines Batch, the record that control sources, credits and losses pass to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.core.errors import BurnishError
from burnish.losses.reduce import scrub


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A Batch holds environment steps as tensors with the same first axes, such as [episodes, time] or [steps]."""

    mask: Tensor | None = None  # true for a real step and false for padding; None if there is no padding
    observation: Tensor | None = None
    action: Tensor | None = None
    reward: Tensor | None = None
    next_observation: Tensor | None = None
    terminated: Tensor | None = None  # true where the episode really ended, and false where it was only cut off
    sampler_logp: Tensor | None = None  # the action's log-probability under the policy that took it
    advantage: Tensor | None = None
    returns: Tensor | None = None

    def __getitem__(self, name: str) -> Tensor:
        if (column := getattr(self, name)) is None:
            raise BurnishError(f"The batch has no {name}, which is needed here. Make it as Batch({name}=...).")
        return column

    def columns(self) -> dict[str, Tensor]:
        return {name: column for name, column in vars(self).items() if column is not None and name != "mask"}

    def take(self, index: Tensor | int) -> Self:
        return type(self)(**{name: column[index] for name, column in vars(self).items() if column is not None})

    def real(self) -> Self:
        """Return the real steps end to end, with no padding and no mask."""
        if self.mask is None:
            return self
        index = self.mask.nonzero(as_tuple=True)
        return type(self)(**{name: column[index] for name, column in self.columns().items()})

    def scrubbed(self) -> Self:
        """Return a copy whose padding is zero. Feed networks from it, or 0 * NaN can reach their weights' gradient."""
        return type(self)(mask=self.mask, **{name: scrub(each, self.mask) for name, each in self.columns().items()})

    @classmethod
    def padded(cls, episodes: Sequence["Batch"]) -> Self:
        """Pad episodes of shape [time, ...] into one batch of shape [episodes, time, ...] with a mask."""
        lengths = torch.tensor([len(episode["action"]) for episode in episodes])
        columns = {name: pad_sequence([each[name] for each in episodes], True) for name in episodes[0].columns()}
        return cls(mask=torch.arange(int(lengths.max())) < lengths[:, None], **columns)
