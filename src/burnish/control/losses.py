"""This module holds the control losses. Each takes a Batch and the networks' outputs on it, shaped like the mask.

`mask` is True to use the batch's mask, a tensor to replace it, or False to use none. Masked inputs are replaced before
any arithmetic, and every term, metric and statistic goes through `masked_reduce`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypedDict, Unpack, get_args

import torch
from torch import Tensor
from torch.nn import functional

from burnish.control.batch import Batch
from burnish.core.errors import BurnishError
from burnish.losses.reduce import Reduction, combine_masks, masked_reduce, scrub
from burnish.losses.tokens import bounded_exp

Mask = Tensor | bool | None
Distance = Literal["l1", "l2", "smooth_l1"]
_DISTANCES: dict[str, Callable[..., Tensor]] = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "smooth_l1": functional.smooth_l1_loss,
}


@dataclass(frozen=True)
class Loss:
    """A Loss holds the named terms of a loss, whose sum is `total`, and its metrics."""

    terms: dict[str, Tensor]  # weighted and reduced
    metrics: dict[str, Tensor]  # means over the real steps whatever the reduction, with no gradient

    @property
    def total(self) -> Tensor:
        return reduce(torch.add, self.terms.values())


class Terms:
    """Terms builds a Loss under a mask. Every input enters by `read`, and every output leaves by `add` or `log`."""

    def __init__(self, batch: Batch, mask: Mask, reduction: Reduction) -> None:
        if reduction not in get_args(Reduction):
            raise BurnishError(f"reduction is {reduction!r}. Use 'mean', 'sum' or 'none'.")
        if not isinstance(mask, Mask):
            raise BurnishError(f"mask is {mask!r:.60}. Give a tensor, True for the batch's own, or False for none.")
        if not isinstance(mask, Tensor):
            mask = batch.mask if mask else None
        self.mask = mask
        self.loss, self._reduction = Loss({}, {}), reduction
        self._first: tuple[str, torch.Size] | None = None

    def read(self, name: str, values: Tensor, ensemble: bool = False) -> Tensor:
        """Return an input with its padding zeroed. Shapes must match, or [steps] and [steps, 1] would broadcast."""
        shape = values.shape[1:] if ensemble else values.shape
        first, first_shape = self._first = self._first or (name, shape)
        if shape != first_shape:
            wanted = f"{tuple(first_shape)} after an ensemble axis" if ensemble else tuple(first_shape)
            raise BurnishError(f"{name} has shape {tuple(values.shape)}. To go with {first}, make it {wanted}.")
        return scrub(values, self._mask(ensemble))

    def add(self, name: str, values: Tensor, ensemble: bool = False) -> None:
        self.loss.terms[name] = masked_reduce(values, self._mask(ensemble), reduction=self._reduction)

    def log(self, name: str, values: Tensor, ensemble: bool = False) -> None:
        self.loss.metrics[name] = masked_reduce(values.detach(), self._mask(ensemble))

    def narrow(self, like: Tensor, keep: Tensor) -> None:
        self.mask = combine_masks(like, self.mask, keep)

    def _mask(self, ensemble: bool) -> Tensor | None:
        return self.mask[None] if ensemble and self.mask is not None else self.mask


class Options(TypedDict, total=False):
    """Options are the keywords that every policy-gradient loss takes. `PolicyTerms` has their defaults."""

    value: Tensor | None  # the critic's estimate, which is fitted to batch.returns
    entropy: Tensor | None
    value_weight: float
    entropy_weight: float
    distance: Distance
    normalise: bool  # whiten the advantages of the real steps
    mask: Mask
    reduction: Reduction


class PolicyTerms(Terms):
    """PolicyTerms builds a policy-gradient loss, and starts it with the value and entropy terms."""

    def __init__(
        self,
        batch: Batch,
        logp: Tensor,
        *,
        value: Tensor | None = None,
        entropy: Tensor | None = None,
        value_weight: float = 1.0,
        entropy_weight: float = 0.01,
        distance: Distance = "l2",
        normalise: bool = False,
        mask: Mask = True,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(batch, mask, reduction)
        self.logp, self._normalise = self.read("logp", logp), normalise
        self.value = None if value is None else self.read("value", value)
        if self.value is not None:
            self.add("value", value_weight * _distance(distance, self.value, self.read("returns", batch["returns"])))
        if entropy is not None:
            entropy = self.read("entropy", entropy)
            self.add("entropy", -entropy_weight * entropy)
            self.log("entropy", entropy)

    def advantage(self, advantage: Tensor) -> Tensor:
        advantage = self.read("advantage", advantage).detach()
        if not self._normalise:
            return advantage
        count = advantage.numel() if self.mask is None else int(combine_masks(advantage, self.mask).sum())
        centred = advantage - masked_reduce(advantage, self.mask)
        variance = masked_reduce(centred.square(), self.mask) * (count / max(count - 1, 1))
        return centred * (variance + 1e-8).rsqrt()

    def ratio(self, sampler_logp: Tensor) -> Tensor:
        log_ratio = self.logp - self.read("sampler_logp", sampler_logp).detach()
        self.log("kl_approx", -log_ratio.detach())
        return bounded_exp(log_ratio)


def _distance(distance: str, prediction: Tensor, target: Tensor) -> Tensor:
    if distance not in _DISTANCES:
        raise BurnishError(f"There is no distance called {distance!r}. Choose from {', '.join(_DISTANCES)}.")
    return _DISTANCES[distance](prediction, target.detach(), reduction="none")


def cloning_loss(
    batch: Batch,
    prediction: Tensor,
    *,
    distance: Distance | Literal["nll", "cross_entropy"] = "nll",
    action_mask: Tensor | None = None,
    mask: Mask = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Return the behaviour cloning loss.

    `prediction` is the log-probability of batch.action for nll, logits for cross_entropy, and otherwise an action.
    `action_mask` is false where a real step's action, or a part of it, is only padding.
    """
    terms = Terms(batch, mask, reduction)
    if action_mask is not None:
        terms.narrow(prediction[..., 0] if distance == "cross_entropy" else prediction, action_mask)
    prediction = terms.read("prediction", prediction)
    if distance == "nll":
        terms.add("cloning", -prediction)
    elif distance == "cross_entropy":
        action = scrub(batch["action"].reshape(prediction.shape[:-1]), terms.mask).long()
        terms.add("cloning", -prediction.log_softmax(-1).gather(-1, action[..., None])[..., 0])
    else:
        terms.add("cloning", _distance(distance, prediction, terms.read("action", batch["action"])))
    return terms.loss


def rnd_loss(
    batch: Batch,
    prediction: Tensor,
    target: Tensor,
    *,
    fraction: float = 0.25,
    generator: torch.Generator | None = None,
    mask: Mask = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Return the RND loss (Burda et al., 2018) of features [..., features], on a random `fraction` of the steps."""
    terms = Terms(batch, mask, reduction)
    error = (terms.read("prediction", prediction) - terms.read("target", target).detach()).square().mean(-1)
    terms.log("novelty", error)
    if fraction < 1:  # Draw numbers for real steps only, so that padding does not change which steps are chosen.
        real = combine_masks(error, terms.mask)
        chosen = torch.rand(int(real.sum()), generator=generator, device=error.device) < fraction
        terms.narrow(error, real.masked_scatter(real, chosen))
    terms.add("predictor", error)
    return terms.loss


def reinforce_loss(batch: Batch, logp: Tensor, **options: Unpack[Options]) -> Loss:
    """Return the REINFORCE loss (Williams, 1992): -logp times batch.returns, less the baseline `value` if given."""
    terms = PolicyTerms(batch, logp, **options)
    advantage = terms.read("returns", batch["returns"]) - (0 if terms.value is None else terms.value)
    terms.add("policy", -terms.logp * terms.advantage(advantage))
    return terms.loss


def a2c_loss(batch: Batch, logp: Tensor, **options: Unpack[Options]) -> Loss:
    """Return the advantage actor-critic loss (Mnih et al., 2016): -logp times batch.advantage."""
    terms = PolicyTerms(batch, logp, **options)
    terms.add("policy", -terms.logp * terms.advantage(batch["advantage"]))
    return terms.loss


def ppo_loss(batch: Batch, logp: Tensor, *, clip: float = 0.2, **options: Unpack[Options]) -> Loss:
    """Return the clipped PPO loss (Schulman et al., 2017). It reads batch.sampler_logp and batch.advantage."""
    terms = PolicyTerms(batch, logp, **options)
    ratio, advantage = terms.ratio(batch["sampler_logp"]), terms.advantage(batch["advantage"])
    gain, clipped = ratio * advantage, ratio.detach().clamp(1 - clip, 1 + clip) * advantage
    is_clipped = clipped < gain
    terms.add("policy", -torch.where(is_clipped, clipped, gain))
    terms.log("clip_fraction", is_clipped.to(gain.dtype))
    return terms.loss


def ppo_kl_loss(batch: Batch, logp: Tensor, kl: Tensor, *, beta: float = 1.0, **options: Unpack[Options]) -> Loss:
    """Return the PPO loss with a KL penalty in place of the clip. `kl` is KL(sampler || policy) at each step."""
    terms = PolicyTerms(batch, logp, **options)
    ratio, kl = terms.ratio(batch["sampler_logp"]), terms.read("kl", kl)
    terms.add("policy", beta * kl - ratio * terms.advantage(batch["advantage"]))
    terms.log("kl", kl)
    return terms.loss


def adapted_beta(beta: float, kl: float, target: float = 0.01) -> float:
    """Return the next `beta` for `ppo_kl_loss`, given the metric `kl` that the loss reported."""
    if kl > 1.5 * target:
        return beta * 2
    return beta / 2 if kl < target / 1.5 else beta


def redq_loss(
    batch: Batch,
    q: Tensor,
    next_q: Tensor,
    next_logp: Tensor,
    log_alpha: Tensor,
    *,
    policy_q: Tensor | None = None,
    logp: Tensor | None = None,
    target_entropy: float | None = None,
    gamma: float = 0.99,
    distance: Distance = "l2",
    mask: Mask = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Return the REDQ loss (Chen et al., 2021). It reads batch.reward and batch.terminated.

    Args:
        q: The critics' values of batch.action, as [critics, ...].
        next_q: Some target critics' values of an action sampled at the next observation, as [subset, ...].
        next_logp: The log-probability of that next action.
        log_alpha: The logarithm of the entropy's weight. It is tuned if there is a `target_entropy`.
        policy_q: The values [critics, ...] of a newly sampled action, with a gradient for the action alone.
        logp: The log-probability of that new action. Without `policy_q` and `logp`, only the critics learn.
    """
    if (policy_q is None) != (logp is None):
        raise BurnishError("The actor's term needs both policy_q and logp. Give both, or neither.")
    terms, alpha = Terms(batch, mask, reduction), log_alpha.detach().exp()
    q = terms.read("q", q, ensemble=True)
    with torch.no_grad():
        future = terms.read("next_q", next_q, ensemble=True).amin(0) - alpha * terms.read("next_logp", next_logp)
        future = future.masked_fill(terms.read("terminated", batch["terminated"]).bool(), 0)
        target = terms.read("reward", batch["reward"]) + gamma * future
    terms.add("critic", _distance(distance, q, target.expand_as(q)), ensemble=True)
    terms.log("q", q, ensemble=True)
    if policy_q is not None and logp is not None:
        logp = terms.read("logp", logp)
        terms.add("actor", alpha * logp - terms.read("policy_q", policy_q, ensemble=True), ensemble=True)
        _tune_alpha(terms, log_alpha, -logp, target_entropy)
    return terms.loss


def odt_loss(
    batch: Batch,
    logp: Tensor,
    entropy: Tensor,
    log_alpha: Tensor,
    *,
    target_entropy: float | None = None,
    mask: Mask = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Return the Online Decision Transformer's loss (Zheng et al., 2022): -logp, with a floor on the entropy."""
    terms = Terms(batch, mask, reduction)
    terms.add("likelihood", -terms.read("logp", logp))
    entropy = terms.read("entropy", entropy)
    terms.add("entropy", -log_alpha.detach().exp() * entropy)
    _tune_alpha(terms, log_alpha, entropy, target_entropy)
    return terms.loss


def _tune_alpha(terms: Terms, log_alpha: Tensor, entropy: Tensor, target: float | None) -> None:
    terms.log("entropy", entropy)
    if target is not None:
        terms.add("alpha", log_alpha.exp() * (entropy.detach() - target))
