"""A learner that is spread over several processes: each `Rank`, and the `LearnerProxy` that stands for them all.

A call goes to every rank, under a lock so that all get the calls in one order, and blocks its thread until all have
answered, one has failed, or none has moved for too long. After either of the last two, the ranks are ended.
"""

import contextlib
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
from burnish.kernels.shards import whole
from burnish.learner.token_stats import note_on_calls
from burnish.parallel.mesh import DistributedMesh, Stranded, is_cut_off, join
from burnish.runtime.jobs import in_thread, settle
from burnish.runtime.threads import POLL_SECONDS, Compute, Stop
from burnish.store.checkpoints import Shards
from burnish.store.tensors import read_tensors, write_tensors
from burnish.store.weights import BUCKET_BYTES, buckets

# A Build joins the other ranks and loads a learner, calling its last argument to show progress. It returns the
# learner, which must count its `steps`, and a result that the main process gets as `load_result`.
Build = Callable[[Compute, Stop, Callable[[], None]], tuple[Any, Any]]
LOOKS = 10  # at the ranks' progress, within the time that makes a stall
OBITUARY_SECONDS = 2.0  # a peer's broken connection is usually heard of before the death that broke it
Load = Callable[[DistributedMesh, Compute, Stop, ExitStack], tuple[Any, Any]]  # the part of that after joining


@dataclass(frozen=True)
class Answer:
    """An Answer is a rank's result. An `error` in it was raised on every rank at the same point, so they can go on."""

    value: Any
    error: BaseException | None
    updates: int
    steps: int


class Rank:
    """A Rank holds one learner of several. It works on the compute thread, so that its event loop can still answer."""

    _learner: Any

    def __init__(self, index: int, build: Build, compute: Compute) -> None:
        self._index, self._build, self._compute = index, build, compute
        self._stop, self._ticks = Stop(), 0

    async def start(self) -> Answer:
        self._tick()
        self._learner, result = await self._compute(self._build, self._compute, self._stop, self._tick)
        shapes = {name: tuple(weight.shape) for name, weight in self._learner.weights().items()}
        return await self._answer((result, shapes), None)

    async def do(self, method: str, *args: Any) -> Answer:
        self._tick()
        try:
            return await self._answer(await getattr(self, f"_{method}")(*args), None)
        except Stranded:
            raise
        except (BurnishError, Interrupted) as error:
            if error.__cause__ is not None and is_cut_off(error):
                raise error.__cause__ from None
            return await self._answer(None, error)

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

    async def _gather(self, names: list[str]) -> dict[str, Array]:
        def gather() -> dict[str, Array]:
            weights = self._learner.weights()
            gathered = ((name, whole(weights[name])) for name in names)
            return {name: weight.cpu().numpy() for name, weight in gathered if not self._index}

        return await self._compute(gather)

    async def _write(self, folder: Path, seam: str, others: Mapping[str, State]) -> None:
        await self._compute(write_tensors, folder, {**others, seam: self._learner.state_dict()}, True)

    async def _read(self, folder: Path, seam: str, others: Mapping[str, State]) -> None:
        await self._compute(read_tensors, folder, {**others, seam: self._learner.state_dict()}, True)

    async def _restore(self, steps: int) -> None:
        await self._compute(self._learner.load_state_dict, self._learner.state_dict() | {"steps": steps})

    async def _answer(self, value: Any, error: BaseException | None) -> Answer:
        self._tick()
        await self._compute(release_cached_memory)  # A sampler may be waiting for this device.
        return Answer(None if self._index else value, error, self._learner.updates, self._learner.steps)

    def _tick(self) -> None:
        self._ticks += 1


class LearnerProxy:
    """A LearnerProxy has the methods of a learner, and passes each call on to every rank."""

    def __init__(self, ranks: Sequence[Remote], stop: Stop, stall_minutes: float | None) -> None:
        self._ranks, self._stop, self._patience = ranks, stop, 60 * (stall_minutes or math.inf)
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self.steps = self.updates = 0
        self.load_result, self._shapes = self._ask("start")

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
        return _Gathered(self._shapes, partial(self._ask, "do", "gather"))

    def state_dict(self) -> State:
        shards = Shards(partial(self._ask, "do", "write"), partial(self._ask, "do", "read"))
        return {"steps": self.steps, "shards": shards}

    def load_state_dict(self, state: State) -> None:
        self._ask("do", "restore", state["steps"])

    async def _await(self, method: str, *args: Any) -> Any:
        return await in_thread(self._ask, "do", "await", method, *args)

    def _ask(self, method: str, *args: Any) -> Any:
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
            self.updates, self.steps = answers[0].updates, answers[0].steps
        for answer in answers:
            if answer.error is not None:
                raise answer.error
        return answers[0].value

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


class _Gathered(Mapping[str, Tensor]):
    """These are the ranks' weights, gathered as they are read. Only the bucket that was last read is held."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], gather: Callable[[list[str]], dict[str, Array]]) -> None:
        hollow = ((name, torch.empty(shape, device="meta")) for name, shape in shapes.items())
        self._bucket_of = {name: list(bucket) for bucket in buckets(hollow, BUCKET_BYTES) for name in bucket}
        self._gather, self._held = gather, dict[str, Array]()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._held:
            self._held = {}
            self._held = self._gather(self._bucket_of[name])
        return torch.tensor(self._held[name])

    def __contains__(self, name: object) -> bool:
        return name in self._bucket_of

    def __iter__(self) -> Iterator[str]:
        yield from self._bucket_of
        self._held = {}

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
    def build(compute: Compute, stop: Stop, tick: Callable[[], None]) -> tuple[Any, Any]:
        stack.callback(rendezvous.unlink, missing_ok=True)  # not sooner, since NCCL connects a group at its first use
        join(rendezvous, index, settings.world_size, device)
        return load(DistributedMesh(device, settings.mesh_shape, tick), compute, stop, stack)

    return Rank(index, build, compute)
