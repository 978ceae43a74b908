"""What the learner asks of a loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from burnish.core.records import Metrics
from burnish.core.targets import Array, Scores, Targets
from burnish.losses.aggregate import Divisors


@dataclass(frozen=True)
class Terms:
    loss: Tensor  # this micro-batch's share of the update's loss: a scalar, or [targets] that sum to it
    statistics: dict[str, Tensor]  # each [targets]; the learner sums them over eligible tokens


class Loss(Protocol):
    sampled: bool  # whether its targets were drawn from the policy, and so have a drift
    needs_preview: bool  # whether its divisors depend on the policy, and so need a pass without gradients
    needs_start: bool  # whether it reads `start_logp`, once the policy has moved

    def active(self, targets: Targets[Array]) -> Array:
        """Which targets can add to the loss. An episode with none needs no pass, yet counts in the divisors."""

    def divisors(self, targets: Targets[Tensor], preview: Tensor | None) -> Divisors:
        """Of a whole update. `preview` is the policy's log-probabilities, if they were asked for."""

    def __call__(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> Terms:
        """The terms of some whole episodes."""

    def report(self, sums: Mapping[str, float], passed: int, skipped: Targets[Array]) -> Metrics:
        """Metrics, from the statistics summed over the tokens that got a pass, and the eligible ones that did not."""
