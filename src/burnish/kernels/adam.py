"""One AdamW update of some parameters, with the gradient's clipping folded in."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from burnish.kernels import native


@dataclass(frozen=True)
class Slot:
    """A parameter, and Adam's state for it."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


@torch.no_grad()
def adamw_(
    slots: list[Slot], grad_scale: float, rate: float, betas: tuple[float, float], eps: float, decay: float
) -> None:
    """The twin is torch's fused optimiser, which also serves CUDA."""
    grads = [slot.weight.grad for slot in slots if slot.weight.grad is not None]
    if all(native.serves(tensor) and tensor.is_contiguous() for tensor in (*grads, *(slot.weight for slot in slots))):
        for slot, grad in zip(slots, grads, strict=True):
            first, second = (1 - beta ** (float(slot.step) + 1) for beta in betas)
            state = slot.weight, grad, slot.exp_avg, slot.exp_avg_sq, grad.numel()
            native.call("adamw", *state, grad_scale, 1 - rate * decay, rate / first, *betas, second**-0.5, eps)
            slot.step.add_(1)
        return
    if grad_scale != 1:
        torch._foreach_mul_(grads, grad_scale)
    weights, means, squares, steps = ([getattr(slot, name) for slot in slots] for name in vars(slots[0]))
    adamw(
        *(weights, grads, means, squares, [], steps),
        fused=True,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=rate,
        weight_decay=decay,
        eps=eps,
        maximize=False,
    )
