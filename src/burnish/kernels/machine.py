"""What the machine at hand can do, and how much memory it has left."""

import contextlib
from pathlib import Path

import psutil
import torch

_OUT_OF_MEMORY = ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory")


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 products beat fp32 ones. Emulated, they are several times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated, within a container's limit too."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        if limit := group_limit(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup")):
            # The group's own usage counts page cache, which gives way, so only this process is taken off.
            free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def release_cached_memory() -> None:
    """Give the driver what torch has freed on a GPU, so that another process can have it."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that it was asked."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def group_limit(membership: str, root: Path) -> int | None:
    """The tightest memory limit on this process's control group or any above it, in either version of them."""
    limits = []
    for _, controllers, group in (line.split(":", 2) for line in membership.splitlines()):
        if controllers in ("", "memory"):
            own, name = Path(group.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int((root / controllers / folder / name).read_text()))
    return min(limits, default=None)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch has no type for it. Linux may instead kill the process, which only the budgets can prevent."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)
