"""One AdamW update of some parameters, with the gradient's clipping folded in."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from burnish.kernels.seam import Kernel


@dataclass(frozen=True)
class AdamState:
    """A parameter, and Adam's state for it."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


@dataclass(frozen=True)
class Update:
    """The numbers of one update."""

    grad_scale: float
    rate: float
    betas: tuple[float, float]
    eps: float
    decay: float


@torch.no_grad()
def adamw_(slots: list[AdamState], update: Update) -> None:
    """Update the weights in place, and count that as a change, so that any copy of them is known to be stale."""
    apply_adamw_(slots[0].weight, slots, update)
    torch.autograd.graph.increment_version([slot.weight for slot in slots])


@Kernel
def apply_adamw_(first_weight: Tensor, slots: list[AdamState], update: Update) -> None:
    """Run torch's fused optimiser, which is also a GPU's tuned form."""
    grads = [slot.weight.grad for slot in slots if slot.weight.grad is not None]
    if update.grad_scale != 1:
        torch._foreach_mul_(grads, update.grad_scale)
    weights, means, squares, steps = ([getattr(slot, name) for slot in slots] for name in vars(slots[0]))
    adamw(
        *(weights, grads, means, squares, [], steps),
        fused=True,
        amsgrad=False,
        beta1=update.betas[0],
        beta2=update.betas[1],
        lr=update.rate,
        weight_decay=update.decay,
        eps=update.eps,
        maximize=False,
    )
