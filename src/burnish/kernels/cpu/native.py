"""Calling the C kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from burnish.kernels.cpu.compiler import Library

_library: Library | None = None  # like torch's number of threads, a setting of the whole process


@contextlib.contextmanager
def calling(library: Library | None) -> Iterator[None]:
    """Send each `call` to this library, for as long as the block lasts."""
    global _library
    before, _library = _library, library
    try:
        yield
    finally:
        _library = before


def serves(tensor: Tensor) -> bool:
    """Return whether the kernels can read a tensor."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0


def call(name: str, *arguments: Any) -> None:
    """A tensor is passed as its address, so the caller answers for its type and strides."""
    assert _library is not None
    raw = [x if x is None or isinstance(x, (int, float)) else x.data_ptr() for x in arguments]
    function = getattr(_library.functions, name)
    if not torch.autograd._profiler_enabled():
        return function(torch.get_num_threads(), *raw)
    with torch.profiler.record_function(name):
        return function(torch.get_num_threads(), *raw)


def packed_rows(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, with each row's contents adjacent. The rows themselves may lie apart."""
    return tensor if tensor.is_contiguous() or tensor[0].is_contiguous() else tensor.contiguous()
