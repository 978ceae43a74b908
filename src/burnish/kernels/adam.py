"""This module makes one AdamW update of some parameters, with the gradient's clipping folded in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from burnish.kernels.seam import Kernel


@dataclass(frozen=True)
class AdamState:
    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


@dataclass(frozen=True)
class Update:
    """An Update holds the hyperparameters of one step. `grad_scale` multiplies the gradient, to clip it."""

    grad_scale: float
    rate: float
    betas: tuple[float, float]
    eps: float
    decay: float


@torch.no_grad()
def adamw_(states: list[AdamState], update: Update) -> None:
    """Update the weights in place, and count that as a change, so that any copy of them is known to be stale."""
    apply_adamw_(states[0].weight, states, update)
    torch.autograd.graph.increment_version([state.weight for state in states])


@Kernel
def apply_adamw_(first_weight: Tensor, states: list[AdamState], update: Update) -> None:
    """Run torch's fused optimiser, which is also a GPU's tuned form."""
    grads = [state.weight.grad for state in states if state.weight.grad is not None]
    if update.grad_scale != 1:
        torch._foreach_mul_(grads, update.grad_scale)
    weights, steps = [state.weight for state in states], [state.step for state in states]
    means, squares = [state.exp_avg for state in states], [state.exp_avg_sq for state in states]
    beta1, beta2 = update.betas
    options: Any = {"lr": update.rate, "beta1": beta1, "beta2": beta2, "eps": update.eps, "weight_decay": update.decay}
    adamw(weights, grads, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **options)
