"""Cross-entropy on demonstrations."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from burnish.core.records import Metrics
from burnish.core.targets import Array, Scores, Targets
from burnish.losses.aggregate import Divisors
from burnish.losses.protocol import Terms
from burnish.losses.reduce import masked_reduce


class ImitationLoss:
    """The mean over an update's tokens. A divergence from the teacher may take a share of each token's term."""

    needs_preview = needs_start = sampled = False

    def __init__(self, divergence_weight: float = 0.0) -> None:
        self._share = divergence_weight

    def active(self, targets: Targets[Array]) -> Array:
        return targets.eligible

    def divisors(self, targets: Targets[Tensor], preview: Tensor | None) -> Divisors:
        return Divisors.of(targets)

    def __call__(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> Terms:
        figures = self.by_token(scores)
        loss = masked_reduce(figures.pop("loss"), targets.eligible, weights=targets.weight, divisor=divisors.tokens)
        return Terms(loss, figures)

    def by_token(self, scores: Scores[Any]) -> dict[str, Any]:
        """The loss and the other figures, each [targets], of tensors or of arrays."""
        if not self._share:
            return {"loss": -scores.logp} | ({} if scores.entropy is None else {"entropy": scores.entropy})
        assert scores.divergence is not None
        loss = (1 - self._share) * -scores.logp + self._share * scores.divergence
        return {"loss": loss, "cross_entropy": -scores.logp, "divergence": scores.divergence}

    def report(self, sums: Mapping[str, float], passed: int, skipped: Targets[Array]) -> Metrics:
        return {name: total / passed for name, total in sums.items()}
