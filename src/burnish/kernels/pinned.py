"""This module allocates host memory that a GPU can copy to and from while the host goes on."""

import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError


def pinned_zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return zeros in page-locked memory of their own size. Torch's `pin_memory` would round up to a power of two."""
    pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, access=mmap.ACCESS_COPY)
    tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
    runtime: Any = torch.cuda.cudart()
    if code := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise BurnishError(
            f"CUDA could not lock host memory for Adam's moments (error {code}). Free some host memory, or set "
            "optim.offload to false."
        )
    weakref.finalize(tensor, _unpin, runtime, tensor.data_ptr(), pages).atexit = False
    return tensor


def _unpin(runtime: Any, address: int, pages: mmap.mmap) -> None:
    """Unlock some pages. They are an argument so that they stay mapped until then."""
    runtime.cudaHostUnregister(address)
