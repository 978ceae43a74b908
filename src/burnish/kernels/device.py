"""What differs between a CPU and a GPU, as facts that other packages read in place of asking which one they have."""

import contextlib
import ctypes
import functools
import mmap
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.records import Metrics

_OUT_OF_MEMORY = ("DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory")
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4  # from glibc's malloc.h
_MADV_HUGEPAGE = 14
SAMPLE_SECONDS = 0.05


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


@dataclass(frozen=True)
class Device:
    """The traits of one type of device."""

    takes_gpu: bool  # whether a process that computes on it needs a GPU from Ray, which an engine may have to share
    in_host_memory: bool  # whether every process on a machine draws on the same memory
    collectives: str  # the back end of torch.distributed
    # In bf16 a GPU keeps one bf16 copy of the weights, and passes bf16 between the products of a layer. A CPU rounds
    # the operands of each product as it packs them, and everything else stays in fp32.
    copies_weights: bool
    groups_experts: bool  # whether experts run as grouped products of ours, and not as transformers would run them
    keys_by_token: bool  # whether a page of the cache holds one key after another, or one dimension after another
    warms_up: bool  # whether kernels are built on first use, so that a small step must come before the first
    burst: int  # tokens that are drawn before the host looks at them; those past a reply's end are thrown away
    prefill_tokens: int  # in one pass over new contexts
    cache_share: float  # of the memory that is free while sampling
    most_cache_tokens: int
    saturating_tokens: int  # a larger micro-batch is no faster
    most_tokens: int  # in a micro-batch
    head_logits: int  # that the output head holds at once, unless its tile would then be narrower than the next
    narrowest_head_tile: int
    compared_logits: int  # that a student and a teacher each hold at once

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the type of what passes between a layer's products. The residual stream is always fp32."""
        return dtype if self.copies_weights else torch.float32


DEVICES = {
    "cpu": Device(
        takes_gpu=False,
        in_host_memory=True,
        collectives="gloo",
        copies_weights=False,
        groups_experts=False,
        keys_by_token=False,
        warms_up=False,
        burst=1,
        prefill_tokens=2048,
        cache_share=0.4,
        most_cache_tokens=2**15,
        saturating_tokens=512,
        most_tokens=2**14,
        head_logits=2**21,  # so that they stay in the processor's cache
        narrowest_head_tile=384,
        compared_logits=2**23,
    ),
    "cuda": Device(
        takes_gpu=True,
        in_host_memory=False,
        collectives="cpu:gloo,cuda:nccl",
        copies_weights=True,
        groups_experts=True,
        keys_by_token=True,
        warms_up=True,
        burst=16,
        prefill_tokens=8192,
        cache_share=0.85,
        most_cache_tokens=2**22,
        saturating_tokens=8192,
        most_tokens=2**17,
        head_logits=0,  # Every tile is as wide as the next figure, since each width is another kernel to compile.
        narrowest_head_tile=8192,
        compared_logits=2**26,
    ),
}


def device_of(place: torch.device | str) -> Device:
    return DEVICES[torch.device(place).type if isinstance(place, str) else place.type]


def choose_device(asked: str) -> str:
    """Return the name of the device that a setting asks for. "auto" is a GPU if there is one."""
    name = asked if asked != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BurnishError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs. Set device to cpu.")
    return name


def refuse_named_gpu(asked: str) -> None:
    """Refuse a GPU's number for a run on a cluster."""
    if asked.startswith("cuda:"):
        raise BurnishError(
            "On a cluster, Ray chooses each process's GPU. Set device to cuda, and CUDA_VISIBLE_DEVICES."
        )


def wants_gpu(asked: str, cluster_gpus: float) -> bool:
    """Return whether a run takes GPUs from a cluster that has this many."""
    return cluster_gpus > 0 if asked == "auto" else device_of(asked).takes_gpu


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


@contextlib.contextmanager
def measuring(device: torch.device, name: str, into: Metrics) -> Iterator[None]:
    """Note a phase's time, and the most bytes that were allocated during it."""
    began, peaks = time.perf_counter(), [0]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield
        torch.cuda.synchronize(device)
        peaks[0] = torch.cuda.max_memory_allocated(device)
    else:
        ended = threading.Event()
        sampler = threading.Thread(target=_sample, args=(peaks, ended), daemon=True)
        sampler.start()
        try:
            yield
        finally:
            ended.set()
            sampler.join()
    into[f"seconds/{name}"], into[f"memory/{name}"] = time.perf_counter() - began, peaks[0]


def _sample(peaks: list[int], ended: threading.Event) -> None:
    peaks[0] = bytes_in_use()
    while not ended.wait(SAMPLE_SECONDS):
        peaks[0] = max(peaks[0], bytes_in_use())


class Trace:
    """Of torch's operators and the C kernels. Start and stop it on the thread that runs them."""

    def __init__(self) -> None:
        self._profile = torch.profiler.profile()

    def start(self) -> None:
        self._profile.start()

    def stop(self, path: Path | None) -> None:
        self._profile.stop()
        if path is not None:
            self._profile.export_chrome_trace(str(path))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within this, torch's random numbers on the CPU depend on the seed alone. The caller's go on afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def join_ranks(store: dist.Store, rank: int, size: int, device: str, timeout: timedelta) -> None:
    """Make torch's default group. What is on the host goes by gloo."""
    if device == "cuda":
        torch.cuda.set_device(0)  # A rank sees only its own.
    dist.init_process_group(device_of(device).collectives, store=store, rank=rank, world_size=size, timeout=timeout)


def broadcaster(
    listener: socket.socket, size: int, device: torch.device, name: str, timeout: timedelta
) -> Callable[[Tensor], object]:
    """Return a way to broadcast as rank 0 of a named group apart from the default one, as SGLang makes it."""
    host, port = listener.getsockname()
    store: dist.Store = dist.TCPStore(host, port, size, True, timeout, master_listen_fd=listener.detach())
    for prefix in (name, f"{name}/", f"{device.type}/"):
        store = dist.PrefixStore(prefix, store)
    if device.type == "cuda":
        group: Any = dist.ProcessGroupNCCL(store, 0, size, dist.ProcessGroupNCCL.Options())
    else:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]  # no other way to name our address
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=host)], timeout
        group = dist.ProcessGroupGloo(store, 0, size, options)
    return lambda tensor: group.broadcast([tensor]).wait()


def nccl_stream(device: torch.device) -> Any:
    """Return the stream on which a communicator that is not torch's must send."""
    return torch.cuda.current_stream(device)
