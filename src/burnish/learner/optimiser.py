"""AdamW with clipping, whose whole state is a flat set of named tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from burnish.core.errors import BurnishError
from burnish.core.seeds import derive_seed
from burnish.kernels.adam import AdamState, Update, adamw_
from burnish.kernels.device import synchronize
from burnish.kernels.shards import local
from burnish.learner.moments import PackedState, Slot, check_offload, new_slot, update_in_pieces_, warm_up
from burnish.learner.settings import OptimSettings
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh


@dataclass(frozen=True)
class Part:
    """A Part is a module whose parameters are trained at one rate."""

    module: nn.Module
    constant_rate: float | None = None  # None follows the schedule


class Optimiser:
    """An Optimiser updates some modules, which are clipped together. Each is given under a prefix for its names."""

    def __init__(
        self, parts: Mapping[str, Part], settings: OptimSettings, mesh: Mesh = SINGLE_PROCESS, seed: int = 0
    ) -> None:
        self._settings, self._mesh, self._seed, self._grad_scale = settings, mesh, seed, 1.0
        self._slots: dict[str, Slot] = {}
        self._groups: dict[tuple[float | None, float], list[str]] = defaultdict(list)  # names, by rate and decay
        trained = [weight for part in parts.values() for weight in part.module.parameters() if weight.requires_grad]
        self._devices = {local(weight).device for weight in trained}
        for device in self._devices:
            check_offload(settings, trained, device, mesh.sharded)
            if settings.moments == "8bit":
                warm_up(device)
        for prefix, part in parts.items():
            for name, weight in part.module.named_parameters():
                if weight.requires_grad:
                    self._slots[prefix + name] = new_slot(weight, settings)
                    self._groups[part.constant_rate, settings.weight_decay * (weight.ndim > 1)].append(prefix + name)

    def norm(self) -> float:
        """Return the norm of the gradient as it is held, with any loss scale."""
        grads = []
        for slot in self._slots.values():
            if slot.weight.grad is None:  # Adam steps every weight, so that skipping a pass changes no update.
                slot.weight.grad = torch.zeros_like(slot.weight)
            grads.append(slot.weight.grad)
        return self._mesh.norm(grads)

    def clip(self, loss_scale: float = 1.0) -> float:
        """Have the next update divide the gradient by its `loss_scale` and clip it. Return its norm between the two."""
        norm = self.norm() / loss_scale
        if not math.isfinite(norm):
            raise BurnishError(
                "The gradient is not finite, so it was not applied. Train again with a lower optim.lr, "
                "or with rewards of a smaller scale."
            )
        limit = self._settings.max_grad_norm
        self._grad_scale = (limit / norm if limit is not None and norm > limit else 1.0) / loss_scale
        return norm

    def update(self, rate: float) -> None:
        betas, eps = self._settings.betas, self._settings.eps
        for (constant_rate, decay), names in self._groups.items():
            update = Update(self._grad_scale, rate if constant_rate is None else constant_rate, betas, eps, decay)
            together = []
            for name in names:
                slot = self._slots[name]
                if isinstance(slot, PackedState) or (self._settings.offload and slot.weight.ndim > 1):
                    update_in_pieces_(slot, update, derive_seed(self._seed, "moments", name))
                else:
                    together.append(_own_part(slot) if self._mesh.sharded else slot)
            if together:
                adamw_(together, update)
        if self._settings.offload:  # A checkpoint reads the host's moments without waiting for the device.
            for device in self._devices:
                synchronize(device)

    def drop_gradient(self) -> None:
        for slot in self._slots.values():
            slot.weight.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """Return the live weights and moments, under their names in a checkpoint."""
        return {
            f"{'weights' if kind == 'weight' else kind}/{name}": tensor.detach()
            for name, slot in self._slots.items()
            for kind, tensor in vars(slot).items()
        }


def _own_part(slot: AdamState) -> AdamState:
    part = AdamState(*(local(tensor.detach()) for tensor in vars(slot).values()))
    part.weight.grad = None if slot.weight.grad is None else local(slot.weight.grad)
    return part
