"""This module keeps Adam's moments as `optim.moments` and `optim.offload` say, and updates the smaller kinds.

Both settings apply to matrices. The moments of vectors, such as norms and biases, are always fp32 and on the device.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.seeds import derive_seed
from burnish.kernels.adam import AdamState, Update, adamw_
from burnish.kernels.device import device_of, free_memory
from burnish.kernels.packed_adam import Coefficients, Key, packed_adamw_
from burnish.kernels.pinned import pinned_zeros
from burnish.kernels.shards import first_index, local
from burnish.learner.settings import OptimSettings

PIECE = 2**22  # the most weights that are updated at once, unless one slice of a tensor's first axis has more


@dataclass(frozen=True)
class PackedState:
    """A PackedState holds a weight's two moments in one int16. Its step keys the rounding, and so is on the host."""

    weight: Tensor
    moments: Tensor
    step: Tensor


Slot = AdamState | PackedState


class MomentBytes(NamedTuple):
    """MomentBytes says how much memory Adam's moments take. On a CPU, all of it counts as the device's."""

    device: int
    host: int


def moment_bytes(parameters: Iterable[Tensor], settings: OptimSettings) -> MomentBytes:
    """Return the size of the moments of those parameters that are trained. They may be meta tensors, or shards."""
    trained = [local(weight) for weight in parameters if weight.requires_grad]
    matrices, each = [weight for weight in trained if weight.ndim > 1], 2 if settings.moments == "8bit" else 8
    of_vectors = 8 * sum(weight.numel() for weight in trained if weight.ndim <= 1)
    of_matrices = each * sum(weight.numel() for weight in matrices)
    if not settings.offload:
        return MomentBytes(of_vectors + of_matrices, 0)
    piece = max((min(_rows_in_a_piece(x), len(x)) * x.shape[1:].numel() for x in matrices), default=0)
    return MomentBytes(of_vectors + each * piece, of_matrices)


def check_offload(settings: OptimSettings, weights: Sequence[Tensor], device: torch.device, on_ranks: bool) -> None:
    """Refuse `optim.offload` anywhere but on one GPU in the main process, or if the host has no room for it."""
    if not settings.offload:
        return
    if on_ranks:
        raise BurnishError(
            "optim.offload is for a learner in the main process, and this run's is on ranks. Set it to false, and "
            "set cluster.offload if the ranks' memory is short."
        )
    if device_of(device).in_host_memory:
        raise BurnishError(
            f"optim.offload moves Adam's moments off a GPU, but this run is on {device}. Set it to false. "
            'For smaller moments, set optim.moments to "8bit".'
        )
    needed, free = moment_bytes(weights, settings).host, free_memory(torch.device("cpu"))
    if needed > free:
        smaller = "" if settings.moments == "8bit" else ' set optim.moments to "8bit",'
        raise BurnishError(
            f"optim.offload needs {needed / 1e9:.1f} GB of host memory for Adam's moments, but {free / 1e9:.1f} GB are "
            f"free. Free some,{smaller} or set optim.offload to false."
        )


def new_slot(weight: Tensor, settings: OptimSettings) -> Slot:
    """Return the state of a weight before its first update."""

    def zeros(dtype: torch.dtype) -> Tensor:
        if settings.offload and weight.ndim > 1:
            return pinned_zeros(weight.shape, dtype)
        return torch.zeros_like(weight, dtype=dtype)

    if settings.moments == "8bit" and weight.ndim > 1:
        return PackedState(weight, zeros(torch.int16), torch.zeros((), dtype=torch.int64))
    return AdamState(weight, zeros(weight.dtype), zeros(weight.dtype), torch.zeros((), device=local(weight).device))


def warm_up(device: torch.device) -> None:
    """Have the kernel for packed moments built and checked now, and not in the first step."""
    weight = torch.zeros(1, 16, device=device)
    by = Coefficients.of(Update(1.0, 0.0, (0.0, 0.0), 1.0, 0.0), 1)
    packed_adamw_(weight, weight.clone(), weight.short(), by, Key(0, 16))


@torch.no_grad()
def update_in_pieces_(slot: Slot, update: Update, seed: int) -> None:
    """Update a matrix whose moments are packed or offloaded. Offloaded ones are current once the device is idle.

    An element's rounding depends on the seed, the step and its place in the whole tensor, and so not on any split.
    """
    assert slot.weight.grad is not None
    weight, grad = local(slot.weight.detach()), local(slot.weight.grad)
    if isinstance(slot, PackedState):
        step, stride = int(slot.step) + 1, slot.weight.shape[1:].numel()
        by, first = Coefficients.of(update, step), derive_seed(seed, step) % 2**32 + first_index(slot.weight)

        def packed(row: int, weight: Tensor, grad: Tensor, moments: Tensor) -> None:
            packed_adamw_(weight, grad, moments, by, Key(first + row * stride, stride))

        _in_pieces(packed, weight, grad, local(slot.moments))
    else:

        def plain(_: int, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> None:
            weight.grad = grad
            adamw_([AdamState(weight, mean, square, slot.step.clone())], update)

        _in_pieces(plain, weight, grad, slot.exp_avg, slot.exp_avg_sq)
    slot.step.add_(1)
    torch.autograd.graph.increment_version(weight)


def _in_pieces(work: Callable[..., None], weight: Tensor, *others: Tensor) -> None:
    """Call `work` with each piece's first row, and its part of each tensor as a matrix on the weight's device.

    A part that had to be copied is copied back. All of this is queued on one stream, so nothing can race.
    """

    def on_device(row: int, homes: list[Tensor]) -> None:
        parts = [home.to(weight.device, non_blocking=True).contiguous() for home in homes]
        work(row, *(part.flatten(1) for part in parts))
        for home, part in zip(homes, parts, strict=True):
            if part is not home:
                home.copy_(part, non_blocking=True)

    rows = _rows_in_a_piece(weight)
    for row in range(0, len(weight) if weight.numel() else 0, rows):
        on_device(row, [each[row : row + rows] for each in (weight, *others)])


def _rows_in_a_piece(weight: Tensor) -> int:
    return max(PIECE // max(weight.shape[1:].numel(), 1), 1)
