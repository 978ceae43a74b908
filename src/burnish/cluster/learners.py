"""A learner that is spread over several processes: each `Rank`, and the `LearnerProxy` that stands for them all.

A call goes to every rank, under a lock so that all get the calls in one order, and blocks its thread until all have
answered, one has failed, or none has moved for too long. After either of the last two, the ranks are ended.
"""

import contextlib
import itertools
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.cluster.remote import Remote, Spawn
from burnish.core.errors import BurnishError, Died, Interrupted, LearnerDied, first_line
from burnish.core.protocols import Role, State, Weights
from burnish.core.records import Metrics
from burnish.core.settings import ClusterSettings
from burnish.core.targets import Array, Scores, Targets
from burnish.kernels.device import release_cached_memory
from burnish.learner.token_stats import note_on_calls
from burnish.parallel.mesh import DistributedMesh, Stranded, is_cut_off, join
from burnish.parallel.pieces import Ownership, Piece, outline_of
from burnish.runtime.jobs import in_thread, settle
from burnish.runtime.threads import POLL_SECONDS, Compute, Stop
from burnish.samplers.holders import OnRanks
from burnish.store.checkpoints import Shards
from burnish.store.tensors import read_tensors, write_tensors
from burnish.store.weights import BUCKET_BYTES, buckets

# A Load loads a rank's learner, whose `plain_state` must have its `steps`. It returns that, a result that the main
# process gets as `load_result`, and the `Sender` of the learner's weights if samplers are to get them.
Load = Callable[[DistributedMesh, Compute, Stop, ExitStack], tuple[Any, Any, Any]]
Join = Callable[[Callable[[], None]], DistributedMesh]  # joins the other ranks. Its argument shows progress
LOOKS = 10  # at the ranks' progress, within the time that makes a stall
OBITUARY_SECONDS = 2.0  # a peer's broken connection is usually heard of before the death that broke it
FROM_EVERY_RANK = ("gather", "call_sender")  # Any other call gives the same result on every rank.


@dataclass(frozen=True)
class Answer:
    """An Answer is a rank's result. An `error` in it was raised on every rank at the same point, so they can go on."""

    value: Any
    error: BaseException | None
    updates: int
    plain_state: State


class Rank:
    """A Rank holds one learner of several. It works on the compute thread, so that its event loop can still answer."""

    _learner: Any
    _sender: Any
    _ownership: Ownership

    def __init__(self, index: int, join: Join, load: Load, compute: Compute, stack: ExitStack) -> None:
        self._index, self._join, self._load, self._compute, self._stack = index, join, load, compute, stack
        self._stop, self._ticks = Stop(), 0

    async def start(self) -> Answer:
        def build() -> tuple[Any, list[Piece]]:
            mesh = self._join(self._tick)
            self._learner, result, self._sender = self._load(mesh, self._compute, self._stop, self._stack)
            self._ownership = Ownership(self._learner.weights(), mesh)
            return result, self._ownership.held

        self._tick()
        return await self._answer(await self._compute(build), None)

    async def do(self, method: str, *args: Any) -> Answer:
        self._tick()
        try:
            value = await getattr(self, f"_{method}")(*args)
            return await self._answer(value if method in FROM_EVERY_RANK or not self._index else None, None)
        except Stranded:
            raise
        except (BurnishError, Interrupted) as error:
            if error.__cause__ is not None and is_cut_off(error):
                raise error.__cause__ from None
            return await self._answer(None, error)

    async def send(self, method: str, *args: Any) -> Any:
        """Call an async method of the sender. No other rank takes part, so the ranks go on even if it fails."""
        return await getattr(self._sender, method)(*args)

    async def progress(self) -> int:
        """Return the number of ticks so far. All ranks tick at the same points, so the others wait for the lowest."""
        return self._ticks

    async def interrupt(self, signal: int | None) -> None:
        self._stop.signal = signal

    async def end(self) -> None:
        """End the process. Nothing else gets a thread out of a collective call."""
        os._exit(1)

    async def _await(self, method: str, *args: Any) -> Any:
        return await getattr(self._learner, method)(*args)

    async def _call(self, method: str, *args: Any) -> Any:
        return await self._compute(getattr(self._learner, method), *args)

    async def _call_sender(self, method: str, *args: Any) -> Any:
        return await self._compute(lambda: getattr(self._sender, method)(self._learner.weights(), *args))

    async def _gather(self, names: list[str]) -> dict[Piece, Array]:
        def gather() -> dict[Piece, Array]:
            weights = self._learner.weights()
            own = self._ownership.own({name: weights[name] for name in names if name in weights})
            return {piece: tensor.cpu().numpy() for piece, tensor in own.items()}

        return await self._compute(gather)

    async def _write(self, folder: Path, seam: str, others: Mapping[str, State]) -> None:
        await self._compute(write_tensors, folder, {**others, seam: self._learner.state_dict()}, True)

    async def _read(self, folder: Path, seam: str, others: Mapping[str, State]) -> None:
        await self._compute(read_tensors, folder, {**others, seam: self._learner.state_dict()}, True)

    async def _restore(self, plain_state: State) -> None:
        await self._compute(self._learner.load_state_dict, self._learner.state_dict() | plain_state)

    async def _answer(self, value: Any, error: BaseException | None) -> Answer:
        self._tick()
        await self._compute(release_cached_memory)  # A sampler may be waiting for this device.
        return Answer(value, error, self._learner.updates, self._learner.plain_state())

    def _tick(self) -> None:
        self._ticks += 1


class LearnerProxy:
    """A LearnerProxy has the methods of a learner, and passes each call on to every rank."""

    def __init__(self, ranks: Sequence[Remote], stop: Stop, stall_minutes: float | None) -> None:
        self._ranks, self._stop, self._patience = ranks, stop, 60 * (stall_minutes or math.inf)
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self.steps = self.updates = 0
        self._plain_state: State = {}
        results, held = zip(*self._ask_each("start"), strict=True)
        self.load_result, self._outline = results[0], outline_of(itertools.chain(*held))

    async def forward_backward(self, targets: Targets[Array], make_loss: Callable[[], Any], weight: float) -> Metrics:
        metrics = await self._await("forward_backward", targets, make_loss, weight)
        note_on_calls(targets, *await self.call("token_stats"))  # The ranks have only copies of the calls.
        return metrics

    async def keep_first(self, count: int) -> None:
        await self._await("keep_first", count)

    async def optim_step(self, rate: float | None = None) -> Metrics:
        return await self._await("optim_step", rate)

    async def step(self, samples: Any) -> Metrics:
        self._stop.check()
        self.updates += 1  # until the ranks say how many they began
        metrics = await self._await("step", samples)
        if isinstance(samples, Targets):
            note_on_calls(samples, *await self.call("token_stats"))
        return metrics

    async def score(self, role: Role, targets: Targets[Array]) -> Scores[Array]:
        return await self._await("score", role, targets)

    async def call(self, method: str, *args: Any) -> Any:
        """Call a plain method of the learner on every rank, and return the first rank's result."""
        return await in_thread(self._ask, "do", "call", method, *args)

    def weights(self) -> Weights:
        return _RankWeights(self._outline, self._ranks, partial(self._ask_each, "do"))

    def state_dict(self) -> State:
        shards = Shards(partial(self._ask, "do", "write"), partial(self._ask, "do", "read"))
        return {**self._plain_state, "shards": shards}

    def load_state_dict(self, state: State) -> None:
        self._ask("do", "restore", {name: state[name] for name in self._plain_state})

    async def _await(self, method: str, *args: Any) -> Any:
        return await in_thread(self._ask, "do", "await", method, *args)

    def _ask(self, method: str, *args: Any) -> Any:
        return self._ask_each(method, *args)[0]

    def _ask_each(self, method: str, *args: Any) -> list[Any]:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            try:
                answers = self._wait([_future(rank, method, *args) for rank in self._ranks])
            except BaseException as error:
                ended = BurnishError(f"The learners were ended by an earlier error: {first_line(error)}.")
                self._failure = error if isinstance(error, BurnishError) else ended
                for rank in self._ranks:
                    with contextlib.suppress(Died):
                        rank.submit("end")
                raise
            self.updates, self._plain_state = answers[0].updates, answers[0].plain_state
            self.steps = self._plain_state["steps"]
        for answer in answers:
            if answer.error is not None:
                raise answer.error
        return [answer.value for answer in answers]

    def _wait(self, calls: list[Future[Any]]) -> list[Any]:
        watch, told = _Watch(self._ranks, self._patience), False
        while True:
            done, waiting = wait(calls, POLL_SECONDS, FIRST_EXCEPTION)
            if any(call.exception() for call in done):
                raise self._cause(calls)
            if not waiting:
                if told:  # A Trainer goes on after Ctrl-C, so the ranks must forget it.
                    wait([_future(rank, "interrupt", None) for rank in self._ranks], OBITUARY_SECONDS)
                return [call.result() for call in calls]
            if self._stop.signal is not None and not told:
                told = True
                for rank in self._ranks:
                    _future(rank, "interrupt", self._stop.signal)
            watch.check()

    def _cause(self, calls: list[Future[Any]]) -> BaseException:
        def errors() -> list[tuple[Remote, BaseException]]:
            ended = ((rank, call.exception()) for rank, call in zip(self._ranks, calls, strict=True) if call.done())
            return sorted(((rank, error) for rank, error in ended if error), key=lambda each: is_cut_off(each[1]))

        if is_cut_off(errors()[0][1]):
            wait(calls, OBITUARY_SECONDS)
        rank, error = errors()[0]
        if is_cut_off(error):
            return LearnerDied(f"{rank.name} lost its connection to another learner: {first_line(error)}.")
        return LearnerDied(str(error)) if isinstance(error, Died) else error


class _Watch:
    """A _Watch raises an error if no rank has made progress for `patience` seconds."""

    def __init__(self, ranks: Sequence[Remote], patience: float) -> None:
        self._ranks, self._patience = ranks, patience
        self._moved = self._looked = time.monotonic()
        self._ticks = [-1] * len(ranks)
        self._asked: list[Future[int]] = []

    def check(self) -> None:
        if (now := time.monotonic()) - self._looked < self._patience / LOOKS:
            return
        heard = {index: ask.result() for index, ask in enumerate(self._asked) if ask.done() and not ask.exception()}
        if any(count != self._ticks[index] for index, count in heard.items()):
            self._moved, self._ticks = now, [heard.get(index, count) for index, count in enumerate(self._ticks)]
        if now - self._moved > self._patience:
            raise BurnishError(
                f"No learner has made progress for {self._patience / 60:g} minutes: {self._who_waits(heard)}. "
                "Check their machines and the network between them, or raise rollout.stall_minutes."
            )
        self._looked, self._asked = now, [_future(rank, "progress") for rank in self._ranks]

    def _who_waits(self, heard: Mapping[int, int]) -> str:
        ticks = {rank.name: heard.get(index, -1) for index, rank in enumerate(self._ranks)}
        least = min(ticks.values())
        behind = ", ".join(name for name, count in ticks.items() if count == least)
        ahead = [name for name, count in ticks.items() if count > least]
        why = "no answer" if least < 0 else "behind" if ahead else "all at the same point"
        return f"{', '.join(ahead) or 'the run'} {'wait' if ahead[1:] else 'waits'} for {behind} ({why})"


class _RankWeights(OnRanks):
    """These are the ranks' weights. Of those that are read here, only the last bucket is held."""

    def __init__(self, outline: Mapping[str, Tensor], ranks: Sequence[Remote], ask: Callable[..., list[Any]]) -> None:
        self._bucket_of = {name: list(bucket) for bucket in buckets(outline.items(), BUCKET_BYTES) for name in bucket}
        self._outline, self._ranks, self._ask, self._held = outline, ranks, ask, list[tuple[Piece, Array]]()

    def call_each(self, method: str, *args: Any) -> list[Any]:
        return self._ask("call_sender", method, *args)

    async def one(self, rank: int, method: str, *args: Any) -> Any:
        try:
            return await self._ranks[rank].call("send", method, *args)
        except Died as error:
            raise LearnerDied(str(error)) from error

    def __getitem__(self, name: str) -> Tensor:
        if not any(piece.name == name for piece, _ in self._held):
            self._held = []
            self._held = [each for own in self._ask("gather", self._bucket_of[name]) for each in own.items()]
        whole = torch.empty_like(self._outline[name], device="cpu")
        for piece, array in self._held:
            if piece.name == name:
                piece.of(whole).numpy()[...] = array
        return whole

    def __contains__(self, name: object) -> bool:
        return name in self._bucket_of

    def __iter__(self) -> Iterator[str]:
        yield from self._bucket_of
        self._held = []

    def __len__(self) -> int:
        return len(self._bucket_of)


def _future(rank: Remote, method: str, *args: Any) -> Future[Any]:
    future: Future[Any] = Future()
    threading.Thread(target=settle, args=(future, lambda: rank.submit(method, *args)()), daemon=True).start()
    return future


def spawn_ranks(spawn: Spawn, settings: ClusterSettings, device: str, folder: Path, load: Load) -> list[Remote]:
    """Start the ranks. They meet through a file in `folder`, which all of them must see."""
    rendezvous = folder.absolute() / f".rendezvous-{uuid.uuid4().hex}"
    for stale in rendezvous.parent.glob(".rendezvous-*"):  # of ranks that died
        stale.unlink(missing_ok=True)
    make = partial(_make_rank, settings, device, rendezvous, load)
    return [spawn("learner", n, partial(make, n)) for n in range(settings.world_size)]


def _make_rank(
    settings: ClusterSettings, device: str, rendezvous: Path, load: Load, index: int, compute: Compute, stack: ExitStack
) -> Rank:
    def join_mesh(tick: Callable[[], None]) -> DistributedMesh:
        stack.callback(rendezvous.unlink, missing_ok=True)  # not sooner, since NCCL connects a group at its first use
        join(rendezvous, index, settings.world_size, device)
        return DistributedMesh(device, settings.mesh_shape, tick)

    return Rank(index, join_mesh, load, compute, stack)
