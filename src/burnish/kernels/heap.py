"""glibc's allocator: how much of it is in use, and keeping it from giving memory back."""

import contextlib
import ctypes
import functools
import mmap
import platform
import sys
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from burnish.kernels.machine import free_memory

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4  # from glibc's malloc.h
_MADV_HUGEPAGE = 14


class _Heap(ctypes.Structure):  # glibc's mallinfo2
    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


def bytes_in_use() -> int:
    """The heap is never trimmed, so the resident size is the same in every phase. It serves only without glibc."""
    if (mallinfo := _mallinfo()) is None:
        return psutil.Process().memory_info().rss
    figures = mallinfo()
    return figures.used + figures.mapped


@functools.cache
def _mallinfo() -> Any:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function is not None:
        function.restype = _Heap
    return function


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from handing large freed blocks to the kernel: faulting them in again can double a step's time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1), (_TOP_PAD, 64 << 20)):
        libc.mallopt(option, value)
    _ask_for_huge_pages(libc, free_memory(torch.device("cpu")) // 2)
    try:
        yield
    finally:
        for option, value in ((_MMAP_MAX, 65536), (_TRIM_THRESHOLD, 128 << 10), (_TOP_PAD, 128 << 10)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def _ask_for_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """Grow the heap by addresses that are not yet touched, and mark them: one fault then brings 512 small pages."""
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
