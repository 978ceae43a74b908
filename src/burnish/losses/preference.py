"""DPO (Rafailov et al., 2023) and IPO (Azar et al., 2023).

An episode is a pair. The tokens of its chosen side have an advantage of 1, and those of its rejected side -1.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.records import Metrics
from burnish.core.targets import Array, Scores, Targets
from burnish.losses.aggregate import Divisors
from burnish.losses.imitation import ImitationLoss
from burnish.losses.protocol import Terms
from burnish.losses.settings import DPOSettings


class PreferenceLoss(ImitationLoss):
    """The mean over an update's pairs."""

    def __init__(self, settings: DPOSettings) -> None:
        super().__init__()
        self._settings = settings

    def __call__(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> Terms:
        figures = self.by_pair(scores.logp, targets)
        loss = figures.pop("loss")
        _, pair, lengths = targets.episode.unique_consecutive(return_inverse=True, return_counts=True)
        spread = {name: (each / lengths)[pair] for name, each in (figures | {"pairs": torch.ones_like(loss)}).items()}
        return Terms(loss.sum() / divisors.episodes, spread)

    def by_pair(self, logp: Tensor, targets: Targets[Tensor]) -> dict[str, Tensor]:
        """The loss and the other figures, each [pairs]."""
        assert targets.reference_logp is not None
        beta, smoothing = self._settings.beta, self._settings.label_smoothing
        _, lengths = targets.episode.unique_consecutive(return_counts=True)
        sides = torch.stack([targets.advantage > 0, targets.advantage < 0], 1)
        columns = torch.stack([logp - targets.reference_logp, logp, torch.ones_like(logp)])[:, :, None] * sides
        gained, whole, tokens = torch.stack([part.sum(1) for part in columns.split(lengths.tolist(), 1)], 1)
        margin = beta * (gained[:, 0] - gained[:, 1])
        if self._settings.loss == "ipo":  # for each token, as in its authors' experiments
            loss = (gained[:, 0] / tokens[:, 0] - gained[:, 1] / tokens[:, 1] - 1 / (2 * beta)).square()
        else:
            loss = -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
        return {
            "loss": loss,
            "accuracy": (margin.detach().round(decimals=4).sign() + 1) / 2,  # a tie, but for rounding, is half right
            "margin": margin,
            "logp/chosen": whole[:, 0],
            "logp/rejected": whole[:, 1],
        }

    def report(self, sums: Mapping[str, float], passed: int, skipped: Targets[Array]) -> Metrics:
        pairs = round(sums.get("pairs", 0))
        return {name: round(total / pairs, 6) for name, total in sums.items() if name != "pairs"}
