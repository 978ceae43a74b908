"""This module chooses a device's set of kernels, once for a run, and makes it the active set."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch

from burnish.kernels import cpu
from burnish.kernels.cpu import native as native_module
from burnish.kernels.cpu.native import BuildFailed
from burnish.kernels.device import keeping_freed_memory
from burnish.runtime.threads import on_each_tensor_thread

__all__ = ["BuildFailed", "build_kernels", "using_kernels"]


def build_kernels(device: torch.device) -> float:
    """Build what can be built before the model is known, and return the seconds that it took, or 0.

    This raises BuildFailed if a CPU's kernels cannot be built. A GPU's are built and checked one by one, at first use.
    """
    return native_module.build().compile_seconds if device.type == "cpu" else 0.0


@contextlib.contextmanager
def using_kernels(device: torch.device, native: bool) -> Iterator[None]:
    """Compute on a device. Unless `native`, nothing is compiled, and only torch's own operators run."""
    same_threads = on_each_tensor_thread(partial(torch.set_num_threads, torch.get_num_threads()))
    if device.type == "cpu":
        with same_threads, keeping_freed_memory(), cpu.using(native_module.build() if native else None):
            yield
    else:
        from burnish.kernels import cuda  # It brings torch's compiler with it, which is slow to import.

        with same_threads, cuda.using(device, cuda.kernel_set(native)):
            yield
