"""A sampler in another process: vLLM or SGLang.

`sample` waits at a gate, which is open only while the engine is awake and has the current weights. `load`, `rest` and
a recovery take turns under one lock. Each shuts the gate and aborts what is in flight, so the weights never change
under a request; the replies keep what they have, and ask for the remainder when the gate opens. If a recovery fails,
the gate opens on the error.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace

from burnish.core.errors import BurnishError
from burnish.core.protocols import Weights
from burnish.core.records import Call, Request
from burnish.core.seeds import derive_seed
from burnish.kernels.device import release_cached_memory
from burnish.runtime.threads import Compute
from burnish.samplers.broadcast import Broadcast
from burnish.samplers.launch import Launcher
from burnish.samplers.server import Lost, Piece, Refused, Server, truncates
from burnish.samplers.stops import Stops
from burnish.store.weights import Stored, WeightStore

log = logging.getLogger("burnish")
FLOOR = -9999  # what vLLM writes for a log-probability that is not a number
MOST_IDLE = 5  # answers in a row with no token in them, which we did not cause


@dataclass(frozen=True)
class Limits:
    restarts: int
    in_flight: int
    return_seconds: float = 300.0  # for an attached engine to come back
    start_seconds: float = 1800.0
    abort_seconds: float = 120.0
    poll_seconds: float = 0.1


class RemoteSampler:
    def __init__(
        self,
        server: Server,
        stops: Stops,
        compute: Compute,
        weight_store: WeightStore,
        limits: Limits,
        *,
        launcher: Launcher | None = None,
        broadcast: Broadcast | None = None,
        sleeps: bool = False,
    ) -> None:
        self.server, self.stops, self.limits = server, stops, limits
        self._compute, self._weight_store, self._launcher, self._broadcast = compute, weight_store, launcher, broadcast
        self._sleeps, self._asleep, self._greeted = sleeps, False, False
        self._based = False  # whether it has read the shelf's base
        self._weights: Weights | None = None  # None while they cannot be given again, until the next `load`
        self._version: int | None = None
        self._gate, self._lock, self._room = asyncio.Event(), asyncio.Lock(), asyncio.Semaphore(limits.in_flight)
        self._flights: set[asyncio.Task[Piece]] = set()
        self._errands: set[asyncio.Task[None]] = set()
        self._turns = self._losses = 0
        self._failure: Exception | None = None

    async def sample(self, request: Request) -> Call:
        if request.media:
            raise BurnishError(f"The {self.server.name} sampler does not take pictures. Set sampler.kind to embedded.")
        if self._version is None:
            if (newest := self._weight_store.newest()) is None:
                raise BurnishError(f"{self.server.name} was asked for a reply before it was given any weights.")
            self._version = newest[1]
            await asyncio.shield(self.update_weights(*newest))
        call, idle = Call(request.context_ids, request.sampling), 0
        async with self._room:
            while True:
                while not self._gate.is_set():
                    await self._gate.wait()
                if self._failure is not None:
                    raise self._failure
                turn, version = self._turns, self._version
                try:
                    piece = await self._fly(request, call)
                except Lost as error:
                    await asyncio.shield(self._recover(turn, error))
                    continue
                if self._extend(call, piece, version, truncates(request)):
                    return call
                if (idle := 0 if piece.ids or turn != self._turns else idle + 1) == MOST_IDLE:
                    raise BurnishError(f"{self.server} keeps ending a request before its first token. See its log.")

    async def update_weights(self, weights: Weights, version: int) -> None:
        self._version = version if self._version is None else self._version
        async with self._turn():
            self._shut()
            self._weights, self._version = weights, version
            if self._launcher is None:
                self._losses = 0  # an attached one is given up only if it fails time after time
            await self._hand_over()

    async def sleep(self) -> None:
        if not (self._sleeps or self._broadcast):
            return
        async with self._turn():
            self._weights = None  # the device is the learner's now, and so are the tensors of a broadcast
            if self._sleeps and self._greeted and not self._asleep:
                try:
                    await self._drain()
                    await self.server.sleep()
                    self._asleep = True
                except Lost as error:
                    self._count(error)

    async def _fly(self, request: Request, call: Call) -> Piece:
        done = len(call.sampled_ids)
        remainder = Request(
            request.context_ids + call.sampled_ids,
            replace(request.sampling, max_tokens=request.sampling.max_tokens - done),
            derive_seed(request.seed, done) if done else request.seed % 2**63,
        )
        name = secrets.token_hex(16)  # all of one length, since SGLang aborts by prefix
        flight = asyncio.create_task(self.server.generate(name, remainder, self.stops.ids))
        self._flights.add(flight)
        flight.add_done_callback(self._flights.discard)
        try:
            await asyncio.wait([flight])
        except asyncio.CancelledError:
            if not flight.cancelling() and flight.cancel():  # not if the whole loop is closing
                self._errands.add(errand := asyncio.create_task(self._abort(name)))
                errand.add_done_callback(self._errands.discard)
            raise
        if self.server.adapts and not flight.cancelled() and isinstance(flight.exception(), Refused):
            await self.server.require_same()  # one that was restarted does not know the adapter's name
        with _understood(self.server):
            return Piece() if flight.cancelled() else flight.result()

    async def _abort(self, name: str) -> None:
        with contextlib.suppress(Lost, Refused):  # its connection is closed too
            await self.server.abort(name)

    def _extend(self, call: Call, piece: Piece, version: int, truncated: bool) -> bool:
        """True if the reply ended. That is judged here: an engine cannot see a stop string that an abort split."""
        server, kept = self.server, piece.kept_ids or []
        if truncated and len(kept) != len(piece.ids):
            raise BurnishError(
                f"{server} does not say which ids top-k kept, so the learner cannot know the distribution. "
                f"{server.mask_fix}, or unset rollout.top_k."
            )
        if len(piece.logp) != len(piece.ids):
            raise BurnishError(f"{server} gave {len(piece.ids)} ids but {len(piece.logp)} log-probabilities.")
        for position, token in enumerate(piece.ids):
            logp = piece.logp[position]
            if logp is None or not FLOOR < logp < math.inf:
                raise BurnishError(f"{server} has logits that are not finite. Train again with a lower optim.lr.")
            call.sampled_ids.append(token)
            call.sampler_logp.append(logp if call.sampling.temperature else 0.0)
            call.versions.append(version)
            if truncated:
                call.kept_ids = call.kept_ids or []
                call.kept_ids.append(kept[position])
            if reason := self.stops.reason(call):
                call.stop_reason = reason
                return True
        return piece.end == "length" and bool(piece.ids)  # its context is full

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            if self._failure is not None:
                raise self._failure
            try:
                yield
            except Exception as error:
                self._failure = error
                self._gate.set()
                raise

    async def _recover(self, turn: int, error: Lost) -> None:
        """Of all the requests that one fault cost, the first to get here mends it."""
        async with self._turn():
            if turn == self._turns:
                self._count(error)
                if self._weights is not None:
                    await self._hand_over()

    def _shut(self) -> None:
        self._gate.clear()
        self._turns += 1

    def _count(self, error: Lost) -> None:
        self._shut()
        self._greeted, self._based, self._losses = False, False, self._losses + 1
        for flight in self._flights:
            flight.cancel()
        if self._losses > self.limits.restarts:
            where = self._launcher.last_words() if self._launcher else "See its log."
            raise BurnishError(f"{error}. That is more failures than cluster.restarts allows. {where}")
        waiting = f"Waiting up to {self.limits.return_seconds:g} s for it"
        log.warning("%s. %s.", error, "Starting it again" if self._launcher else waiting)

    async def _hand_over(self) -> None:
        while True:
            try:
                await (self.server.require_same() if self._greeted else self._greet())
                await self._drain()
                await self._replace_weights()
                return self._gate.set()
            except Lost as error:
                self._count(error)

    async def _greet(self) -> None:
        server, launcher, limits = self.server, self._launcher, self.limits
        if launcher is not None:
            whole = self._weights.folder if isinstance(self._weights, Stored) else None
            launcher.start(self._weight_store.base if server.adapts else whole)
        if self._broadcast is not None:
            self._broadcast.forget()
        seconds = limits.start_seconds if launcher else limits.return_seconds
        deadline, told = time.monotonic() + seconds, bool(launcher or self._losses)
        while not self._greeted:
            try:
                with _understood(server):
                    self._asleep, self._greeted = await server.greet(), True
            except Lost as error:
                if launcher is not None and (not launcher.alive or time.monotonic() > deadline):
                    raise BurnishError(
                        f"{server.name} did not start. Check sampler.python and sampler.args. {launcher.last_words()}"
                    ) from None
                if time.monotonic() > deadline:
                    raise BurnishError(f"{error}. Start it, or correct sampler.url.") from None
                if not told:
                    log.warning("%s. Waiting up to %g s for it.", error, seconds)
                told = True
                await asyncio.sleep(limits.poll_seconds)

    async def _drain(self) -> None:
        """An abort misses a request that is still on its way, so it is repeated."""
        self._shut()
        deadline = time.monotonic() + self.limits.abort_seconds
        while self._flights:
            if time.monotonic() > deadline:
                raise Lost(f"{self.server} did not abort its requests in {self.limits.abort_seconds:g} s")
            await self.server.abort()
            if self._flights:
                await asyncio.wait(self._flights, timeout=self.limits.poll_seconds)

    async def _replace_weights(self) -> None:
        server, weights = self.server, self._weights
        await server.pause()
        if self._asleep:
            await self._compute(release_cached_memory)
            await server.wake(weights=True)
        if self._broadcast is not None and weights is not None:
            await self._broadcast(weights)
        else:
            assert isinstance(weights, Stored)
            if self._weight_store.base and self._launcher is None and not self._based:
                await server.read(self._weight_store.base)
                self._based = True
            await (server.read_adapter if server.adapts else server.read)(weights.folder.absolute())
        if self._asleep:
            await server.wake(weights=False)
            self._asleep = False
        await server.resume(f"{self._version}-{secrets.token_hex(4)}")


@contextlib.contextmanager
def _understood(server: Server) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise BurnishError(f"{server} answered in an unknown form ({error!r}). Check sampler.kind.") from error
