"""This module keeps a GPU's saved activations in pinned host memory, and copies them while the GPU computes.

Copies run on a stream of their own, one tensor at a time. That stream waits for the main one before each copy, and the
main one waits for it before the tensor is read or freed. So neither ever touches memory that the other is using.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Torch rounds each pinned block up to a power of two, and keeps it for reuse. Blocks of one such size waste nothing.
BLOCK_BYTES = 2**24


def pinned_bytes(size: int) -> int:
    """Return the host memory that an offloaded tensor of `size` bytes takes, at most."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


@dataclass
class Offloaded:
    """Offloaded is one tensor's copy in host memory."""

    blocks: list[Tensor]
    shape: torch.Size
    before: "Offloaded | None"  # the tensor that was stored before this one, which the backward pass needs next


class HostStack:
    """A HostStack stores the tensors of one forward pass. The backward pass loads them, fastest in reverse order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _copy_stream(device)
        self._last: Offloaded | None = None
        self._copying: Tensor | None = None  # the GPU's tensor that the copy stream is reading or writing
        self._prefetched: Offloaded | None = None  # what that tensor is being filled from

    def store(self, tensor: Tensor) -> Offloaded:
        """Start to copy a tensor to the host. Its memory on the GPU is held until the next call."""
        self.finish()
        flat = tensor.detach().reshape(-1)
        parts = flat.split(BLOCK_BYTES // flat.itemsize)
        blocks = [torch.empty(len(part), dtype=part.dtype, device="cpu", pin_memory=True) for part in parts]
        self._start(flat, blocks, parts)
        self._last = Offloaded(blocks, tensor.shape, self._last)
        return self._last

    def load(self, stored: Offloaded) -> Tensor:
        """Return a stored tensor on the GPU, and start to fetch the one that was stored before it."""
        self._last = None  # Otherwise the host's copies would last as long as this stack does.
        if self._prefetched is not stored:
            self._fetch(stored)
        flat = self.finish()
        assert flat is not None
        if stored.before is not None:
            self._fetch(stored.before)
        return flat.view(stored.shape)

    def finish(self) -> Tensor | None:
        """Make the main stream wait for the copy in flight, and give up the GPU's tensor. The host does not wait."""
        flat, self._copying, self._prefetched = self._copying, None, None
        if flat is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return flat

    def __del__(self) -> None:
        self.finish()  # A pass that failed may have left a copy in flight.

    def _fetch(self, stored: Offloaded) -> None:
        self.finish()
        flat = torch.empty(stored.shape.numel(), dtype=stored.blocks[0].dtype, device=self._device)
        self._start(flat, flat.split(BLOCK_BYTES // flat.itemsize), stored.blocks)
        self._prefetched = stored

    def _start(self, flat: Tensor, targets: Any, sources: Any) -> None:
        self._copying = flat
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
