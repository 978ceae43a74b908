"""`torch.cuda`, for the card: its properties, streams that do all work at once, and graphs that really replay."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo  # It lists the members of torch.cuda, so it comes before they are replaced.

from strict_cuda import memory
from strict_cuda.memory import GPU, allocation_of
from strict_cuda.state import SHARED_BYTES, Launch, card


class Graph:
    """Replays the launches of a capture on the same addresses. It owns what the capture allocated, and nothing else."""

    def __init__(self) -> None:
        self.first_allocation = 0
        self._steps: list[Callable[[], object]] = []
        self._names: list[str] = []
        self._owned: list[torch.Tensor] = []
        self._borrowed: dict[tuple[int, int], str] = {}  # each block that it reads, and a kernel that does

    def record(self, launch: Launch, steps: list[Callable[[], object]]) -> None:
        self._steps += steps
        self._names.append(launch.name)
        for tensor in (each for each in launch.read + launch.written if each.is_cuda and each.numel()):
            if (block := allocation_of(tensor))[1] < self.first_allocation:
                self._borrowed[block] = launch.name
            elif not (card.hollow and tensor.ndim and tensor.is_floating_point()):  # which is never read or written
                self._owned.append(tensor)

    def replay(self) -> None:
        for (start, number), name in self._borrowed.items():
            if memory.library.strict_number(start) != number:
                raise RuntimeError(f"A graph's {name} reads memory that has been freed")
        card.counts["replays"] += 1
        card.launches.update(self._names)
        for step in self._steps:
            step()


@contextlib.contextmanager
def _capturing(graph: Graph, **_: Any) -> Iterator[None]:
    card.counts["captures"] += 1
    card.capture, graph.first_allocation = graph, memory.allocations.value + 1
    try:
        yield
    finally:
        card.capture = None


class Stream:
    """Stands for an event too. All work is done at once and in order, so no race between streams can show."""

    device, device_index, cuda_stream = GPU, 0, 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def record_event(self, *_: Any) -> "Stream":
        return self

    wait_stream = wait_event = wait = record = synchronize = query = record_event


class _Device(contextlib.nullcontext[None]):
    pass


@functools.cache
def _properties(*_: Any) -> Any:
    return types.SimpleNamespace(
        name=f"Strict sm_{card.capability}",
        major=card.capability // 10,
        minor=card.capability % 10,
        multi_processor_count=card.multiprocessors,
        total_memory=memory.capacity.value,
        shared_memory_per_block_optin=SHARED_BYTES[card.capability],
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        gcnArchName="strict",
        memory_clock_rate=2619000,
        memory_bus_width=5120,
        L2_cache_size=50 * 2**20,
    )


def _set_sync_debug_mode(mode: int | str) -> None:
    card.waits_raise = mode in (2, "error")


def _patch_storages() -> None:
    """A CPU build can neither make nor resize a bare storage on cuda."""
    clone, resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def cloned(held: torch.UntypedStorage) -> torch.UntypedStorage:
        if not held.is_cuda:
            return clone(held)
        return torch.empty(0, dtype=torch.uint8, device=GPU).set_(held).clone().untyped_storage()

    def resized(held: torch.UntypedStorage, size: int) -> Any:
        return memory.library.strict_resize(held._cdata, size) if held.is_cuda else resize(held, size)

    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = cloned, resized


def register() -> None:
    used, peak, capacity = memory.used, memory.peak, memory.capacity
    idle = ("_lazy_init", "set_device", "empty_cache", "set_rng_state", "manual_seed_all", "set_stream")
    vars(torch.cuda).update(
        {name: lambda *_, **__: None for name in idle},  # each its own function, as torch's compiler requires
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=_Device,
        _DeviceGuard=_Device,
        _exchange_device=lambda _: 0,
        _maybe_exchange_device=lambda _: 0,
        stream=lambda _: contextlib.nullcontext(),
        Stream=Stream,
        Event=type("Event", (Stream,), {}),
        current_stream=lambda *_, **__: Stream(),
        CUDAGraph=Graph,
        graph=_capturing,
        graph_pool_handle=lambda: object(),
        is_current_stream_capturing=lambda: card.capture is not None,
        synchronize=lambda *_: card.stall("waits", "synchronize"),
        get_sync_debug_mode=lambda: 2 * card.waits_raise,
        set_sync_debug_mode=_set_sync_debug_mode,
        get_rng_state=lambda *_: torch.zeros(16, dtype=torch.uint8),
        get_device_name=lambda *_: _properties().name,
        get_device_capability=lambda *_, **__: divmod(card.capability, 10),
        get_device_properties=lambda *_, **__: _properties(),
        is_bf16_supported=lambda including_emulation=True: including_emulation or card.capability >= 80,
        mem_get_info=lambda *_: (capacity.value - used.value, capacity.value),
        cudart=lambda: types.SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0),
        get_per_process_memory_fraction=lambda *_: 1.0,
        set_per_process_memory_fraction=lambda *_: None,
        memory_allocated=lambda *_: used.value,
        memory_reserved=lambda *_: used.value,
        max_memory_allocated=lambda *_: peak.value,
        reset_peak_memory_stats=lambda *_: setattr(peak, "value", used.value),
    )
    _patch_storages()
    torch.autograd.set_multithreading_enabled(False)  # so that an error in a backward pass has its caller's frames
