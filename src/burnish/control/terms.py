"""What the control losses share: how inputs are masked, and how terms and metrics are reduced."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypedDict, get_args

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
