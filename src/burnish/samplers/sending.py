"""A Sender is the learner's end of every way in which weights leave it: to replicas, to engines and to a folder.

Each rank has one, and so has a main process that holds weights. The plain methods are called on all ranks at once, on
the compute thread. The async ones wait for a sampler, so they work on threads that can be abandoned.
"""

import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from burnish.core.protocols import Weights
from burnish.kernels import fp8
from burnish.kernels.device import broadcaster, synchronize
from burnish.models.files import ModelFiles
from burnish.models.frozen import narrow_weights
from burnish.models.lora import Adapters
from burnish.models.setup import ModelLoader, describe_model
from burnish.parallel.mesh import SINGLE_PROCESS, Mesh
from burnish.parallel.pieces import Ownership, Piece, messages
from burnish.runtime.jobs import in_thread
from burnish.samplers.broadcast import Send, own_address, vllm_group
from burnish.samplers.deltas import flat_copy, write_pieces
from burnish.samplers.links import PATIENCE, Links, Route
from burnish.store import durable
from burnish.store.weights import BUCKET_BYTES, buckets, shard_name, write_index, write_shard

HOST = torch.device("cpu")


class Sender:
    """A Sender sends one process's pieces of a policy's weights. `buffers` are the policy's, in this process."""

    def __init__(
        self, files: ModelFiles, loader: ModelLoader, mesh: Mesh = SINGLE_PROCESS, buffers: Weights | None = None
    ) -> None:
        self._files, self._lora, self._plan, self._mesh = files, loader.lora, loader.plan, mesh
        self._buffers = buffers or {}
        self._ownership: Ownership | None = None
        self._offered: dict[Piece, Tensor] = {}  # views of the live weights, under the types in which they are sent
        self._written: dict[Piece, Tensor] = {}  # the 16-bit pieces, as the last delta left them
        self._links = Links(sends=True)
        # These are kept for each engine, by the key that its `Broadcast` gives.
        self._listeners: dict[str, socket.socket] = {}
        self._groups: dict[str, Send] = {}
        self._staged: dict[str, list[dict[str, Tensor]]] = {}

    # To burnish's own replicas.

    def offer(self, weights: Weights, rounds_matrices: bool, rounds_ends: bool) -> list[Piece]:
        """Return the pieces that this process will send. Those that it rounds go in the plan's precision."""
        own = self._owners(weights).own(weights)
        narrow = (self._matrices if rounds_matrices else set()) | (self._ends if rounds_ends else set())
        typed = [(replace(at, dtype=self._plan.dtype) if at.name in narrow else at, own[at]) for at in own]
        self._offered = dict(sorted(typed, key=lambda each: each[0].dtype.itemsize))
        return list(self._offered)

    async def send(self, replica: int, route: Route) -> None:
        """Send the offered pieces to a replica."""
        link, offered = self._links.to(replica, route), self._offered

        def send_all() -> None:
            for pieces in messages(offered):
                link.send(pieces, [offered[piece] for piece in pieces])

        await in_thread(send_all)

    async def hang_up(self, replica: int) -> None:
        self._links.abort(replica)

    def write_offered(self, weights: Weights, folder: Path, as_delta: bool) -> None:
        """Write the offered pieces, a file for each message. A delta is from the last one, and the first is whole."""
        rank = self._owners(weights).rank

        def write() -> None:
            for number, pieces in enumerate(messages(self._offered)):
                tensors = {piece: flat_copy(self._offered[piece], piece.dtype) for piece in pieces}
                with durable.writing(folder):
                    write_pieces(message_file(folder, rank, number), tensors, self._written if as_delta else {})
                if as_delta and pieces[0].dtype.itemsize == 2:  # In fp32, an update changes nearly every number.
                    self._written |= tensors

        self._mesh.agreed(write)

    # To a folder.

    def write_model(self, weights: Weights, folder: Path, dtype: torch.dtype, mode: str) -> None:
        """Write a folder that the engines load. `mode` is the value of sampler.fp8."""
        self._write_model(self._owners(weights), weights, folder, dtype, mode, sync=False)

    def export(self, weights: Weights, folder: Path) -> None:
        """Write the whole model in fp32, with the buffers that transformers saves."""
        saved = self._files.skeleton.state_dict().keys()
        tensors = {**weights, **{name: buffer for name, buffer in self._buffers.items() if name in saved}}
        self._write_model(Ownership(tensors, self._mesh), tensors, folder, torch.float32, "off", sync=True)

    def sees(self, _: Weights, path: Path) -> bool:
        return path.exists()

    def write_adapter(self, weights: Weights, folder: Path) -> None:
        """Write an adapter's folder. An adapter is one small file, which the first rank writes."""
        owners = self._owners(weights)
        adapter = owners.assemble(weights, [owners.outline], lambda dtype: dtype, HOST)

        def write() -> None:
            if not owners.rank:
                with durable.writing(folder):
                    self._adapters.write(adapter, folder)

        self._mesh.agreed(write)

    # To an engine, which takes a broadcast only from the first rank of its group.

    async def listen(self, engine: str, url: str) -> tuple[str, int]:
        """Open the port at which an engine's workers will meet this process, and return its address."""
        self._listeners[engine] = listener = socket.create_server((own_address(url), 0))
        return listener.getsockname()

    async def join(self, engine: str, size: int, name: str | None) -> None:
        """Join an engine's workers, in SGLang's group of this name or, with none, in vLLM's."""
        listener, device = self._listeners.pop(engine), self._plan.device
        make = vllm_group if name is None else partial(broadcaster, name=name, timeout=PATIENCE)
        self._groups[engine] = await in_thread(make, listener, size, device)

    def list_parts(self, weights: Weights) -> list[list[str]]:
        return _parts(self._owners(weights).outline, self._plan.dtype)

    def stage(self, weights: Weights, engine: str, names: list[str]) -> list[dict[str, list[int]]]:
        """Bring some weights to the first rank, and return the names and shapes of each bucket that it will send."""
        dtype, device = self._plan.dtype, self._plan.device
        whole = self._owners(weights).assemble(weights, [names], _floats_as(dtype), device)
        published = ((name, tensor.contiguous()) for name, tensor in self._files.as_published(whole))
        self._staged[engine] = staged = list(buckets(published, BUCKET_BYTES))
        return [{name: list(tensor.shape) for name, tensor in bucket.items()} for bucket in staged]

    async def broadcast(self, engine: str) -> None:
        """Send an engine the next of the staged buckets."""
        send, bucket = self._groups[engine], self._staged[engine].pop(0)

        def send_all() -> None:
            for tensor in bucket.values():
                send(tensor)
            synchronize(self._plan.device)

        await in_thread(send_all)

    def _owners(self, weights: Weights) -> Ownership:
        if self._ownership is None or not self._mesh.sharded:  # Ranks keep their layout for as long as they live.
            self._ownership = Ownership(weights, self._mesh)
        return self._ownership

    @cached_property
    def _adapters(self) -> Adapters:
        return Adapters(self._files, self._lora)

    @cached_property
    def _matrices(self) -> set[str]:
        """Name the weights that a sampler rounds before any use, so that sending them rounded changes nothing."""
        return narrow_weights(self._files.skeleton, self._plan.dtype, self._plan.traits)

    @cached_property
    def _ends(self) -> set[str]:
        """Name the embedding and the output head."""
        network = self._files.skeleton
        ends = {network.get_input_embeddings().weight, network.get_output_embeddings().weight}
        return {name for name, weight in network.named_parameters() if weight in ends}

    def _write_model(
        self, owners: Ownership, weights: Weights, folder: Path, dtype: torch.dtype, mode: str, sync: bool
    ) -> None:
        """Have the ranks write a shard each, round after round. A rank holds only the shard that it is writing."""
        sent = dtype if mode == "off" else torch.float32  # Rounding twice would change some fp8 weights.
        parts, ranks = _parts(owners.outline, sent), len(owners.owned)
        shards: dict[str, dict[str, int]] = {}
        unquantised: list[str] = []

        def write(whole: Mapping[str, Tensor], path: Path) -> None:
            if whole:
                named = self._files.as_published(whole)
                tensors = dict(named if mode == "off" else fp8.as_checkpoint(named, mode, dtype, unquantised))
                with durable.writing(durable.final_path(folder)):
                    shards[path.name] = write_shard(tensors, path)
                    if sync:  # On a network file system, only the machine that wrote a file can sync it.
                        durable.sync(path)

        for first in range(0, len(parts), ranks):
            whole = owners.assemble(weights, parts[first : first + ranks], _floats_as(sent), HOST)
            self._mesh.agreed(partial(write, whole, folder / shard_name(1 + first + owners.rank)))
            del whole
        reports = self._mesh.all_gather((shards, unquantised))

        def finish() -> None:
            if not owners.rank:
                with durable.writing(durable.final_path(folder)):
                    write_index({file: sizes for each, _ in reports for file, sizes in each.items()}, folder)
                    describe_model(self._files, folder, dtype, mode, [name for _, each in reports for name in each])

        self._mesh.agreed(finish)


def message_file(folder: Path, rank: int, number: int) -> Path:
    return folder / f"rank{rank}-{number:05}.safetensors"


def _floats_as(dtype: torch.dtype) -> Callable[[torch.dtype], torch.dtype]:
    return lambda own: dtype if own.is_floating_point else own


def _parts(outline: Mapping[str, Tensor], dtype: torch.dtype) -> list[list[str]]:
    """Group the names into buckets. A layer stays together, since a checkpoint may join several of its tensors."""
    layers: dict[str, list[str]] = {}
    for name in outline:
        layers.setdefault(found[0] if (found := re.match(r".*?\.\d+\.", name)) else name, []).append(name)
    sizes = (
        (layer, torch.empty(sum(outline[name].numel() for name in names), dtype=dtype, device="meta"))
        for layer, names in layers.items()
    )
    return [[name for layer in bucket for name in layers[layer]] for bucket in buckets(sizes, BUCKET_BYTES)]
