"""The control losses, on plain tensors. Each takes a batch, and what the networks made of it, shaped like its mask.

`mask` is True for the batch's own, a tensor to replace that, or False for none. Masked inputs are replaced before any
arithmetic, and every term, metric and statistic goes through the one masked reduction.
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
    terms: dict[str, Tensor]  # weighted and reduced
    metrics: dict[str, Tensor]  # means over the real steps whatever the reduction, with no gradient

    @property
    def total(self) -> Tensor:
        return reduce(torch.add, self.terms.values())


class Terms:
    """One loss in the making. Every input enters by `read`, and every output leaves by `add` or `log`."""

    def __init__(self, batch: Batch, mask: Mask, reduction: Reduction) -> None:
        if reduction not in get_args(Reduction):
            raise BurnishError(f"reduction is {reduction!r}. Use 'mean', 'sum' or 'none'.")
        if not isinstance(mask, Mask):
            raise BurnishError(f"mask is {mask!r:.60}. Give a tensor, True for the batch's own, or False for none.")
        self.mask = mask if isinstance(mask, Tensor) else batch.mask if mask else None
        self.loss, self._reduction = Loss({}, {}), reduction
        self._first: tuple[str, torch.Size] | None = None

    def read(self, name: str, values: Tensor, ensemble: bool = False) -> Tensor:
        """Shapes must be equal, since [steps] with [steps, 1] would broadcast to a square with no error."""
        first, shape = self._first = self._first or (name, values.shape[ensemble:])
        if values.shape[ensemble:] != shape:
            wanted = f"{tuple(shape)}{' after an ensemble axis' * ensemble}"
            raise BurnishError(f"{name} has shape {tuple(values.shape)}. To go with {first}, make it {wanted}.")
        return scrub(values, self._mask(ensemble))

    def add(self, name: str, values: Tensor, ensemble: bool = False) -> None:
        self.loss.terms[name] = masked_reduce(values, self._mask(ensemble), reduction=self._reduction)

    def log(self, name: str, values: Tensor, ensemble: bool = False) -> None:
        self.loss.metrics[name] = masked_reduce(values.detach(), self._mask(ensemble))

    def narrow(self, like: Tensor, own: Tensor) -> None:
        self.mask = combine_masks(like, self.mask, own)

    def _mask(self, ensemble: bool) -> Tensor | None:
        return self.mask[None] if ensemble and self.mask is not None else self.mask


class Options(TypedDict, total=False):
    """The keywords of every policy-gradient loss. `PolicyTerms` has their defaults."""

    value: Tensor | None  # the critic's, to be fitted to batch.returns
    entropy: Tensor | None
    value_weight: float
    entropy_weight: float
    distance: Distance
    normalise: bool  # whiten the advantages of the real steps
    mask: Mask
    reduction: Reduction


class PolicyTerms(Terms):
    """Begins with the critic's term and the entropy's."""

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
            self.add("value", value_weight * error_by(distance, self.value, self.read("returns", batch["returns"])))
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


def error_by(distance: str, prediction: Tensor, target: Tensor) -> Tensor:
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
    """Behaviour cloning. `action_mask` is false where a real step's action, or a part of it, is only padding.

    `prediction` is the log-probability of batch.action for nll, logits for cross_entropy, and otherwise an action.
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
        terms.add("cloning", error_by(distance, prediction, terms.read("action", batch["action"])))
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
    """Random network distillation (Burda et al., 2018), on a random `fraction` of the steps. Features come last."""
    terms = Terms(batch, mask, reduction)
    error = (terms.read("prediction", prediction) - terms.read("target", target).detach()).square().mean(-1)
    terms.log("novelty", error)
    if fraction < 1:  # a number is drawn for each real step only, so that padding does not change which are chosen
        real = combine_masks(error, terms.mask)
        chosen = torch.rand(int(real.sum()), generator=generator, device=error.device) < fraction
        terms.narrow(error, real.masked_scatter(real, chosen))
    terms.add("predictor", error)
    return terms.loss


def reinforce_loss(batch: Batch, logp: Tensor, **options: Unpack[Options]) -> Loss:
    """REINFORCE (Williams, 1992): -logp times batch.returns, less the baseline `value` if there is one."""
    terms = PolicyTerms(batch, logp, **options)
    advantage = terms.read("returns", batch["returns"]) - (0 if terms.value is None else terms.value)
    terms.add("policy", -terms.logp * terms.advantage(advantage))
    return terms.loss


def a2c_loss(batch: Batch, logp: Tensor, **options: Unpack[Options]) -> Loss:
    """Advantage actor-critic (Mnih et al., 2016): -logp times batch.advantage."""
    terms = PolicyTerms(batch, logp, **options)
    terms.add("policy", -terms.logp * terms.advantage(batch["advantage"]))
    return terms.loss


def ppo_loss(batch: Batch, logp: Tensor, *, clip: float = 0.2, **options: Unpack[Options]) -> Loss:
    """Clipped PPO (Schulman et al., 2017). It reads batch.sampler_logp and batch.advantage."""
    terms = PolicyTerms(batch, logp, **options)
    ratio, advantage = terms.ratio(batch["sampler_logp"]), terms.advantage(batch["advantage"])
    gain, clipped = ratio * advantage, ratio.detach().clamp(1 - clip, 1 + clip) * advantage
    is_clipped = clipped < gain
    terms.add("policy", -torch.where(is_clipped, clipped, gain))
    terms.log("clip_fraction", is_clipped.to(gain.dtype))
    return terms.loss


def ppo_kl_loss(batch: Batch, logp: Tensor, kl: Tensor, *, beta: float = 1.0, **options: Unpack[Options]) -> Loss:
    """PPO with a penalty in place of the clip. `kl` is KL(sampler || policy) at each step. See `adapted_beta`."""
    terms = PolicyTerms(batch, logp, **options)
    ratio, kl = terms.ratio(batch["sampler_logp"]), terms.read("kl", kl)
    terms.add("policy", beta * kl - ratio * terms.advantage(batch["advantage"]))
    terms.log("kl", kl)
    return terms.loss


def adapted_beta(beta: float, kl: float, target: float = 0.01) -> float:
    """The next penalty of `ppo_kl_loss`, given its metric `kl`."""
    return beta * 2 if kl > 1.5 * target else beta / 2 if kl < target / 1.5 else beta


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
    """Randomised ensembled double Q-learning (Chen et al., 2021). It reads batch.reward and batch.terminated.

    Args:
        q: [critics, ...], of batch.action.
        next_q: [subset, ...], from some of the target critics, of an action drawn at the next observation.
        next_logp: Of that action.
        log_alpha: The logarithm of the entropy's weight. It is tuned if there is a `target_entropy`.
        policy_q: [critics, ...], of an action drawn afresh, with a gradient for the action and none for the critics.
        logp: Of that action. Without these two, only the critics learn.
    """
    if (policy_q is None) != (logp is None):
        raise BurnishError("The actor's term needs both policy_q and logp. Give both, or neither.")
    terms, alpha = Terms(batch, mask, reduction), log_alpha.detach().exp()
    q = terms.read("q", q, ensemble=True)
    with torch.no_grad():
        future = terms.read("next_q", next_q, ensemble=True).amin(0) - alpha * terms.read("next_logp", next_logp)
        future = future.masked_fill(terms.read("terminated", batch["terminated"]).bool(), 0)
        target = terms.read("reward", batch["reward"]) + gamma * future
    terms.add("critic", error_by(distance, q, target.expand_as(q)), ensemble=True)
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
    """Online Decision Transformer (Zheng et al., 2022): the actions' likelihood, with the entropy held to a floor."""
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
