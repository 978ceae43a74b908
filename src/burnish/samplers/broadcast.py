"""Weights can reach an engine by a broadcast, in a process group of this process and the engine's workers.

Each collective blocks until the engine takes part, which it does only while it handles the matching HTTP request. The
two therefore run together, the collective on a thread that can be abandoned if the engine refuses the request or dies.
"""

import asyncio
import importlib
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.core.errors import BurnishError, first_line, first_of
from burnish.core.protocols import Weights
from burnish.kernels.device import broadcaster, nccl_stream, synchronize
from burnish.runtime.jobs import in_thread
from burnish.runtime.threads import Compute
from burnish.samplers.server import EngineLost, Server
from burnish.samplers.vllm import Vllm
from burnish.store.weights import Named, buckets

PATIENCE = timedelta(minutes=10)
Send = Callable[[Tensor], object]


@dataclass(eq=False)
class Broadcast:
    """A Broadcast sends weights to one engine, under the names and in the layout that `published` gives them."""

    server: Server
    compute: Compute
    device: torch.device
    dtype: torch.dtype
    published: Callable[[Weights], Named]
    _name: str = field(default="", init=False)  # of the process group
    _send: Send | None = field(default=None, init=False)

    def forget(self) -> None:
        """Drop the process group, since the engine may have restarted. The next broadcast makes a new one."""
        self._send = None

    async def __call__(self, weights: Weights) -> None:
        server, is_vllm = self.server, isinstance(self.server, Vllm)
        send = self._send = self._send or await self._join_group()
        if is_vllm:
            await server.ask("/start_weight_update", {})
        else:  # Older releases of SGLang have neither this route nor /end_weight_update.
            await server.ask_if_there("/begin_weight_update", {})
        pending = buckets((name, t.to(self.device, self.dtype).contiguous()) for name, t in self.published(weights))
        while bucket := await self.compute(next, pending, None):
            await self._run_both(self._announce(bucket), partial(self._send_all, send, bucket))
        await (server.ask("/finish_weight_update", {}) if is_vllm else server.ask_if_there("/end_weight_update", {}))

    async def _join_group(self) -> Send:
        host = _own_address(self.server.url)
        self._name = f"burnish-{secrets.token_hex(4)}"
        listener = socket.create_server((host, 0))
        where = {"master_address": host, "master_port": listener.getsockname()[1], "rank_offset": 1}
        if isinstance(self.server, Vllm):
            size = 1 + (await self.server.ask("/get_world_size"))["world_size"]
            request = self.server.ask("/init_weight_transfer_engine", {"init_info": where | {"world_size": size}})
            return await self._run_both(request, partial(vllm_group, listener, size, self.device))
        size = 1 + (await self.server.ask("/server_info"))["tp_size"]
        backend = dist.get_default_backend_for_device(self.device)
        group = {"world_size": size, "group_name": self._name, "backend": backend}
        request = self.server.ask("/init_weights_update_group", where | group)
        return await self._run_both(request, partial(broadcaster, listener, size, self.device, self._name, PATIENCE))

    async def _announce(self, bucket: dict[str, Tensor]) -> None:
        about = {"names": list(bucket), "shapes": [list(tensor.shape) for tensor in bucket.values()]}
        dtypes = [str(self.dtype).removeprefix("torch.")] * len(bucket)
        if isinstance(self.server, Vllm):
            await self.server.ask("/update_weights", {"update_info": about | {"dtype_names": dtypes}})
        else:
            own = {"dtypes": dtypes, "group_name": self._name, "flush_cache": False}
            await self.server.ask("/update_weights_from_distributed", about | own)

    def _send_all(self, send: Send, bucket: dict[str, Tensor]) -> None:
        for tensor in bucket.values():
            send(tensor)
        synchronize(self.device)

    async def _run_both(self, request: Coroutine[Any, Any, Any], collective: Callable[[], Any]) -> Any:
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(request)
                result = both.create_task(in_thread(collective))
        except ExceptionGroup as errors:
            if isinstance(error := first_of(errors), RuntimeError):
                raise EngineLost(f"The broadcast to {self.server} failed: {first_line(error)}") from error
            raise error from None
        return result.result()


def vllm_group(listener: socket.socket, size: int, device: torch.device) -> Send:
    """Return a function that broadcasts a tensor to vLLM's workers, which join only vLLM's own kind of group."""
    stateless, nccl = vllm_collectives()
    host, port = listener.getsockname()
    group = nccl(stateless.create(host=host, port=port, rank=0, world_size=size, listen_socket=listener), device=device)
    return lambda tensor: group.broadcast(tensor, src=0, stream=nccl_stream(device))


def vllm_collectives() -> tuple[Any, Any]:
    try:
        utils = importlib.import_module("vllm.distributed.utils")
        pynccl = importlib.import_module("vllm.distributed.device_communicators.pynccl")
        return utils.StatelessProcessGroup, pynccl.PyNcclCommunicator
    except ImportError as error:
        raise BurnishError(
            f"A broadcast to vLLM needs vllm in burnish's own environment ({first_line(error)}). "
            "Install the engine's release there, or set sampler.transfer to disk."
        ) from error


def _own_address(url: str) -> str:
    """Return this machine's address on the route to the engine. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
        return str(probe.getsockname()[0])
