"""Every RL method uses this one policy loss: -objective * keep * correction + regularisers, reduced under a mask.

`keep` is 0 for a token that a trust-region mask drops, and `correction` is an importance weight for the gap between the
sampler and the policy at the start of the step. Tensors have the shape [targets] unless a function says otherwise.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from burnish.core.errors import BurnishError, first_line
from burnish.core.records import Metrics
from burnish.core.targets import Array, Scores, Targets
from burnish.losses.objectives import choose_objective
from burnish.losses.reduce import Divisors, Terms, combine_masks, episode_mean, episode_sum, masked_reduce, scrub
from burnish.losses.settings import CorrectionSettings, CriticSettings, LossSettings
from burnish.losses.tokens import Tokens, bounded_exp


def trust_masks(settings: LossSettings, logp: Tensor, sampler_logp: Tensor, advantage: Tensor) -> dict[str, Tensor]:
    """Return each enabled trust-region mask by name. A mask is true for the tokens that it keeps."""
    kept = {}
    if settings.kl_mask_threshold:
        kept["kl"] = (logp - sampler_logp).square() / 2 <= settings.kl_mask_threshold
    if settings.dppo_mask != "none":
        p, q = logp.exp(), sampler_logp.exp()
        distance = (p - q).abs()
        if settings.dppo_mask == "kl":  # the binary KL, between sampling this token and any other
            distance = q * (sampler_logp - logp) + (1 - q) * ((1 - q + 1e-8) / (1 - p + 1e-8)).log()
        rose = (p > q) & (distance > settings.dppo_mask_high)
        fell = (p < q) & (distance > settings.dppo_mask_low)
        kept["dppo"] = ~(rose | fell if settings.dppo_mask == "ipo" else torch.where(advantage > 0, rose, fell))
    return kept


def correction(settings: CorrectionSettings, gap: Tensor, episode: Tensor, eligible: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's importance weight and whether to keep it. `gap` is `start_logp - sampler_logp`."""
    pool = episode_sum if settings.level == "sequence" else episode_mean
    statistic = bounded_exp(gap if settings.level == "token" else pool(gap, episode, eligible))
    bounded = statistic.clamp(settings.low or 0, settings.high or math.inf)
    if settings.mode == "truncate":
        return bounded, torch.ones_like(eligible)
    weight = bounded_exp(gap) if settings.level == "geometric" else statistic
    return weight if settings.mode == "mask" else torch.ones_like(gap), bounded == statistic


def kl_estimate(estimator: str, logp: Tensor, target_logp: Tensor) -> Tensor:
    """Estimate KL(policy || target) at each sampled token. "k3+" has the value of k3 and the gradient of k2."""
    gap = target_logp - logp
    if estimator == "k1":
        return -gap
    if estimator == "abs":
        return gap.abs()
    k2 = gap.square() / 2
    if estimator == "k2":
        return k2
    k3 = bounded_exp(gap) - 1 - gap
    return k3 if estimator == "k3" else k3.detach() + (k2 - k2.detach())


def value_error(value: Tensor, start_value: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Return half the critic's squared error. Moving further than `clip` from `start_value` earns nothing."""
    error = (value - returns).square()
    if clip is not None:
        error = torch.maximum(error, (value.clamp(start_value - clip, start_value + clip) - returns).square())
    return error / 2


class PolicyLoss:
    """PolicyLoss is the `Loss` of every RL method. It includes the value loss if the run has a critic."""

    sampled = True

    def __init__(self, settings: LossSettings, critic: CriticSettings | None = None) -> None:
        self._settings, self._critic, self._objective = settings, critic, choose_objective(settings)
        self.needs_preview = settings.denominator == "kept"
        anchors_at_start = settings.reads_anchor and settings.anchor != "sampler"
        self.needs_start = settings.correction.mode != "none" or anchors_at_start

    def active(self, targets: Targets[Array]) -> Array:
        settings = self._settings
        regularised = settings.kl_tau or settings.entropy_coef or settings.kl.applies("loss") or settings.teacher_tau
        return targets.eligible & (bool(regularised or settings.custom or self._critic) | (targets.advantage != 0))

    def divisors(self, targets: Targets[Tensor], preview: Tensor | None) -> Divisors:
        if preview is None:
            return Divisors.of(targets)
        logp = scrub(preview, targets.eligible)
        masks, _ = self._masks_and_weight(logp, _scrubbed(targets, logp))
        return Divisors.of(targets, combine_masks(logp, targets.eligible, *masks.values()))

    def __call__(self, scores: Scores[Tensor], targets: Targets[Tensor], divisors: Divisors) -> Terms:
        eligible = targets.eligible
        logp = scrub(scores.logp, eligible)
        targets = _scrubbed(targets, logp.detach())
        tokens = self._tokens(logp, scores, targets)
        masks, weight = self._masks_and_weight(logp.detach(), targets)
        kept = combine_masks(logp, eligible, *masks.values())
        gain = self._gain(tokens, targets.episode, eligible)
        counted = kept if self.needs_preview else eligible
        terms = torch.where(kept, -gain * weight, 0)
        loss = self._aggregate(terms, targets, counted, divisors.kept_tokens, divisors.episodes)
        penalty = self._penalty(tokens, targets)
        statistics = _statistics(tokens, targets, gain, masks, kept)
        if self._critic is not None:
            assert scores.value is not None and targets.value is not None and targets.returns is not None
            error = value_error(scrub(scores.value, eligible), targets.value, targets.returns, self._critic.clip)
            penalty, statistics["value_loss"] = penalty + self._critic.coef * error, error
        extra = self._aggregate(penalty, targets, eligible, divisors.tokens, divisors.episodes)
        return Terms(loss + extra, statistics)

    def report(self, sums: Mapping[str, float], passed: int, skipped: Targets[Array]) -> Metrics:
        """Return the metrics. A skipped token has no advantage and no known ratio, and is not clipped or masked."""
        eligible = max(passed + len(skipped.call), 1)
        metrics = {
            name: total / (eligible if name.startswith(("advantage", "clipped", "masked/")) else max(passed, 1))
            for name, total in sums.items()
            if not name.startswith("_")
        }
        # Leaving out the skipped tokens would overstate the entropy, so -logp estimates theirs without bias.
        metrics["entropy"] = (sums.get("entropy", 0) - float(skipped.sampler_logp.sum())) / eligible
        spread = sums.get("_kept", 0) * sums.get("_ratio_squared", 0)
        return metrics | {"ess": sums["_ratio"] ** 2 / spread if spread else 0.0}

    def _aggregate(self, terms: Tensor, targets: Targets[Tensor], mask: Tensor, tokens: int, episodes: int) -> Tensor:
        """Reduce the terms in `mask` as loss.aggregation says. `tokens` and `episodes` count the whole update."""
        mode, weight = self._settings.aggregation, targets.weight
        if mode == "none":
            return masked_reduce(terms, mask, weights=weight, reduction="none")
        if mode == "sequence_mean":
            weight = weight / episode_sum(torch.ones_like(terms), targets.episode, mask).clamp(min=1)
        length = (self._settings.length_constant or 1) if mode == "constant" else 1
        return masked_reduce(terms, mask, weights=weight, divisor=tokens if mode == "token_mean" else episodes * length)

    def _tokens(self, logp: Tensor, scores: Scores[Tensor], targets: Targets[Tensor]) -> Tokens:
        entropy = scrub(_present(scores.entropy), targets.eligible)
        anchor = targets.sampler_logp if self._settings.anchor == "sampler" else _present(targets.start_logp)
        return Tokens(logp, entropy, self._advantage(logp.detach(), targets), anchor, targets.sampler_logp)

    def _advantage(self, logp: Tensor, targets: Targets[Tensor]) -> Tensor:
        settings, advantage = self._settings, self._settings.adv_tau * targets.advantage
        if settings.teacher_tau:
            return advantage + settings.teacher_tau * (_present(targets.teacher_logp) - logp)
        return advantage

    def _masks_and_weight(self, logp: Tensor, targets: Targets[Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """Return the masks by name, each true for the tokens that it keeps, and the correction's importance weight."""
        settings = self._settings
        # The reward's advantage sets the side of a mask, as in prime-rl; where it is 0, the teacher's does.
        side = torch.where(settings.adv_tau * targets.advantage != 0, targets.advantage, self._advantage(logp, targets))
        masks, weight = trust_masks(settings, logp, targets.sampler_logp, side), torch.ones_like(logp)
        if settings.correction.mode != "none":
            gap = _present(targets.start_logp) - targets.sampler_logp
            weight, kept = correction(settings.correction, gap, targets.episode, targets.eligible)
            if settings.correction.mode != "truncate":
                masks["correction"] = kept
        return masks, weight

    def _gain(self, tokens: Tokens, episode: Tensor, eligible: Tensor) -> Tensor:
        """Call the objective on each episode's eligible tokens in turn, so that packing cannot change its result."""
        rows = eligible.nonzero()[:, 0]
        parts = rows.split(episode[rows].unique_consecutive(return_counts=True)[1].tolist())
        gains = [self._call_objective(tokens[part]) for part in parts]
        return (0 * tokens.logp).index_add(0, rows, torch.cat(gains)) if gains else 0 * tokens.logp

    def _call_objective(self, tokens: Tokens) -> Tensor:
        try:
            gain = self._objective(tokens)
        except Exception as error:
            if not self._settings.custom:
                raise
            raise BurnishError(f"loss.objective raised {type(error).__name__}: {first_line(error)}.") from error
        if not isinstance(gain, Tensor) or gain.shape != tokens.logp.shape:
            given = f"shape {tuple(gain.shape)}" if isinstance(gain, Tensor) else f"a {type(gain).__name__}"
            raise BurnishError(
                f"loss.objective returned {given} for {len(tokens.logp)} tokens. Return a tensor with one gain for "
                "each token; loss.aggregation reduces them."
            )
        if self._settings.custom and not gain.isfinite().all():
            raise BurnishError("loss.objective returned a gain that is not finite. Guard logs, roots and divisions.")
        if not gain.requires_grad and tokens.logp.requires_grad:
            raise BurnishError("loss.objective returned no gradient. Compute it from tokens.logp or tokens.ratio.")
        return gain.to(tokens.logp.dtype)

    def _penalty(self, tokens: Tokens, targets: Targets[Tensor]) -> Tensor:
        """Return the sum of the regularisers: the two KL penalties, less the entropy bonus."""
        settings, kl = self._settings, self._settings.kl
        penalty = settings.kl_tau * (tokens.logp - tokens.sampler_logp).square()
        if kl.applies("loss"):
            target = tokens.sampler_logp if kl.target == "sampler" else _present(targets.reference_logp)
            estimate = kl_estimate(kl.estimator, tokens.logp, target)
            penalty = penalty + kl.coef * (estimate * tokens.ratio if kl.ratio_weighted else estimate)
        return penalty - settings.entropy_coef * tokens.entropy if settings.entropy_coef else penalty


def _scrubbed(targets: Targets[Tensor], logp: Tensor) -> Targets[Tensor]:
    """Return the targets with 0 in ineligible rows. Before a step's first update, `logp` serves as `start_logp`."""
    eligible = targets.eligible
    targets = targets if targets.start_logp is not None else replace(targets, start_logp=logp)
    return targets.map(lambda column: scrub(column, eligible) if column.is_floating_point() else column)


def _statistics(
    tokens: Tokens, targets: Targets[Tensor], gain: Tensor, masks: Mapping[str, Tensor], kept: Tensor
) -> dict[str, Tensor]:
    """Return the per-token values that `report` receives as sums. A name that starts with _ is not a metric."""
    # A token counts as clipped if the objective gives it no gradient. This test works for a user's objective too.
    (slope,) = torch.autograd.grad(gain.sum(), tokens.logp, retain_graph=True)
    logp = tokens.logp.detach()
    ratio = torch.where(kept, bounded_exp(logp - tokens.sampler_logp), 0)
    statistics = {
        "entropy": tokens.entropy,
        "advantage": tokens.advantage.abs(),
        "clipped": (slope == 0) & (tokens.advantage != 0),
        "kl/sampler": kl_estimate("k3", logp, tokens.sampler_logp),
        "_advantage": tokens.advantage,
        "_kept": kept,
        "_ratio": ratio,
        "_ratio_squared": ratio.square(),
    }
    for role, column in (("reference", targets.reference_logp), ("teacher", targets.teacher_logp)):
        if column is not None:
            statistics[f"kl/{role}"] = kl_estimate("k3", logp, column)
    for name, mask in masks.items():
        statistics[f"masked/{name}/positive"] = ~mask & (tokens.advantage > 0)
        statistics[f"masked/{name}/negative"] = ~mask & (tokens.advantage < 0)
    return statistics


def _present(column: Tensor | None) -> Tensor:
    assert column is not None, "the credit or the learner left out a column that the loss's settings need"
    return column
