"""Joining other processes, by the back end that a device needs."""

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.kernels.device import device_of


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
