"""Steps of an environment, as plain tensors."""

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
    """Every tensor begins with the same axes, such as [episodes, time] or [steps]. Give those that a loss reads."""

    mask: Tensor | None = None  # true for a real step and false for padding; None if there is no padding
    observation: Tensor | None = None
    action: Tensor | None = None
    reward: Tensor | None = None
    next_observation: Tensor | None = None
    terminated: Tensor | None = None  # nothing follows. An episode that was only cut off still has a future
    sampler_logp: Tensor | None = None  # of the action, under the policy that took it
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
        """The real steps end to end, with no padding and so no mask."""
        if self.mask is None:
            return self
        index = self.mask.nonzero(as_tuple=True)
        return type(self)(**{name: column[index] for name, column in self.columns().items()})

    def scrubbed(self) -> Self:
        """With zeros for padding. Feed a network from this, or 0 * NaN reaches the gradient of its weights."""
        return type(self)(mask=self.mask, **{name: scrub(each, self.mask) for name, each in self.columns().items()})

    @classmethod
    def padded(cls, episodes: Sequence["Batch"]) -> Self:
        """Episodes of shape [time, ...], as [episodes, time, ...] with a mask."""
        lengths = torch.tensor([len(episode["action"]) for episode in episodes])
        columns = {name: pad_sequence([each[name] for each in episodes], True) for name in episodes[0].columns()}
        return cls(mask=torch.arange(int(lengths.max())) < lengths[:, None], **columns)
