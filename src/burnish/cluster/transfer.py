"""This module moves weights from the learners straight into replicas of the embedded sampler.

The main process only directs. A `Dispatcher` has the learners offer their pieces, and each replica's `PieceFeed` then
has its `Receiver` take them from one learner after another, over links or through files. A Receiver samples nothing
from `begin` to `finish`. A transfer that fails is abandoned at both ends, and made again from the start.
"""

import asyncio
import contextlib
import itertools
import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from burnish.cluster.feeds import Fed, Feed
from burnish.cluster.remote import Remote
from burnish.core.errors import BurnishError, Died, first_line, first_of
from burnish.core.protocols import Weights
from burnish.parallel.pieces import Piece, messages
from burnish.runtime.jobs import in_thread
from burnish.runtime.threads import Compute
from burnish.samplers.deltas import read_pieces
from burnish.samplers.embedded import EmbeddedSampler
from burnish.samplers.holders import Holders, OnRanks
from burnish.samplers.links import Links, Route
from burnish.samplers.sending import HOST, message_file
from burnish.samplers.setup import SamplerSetup
from burnish.store import durable

PUBLISHED = "published"  # This file tells a new replica that the weights in the model's own files are out of date.


class Superseded(RuntimeError):
    """A call belongs to a transfer that has been given up, or that began in a process that has since died."""


class Receiver(Fed):
    """A Receiver lives in a replica's process, and copies each piece that arrives into its sampler's weights."""

    _sampler: EmbeddedSampler

    def __init__(self, sampler: EmbeddedSampler, compute: Compute, folder: Path, takes_turns: bool) -> None:
        super().__init__(sampler, has_weights=not (folder / PUBLISHED).exists())
        self._compute, self._takes_turns = compute, takes_turns
        self._process, self._links = uuid.uuid4().hex, Links(sends=False)
        self._holds: str | None = None  # the name of the offer whose weights the sampler has
        self._transfer: str | None = None
        self._weights: dict[str, Tensor] = {}

    async def sleep(self) -> None:
        await self._sampler.sleep()
        if self._takes_turns:  # It has freed its weights.
            self._holds = None

    async def state(self) -> tuple[str, str | None]:
        """Return a name for this process, and that of the offer whose weights it has."""
        return self._process, self._holds

    async def begin(self, process: str, transfer: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if process != self._process:
            raise Superseded("its process was replaced")
        self._transfer, self._holds = transfer, None
        self._weights = await self._sampler.open_weights(shapes)

    async def receive(self, transfer: str, rank: int, pieces: list[Piece], source: Route | Path) -> None:
        """Take one learner's pieces, over a link or from the files in a folder."""
        for number, message in enumerate(messages(pieces)):
            self._require(transfer)
            places = {piece: piece.of(self._weights[piece.name]) for piece in message}
            if isinstance(source, Path):
                await self._compute(read_pieces, message_file(source, rank, number), places)
            else:
                tensors = await in_thread(self._links.to(rank, source).receive, message)
                self._require(transfer)
                await self._compute(_copy, list(places.values()), tensors)

    async def finish(self, transfer: str, offer: str, version: int) -> None:
        self._require(transfer)
        weights, self._weights, self._transfer = self._weights, {}, None
        await self._sampler.update_weights(weights, version)
        self._holds = offer
        self._release_requests()

    async def hang_up(self, rank: int) -> None:
        self._links.abort(rank)

    def _require(self, transfer: str) -> None:
        if transfer != self._transfer:
            raise Superseded("its process was replaced")


def _copy(places: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    for place, tensor in zip(places, tensors, strict=True):
        place.copy_(tensor)


@dataclass(eq=False)
class Offer:
    """An Offer is one version of the weights, as the pieces that each of their holders will send."""

    holders: Holders
    pieces: list[list[Piece]]
    device: torch.device  # that links use
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    follows: str | None = None  # the offer that its delta is from
    written: dict[bool, Path] = field(default_factory=dict)  # its folders, by whether they hold the delta


class Dispatcher:
    """A Dispatcher has the learners offer each version of their weights, and holds what all the feeds share."""

    def __init__(self, setup: SamplerSetup, compute: Compute, folder: Path) -> None:
        plan, settings = setup.plan, setup.settings
        self.cluster, self.by_disk, self.folder = plan.cluster, settings.transfer == "disk", folder.absolute()
        self._plan, self._holders_of, self._rounds = plan, setup.holders_of(compute), settings.fp8 == "off"
        self.writes_deltas = self.by_disk and self._rounds and not plan.cluster.takes_turns
        self._writing = asyncio.Lock()
        self.sending: list[asyncio.Lock] = []  # A learner sends to one replica at a time.
        self.offer: Offer | None = None

    async def __call__(self, weights: Weights, version: int) -> Weights:
        holders, before, self.offer = self._holders_of(weights), self.offer, None
        with durable.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / PUBLISHED).touch()
        for stale in self.folder.glob("pieces-*"):
            shutil.rmtree(stale, ignore_errors=True)
        # NCCL cannot join two processes on one GPU. Learners that share theirs keep their weights on the host anyway.
        apart = isinstance(weights, OnRanks) and not self.cluster.takes_turns
        # A sampler may read its embedding and head in fp32, but then nearly all of them would be in every delta.
        pieces = await holders.each("offer", self._rounds, self.writes_deltas)
        offer = Offer(holders, pieces, self._plan.device if apart else HOST)
        self.sending = self.sending or [asyncio.Lock() for _ in offer.pieces]
        if self.writes_deltas:
            await self.files(offer, as_delta=True)
            offer.follows = None if before is None else before.name
        self.offer = offer
        return weights

    async def files(self, offer: Offer, as_delta: bool) -> Path:
        """Return the folder that has an offer's delta or its whole weights, which is written when first asked for."""
        async with self._writing:
            if as_delta not in offer.written:
                folder = self.folder / f"pieces-{offer.name}-{'delta' if as_delta else 'whole'}"
                with durable.writing(self.folder):
                    folder.mkdir(exist_ok=True)
                await offer.holders.each("write_offered", folder, as_delta)
                offer.written[as_delta] = folder
        return offer.written[as_delta]


class PieceFeed(Feed):
    """A PieceFeed directs the transfers to one replica, of whatever the dispatcher has on offer."""

    def __init__(self, remote: Remote, number: int, dispatcher: Dispatcher) -> None:
        super().__init__(remote)
        self._number, self._dispatcher = number, dispatcher
        self._routes: dict[tuple[str, int], Route] = {}  # by the replica's process and the learner's rank

    async def _supply(self, weights: Weights, version: int) -> None:
        dispatcher, offer = self._dispatcher, self._dispatcher.offer
        assert offer is not None
        for failures in itertools.count():
            process, holds = await self.remote.call("state")
            if holds == offer.name:
                return
            # The first delta follows nothing, and is whole. After any gap or failure, the whole weights are sent.
            as_delta = dispatcher.writes_deltas and holds == offer.follows and not failures
            folder = await dispatcher.files(offer, as_delta) if dispatcher.by_disk else None
            try:
                return await self._transfer(offer, version, process, folder)
            except RuntimeError as error:
                if failures > dispatcher.cluster.restarts:
                    other = "that it sees the run folder" if folder else "the network, or set sampler.transfer to disk"
                    raise BurnishError(
                        f"The weights did not reach {self.remote.name}: {first_line(error)}. Check {other}."
                    ) from error

    async def _transfer(self, offer: Offer, version: int, process: str, folder: Path | None) -> None:
        transfer, ranks = uuid.uuid4().hex, len(offer.pieces)
        shapes = {piece.name: piece.shape for pieces in offer.pieces for piece in pieces}
        await self.remote.call("begin", process, transfer, shapes)
        for rank in ((self._number + turn) % ranks for turn in range(ranks)):  # Each replica starts at another.
            if folder is not None:
                await self.remote.call("receive", transfer, rank, offer.pieces[rank], folder)
            else:
                async with self._dispatcher.sending[rank]:
                    await self._over_a_link(offer, transfer, process, rank)
        await self.remote.call("finish", transfer, offer.name, version)

    async def _over_a_link(self, offer: Offer, transfer: str, process: str, rank: int) -> None:
        """Have both ends work at once. If one fails, the other is abandoned, and their link is never used again."""
        dispatcher = self._dispatcher
        new = Route(dispatcher.folder / f"link-{uuid.uuid4().hex}", offer.device, dispatcher.cluster.address is None)
        route = self._routes.pop((process, rank), new)
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(offer.holders.one(rank, "send", self._number, route))
                both.create_task(self.remote.call("receive", transfer, rank, offer.pieces[rank], route))
        except ExceptionGroup as errors:
            await offer.holders.one(rank, "hang_up", self._number)  # This raises LearnerDied if that was the cause.
            with contextlib.suppress(Died):
                await self.remote.call("hang_up", rank)
            raise first_of(errors) from None
        self._routes[process, rank] = route
