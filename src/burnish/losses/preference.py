"""This module holds the losses that learn from preferences: DPO, IPO, SimPO, ORPO, KTO and a reward model's.

Each is a mean over an update's episodes. An episode is a pair of replies, or for KTO one labelled reply. The tokens of
a chosen or desirable reply have an advantage of 1, and those of a rejected or undesirable one -1.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.records import Metrics
from burnish.core.targets import Array, Scores, Targets
from burnish.losses.reduce import Divisors, Terms
from burnish.losses.settings import DPOSettings, KTOSettings, ORPOSettings, SimPOSettings

LARGEST_MEAN_LOGP = -1e-7  # At 0, a reply's odds would be infinite.


class PreferenceLoss:
    """A PreferenceLoss is the mean of what `by_episode` gives. Subclasses define that, and evaluation reads it too."""

    needs_preview = needs_start = sampled = False

    def active(self, targets: Targets[Array]) -> Array:
        return targets.eligible

    def divisors(self, targets: Targets[Tensor], preview: Tensor | None) -> Divisors:
        return Divisors.of(targets)

    def __call__(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> Terms:
        figures = self.by_episode(scores, targets, divisors)
        loss = figures.pop("loss")
        _, owner, lengths = targets.episode.unique_consecutive(return_inverse=True, return_counts=True)
        spread = {name: (each / lengths)[owner] for name, each in (figures | {"rows": torch.ones_like(loss)}).items()}
        return Terms(loss.sum() / divisors.episodes, spread)

    def by_episode(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> dict[str, Tensor]:
        """Return the loss and its statistics, each [episodes]."""
        raise NotImplementedError

    def report(self, sums: Mapping[str, float], passed: int, skipped: Targets[Array]) -> Metrics:
        rows = round(sums.get("rows", 0))
        return {name: round(total / rows, 6) for name, total in sums.items() if name != "rows"}


class DPOLoss(PreferenceLoss):
    """DPOLoss is the loss of DPO or IPO, which compare how far each side of a pair has moved from the reference."""

    def __init__(self, settings: DPOSettings) -> None:
        self._settings = settings

    def by_episode(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> dict[str, Tensor]:
        assert targets.reference_logp is not None
        beta, smoothing = self._settings.beta, self._settings.label_smoothing
        log_ratio, logp, tokens = _sums_by_side(targets, scores.logp - targets.reference_logp, scores.logp)
        margin = beta * _gap(log_ratio)
        if self._settings.loss == "ipo":  # IPO averages over tokens, as in its authors' experiments.
            loss = (_gap(log_ratio / tokens) - 1 / (2 * beta)).square()
        else:
            loss = -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
        return _figures(loss, margin) | _of_each_side("logp", logp)


class SimPOLoss(PreferenceLoss):
    """SimPOLoss asks for a gap between the mean log-probabilities of a pair's two sides. It needs no reference."""

    def __init__(self, settings: SimPOSettings) -> None:
        self._settings = settings

    def by_episode(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> dict[str, Tensor]:
        logp, tokens = _sums_by_side(targets, scores.logp)
        margin = self._settings.beta * _gap(logp / tokens)
        return _figures(-F.logsigmoid(margin - self._settings.gamma), margin) | _of_each_side("logp", logp)


class ORPOLoss(PreferenceLoss):
    """ORPOLoss is the SFT loss of the chosen replies, plus a penalty on each pair's log odds ratio."""

    def __init__(self, settings: ORPOSettings) -> None:
        self._settings = settings

    def divisors(self, targets: Targets[Tensor], preview: Tensor | None) -> Divisors:
        return Divisors.of(targets, kept=targets.eligible & (targets.advantage > 0))

    def by_episode(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> dict[str, Tensor]:
        logp, tokens = _sums_by_side(targets, scores.logp)
        # The mean of this over the pairs is the mean over the chosen tokens.
        cross_entropy = -logp[:, 0] * divisors.episodes / divisors.kept_tokens
        mean_logp = (logp / tokens).clamp(max=LARGEST_MEAN_LOGP)
        margin = _gap(mean_logp - (-mean_logp.expm1()).log())
        loss = cross_entropy - self._settings.beta * F.logsigmoid(margin)
        return _figures(loss, margin) | {"cross_entropy": cross_entropy} | _of_each_side("logp", logp)


class KTOLoss(PreferenceLoss):
    """KTOLoss moves each reply's log-ratio to the reference above or below the `baseline`, as its label says.

    The baseline is an estimate of the KL divergence. The credit makes it over a whole step, so no split changes it.
    """

    def __init__(self, settings: KTOSettings) -> None:
        self._settings = settings

    def by_episode(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> dict[str, Tensor]:
        assert targets.reference_logp is not None
        assert targets.baseline is not None
        settings, first = self._settings, _first_rows(targets)
        log_ratio = _sums_by_side(targets, scores.logp - targets.reference_logp)[0].sum(1)
        label, kl = targets.advantage[first], targets.baseline[first]
        margin = settings.beta * label * (log_ratio - kl)
        weight = torch.where(label > 0, settings.desirable_weight, settings.undesirable_weight)
        return _figures(weight * (-margin).sigmoid(), margin) | {"kl": kl}


class RewardModelLoss(PreferenceLoss):
    """RewardModelLoss is the Bradley-Terry loss. Each side has one target, whose `value` is its conversation's score.

    The `baseline` is the gap between the two scores that the pair's row asks for.
    """

    def by_episode(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> dict[str, Tensor]:
        assert scores.value is not None
        assert targets.baseline is not None
        score, _ = _sums_by_side(targets, scores.value)
        loss = -F.logsigmoid(_gap(score) - targets.baseline[_first_rows(targets)])
        return _figures(loss, _gap(score)) | _of_each_side("score", score)


def _sums_by_side(targets: Targets[Tensor], *columns: Tensor) -> Tensor:
    """Sum each column, and then a column of ones, over each reply: [columns + 1, episodes, 2], chosen side first."""
    _, lengths = targets.episode.unique_consecutive(return_counts=True)
    sides = torch.stack([targets.advantage > 0, targets.advantage < 0], 1)
    by_side = torch.stack([*columns, torch.ones_like(columns[0])])[:, :, None] * sides
    return torch.stack([part.sum(1) for part in by_side.split(lengths.tolist(), 1)], 1)


def _first_rows(targets: Targets[Tensor]) -> Tensor:
    _, lengths = targets.episode.unique_consecutive(return_counts=True)
    return lengths.cumsum(0) - lengths


def _gap(sides: Tensor) -> Tensor:
    return sides[:, 0] - sides[:, 1]


def _figures(loss: Tensor, margin: Tensor) -> dict[str, Tensor]:
    accuracy = (margin.detach().round(decimals=4).sign() + 1) / 2  # A tie, up to rounding, is half right.
    return {"loss": loss, "accuracy": accuracy, "margin": margin}


def _of_each_side(name: str, sides: Tensor) -> dict[str, Tensor]:
    return {f"{name}/chosen": sides[:, 0], f"{name}/rejected": sides[:, 1]}
