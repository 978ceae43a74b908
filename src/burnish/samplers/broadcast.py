"""Weights can reach an engine by a broadcast, in a process group of the first learner and the engine's workers.

Each collective blocks until the engine takes part, which it does only while it handles the matching HTTP request. The
two therefore run together, and the collective is abandoned if the engine refuses the request or dies.
"""

import asyncio
import importlib
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.core.errors import BurnishError, first_line, first_of
from burnish.core.protocols import Weights
from burnish.kernels.device import nccl_stream
from burnish.samplers.holders import Holders
from burnish.samplers.server import EngineLost, Server
from burnish.samplers.vllm import Vllm

Send = Callable[[Tensor], object]


@dataclass(eq=False)
class Broadcast:
    """A Broadcast makes the requests to one engine, while the processes that hold the weights send them."""

    server: Server
    holders_of: Callable[[Weights], Holders]
    device: torch.device
    dtype: torch.dtype
    _key: str = field(default_factory=lambda: secrets.token_hex(8), init=False)  # by which senders know the engine
    _name: str = field(default="", init=False)  # of the process group, if there is one

    def forget(self) -> None:
        """Drop the process group, since the engine may have restarted. The next broadcast makes a new one."""
        self._name = ""

    async def __call__(self, weights: Weights) -> None:
        server, is_vllm, holders = self.server, isinstance(self.server, Vllm), self.holders_of(weights)
        self._name = self._name or await self._join_group(holders)
        if is_vllm:
            await server.ask("/start_weight_update", {})
        else:  # Older releases of SGLang have neither this route nor /end_weight_update.
            await server.ask_if_there("/begin_weight_update", {})
        for names in (await holders.each("list_parts"))[0]:
            for shapes in (await holders.each("stage", self._key, names))[0]:
                await self._run_both(self._announce(shapes), holders.one(0, "broadcast", self._key))
        await (server.ask("/finish_weight_update", {}) if is_vllm else server.ask_if_there("/end_weight_update", {}))

    async def _join_group(self, holders: Holders) -> str:
        server, name = self.server, f"burnish-{secrets.token_hex(4)}"
        host, port = await holders.one(0, "listen", self._key, server.url)
        where = {"master_address": host, "master_port": port, "rank_offset": 1}
        if isinstance(server, Vllm):
            size = 1 + (await server.ask("/get_world_size"))["world_size"]
            request = server.ask("/init_weight_transfer_engine", {"init_info": where | {"world_size": size}})
            await self._run_both(request, holders.one(0, "join", self._key, size, None))
        else:
            size = 1 + (await server.ask("/server_info"))["tp_size"]
            backend = dist.get_default_backend_for_device(self.device)
            group = {"world_size": size, "group_name": name, "backend": backend}
            request = server.ask("/init_weights_update_group", where | group)
            await self._run_both(request, holders.one(0, "join", self._key, size, name))
        return name

    async def _announce(self, shapes: dict[str, list[int]]) -> None:
        about = {"names": list(shapes), "shapes": list(shapes.values())}
        dtypes = [str(self.dtype).removeprefix("torch.")] * len(shapes)
        if isinstance(self.server, Vllm):
            await self.server.ask("/update_weights", {"update_info": about | {"dtype_names": dtypes}})
        else:
            own = {"dtypes": dtypes, "group_name": self._name, "flush_cache": False}
            await self.server.ask("/update_weights_from_distributed", about | own)

    async def _run_both(self, request: Coroutine[Any, Any, Any], collective: Coroutine[Any, Any, Any]) -> None:
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(request)
                both.create_task(collective)
        except ExceptionGroup as errors:
            if isinstance(error := first_of(errors), RuntimeError):
                raise EngineLost(f"The broadcast to {self.server} failed: {first_line(error)}") from error
            raise error from None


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


def own_address(url: str) -> str:
    """Return this machine's address on the route to the engine. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, urlsplit(url).port or 80))
        return str(probe.getsockname()[0])
