"""One learner among several, in its own process. It works on the compute thread, so its event loop can answer."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.core.errors import BurnishError, Interrupted
from burnish.core.protocols import State
from burnish.core.targets import Array
from burnish.kernels.device import release_cached_memory
from burnish.kernels.shards import whole
from burnish.parallel.mesh import Stranded, is_cut_off
from burnish.runtime.threads import Compute, Stop
from burnish.store.tensors import read_tensors, write_tensors

Build = Callable[[Compute, Stop, Callable[[], None]], tuple[Any, Any]]
"""Joins the other ranks and loads, calling the function to mark progress. Gives a note and, before it, a Learner of
any samples that counts its `steps`."""


@dataclass(frozen=True)
class Answer:
    """An error in here ended the call on every rank at the same point, so they can be called again."""

    value: Any
    error: BaseException | None
    updates: int
    steps: int


class Rank:
    _learner: Any

    def __init__(self, index: int, build: Build, compute: Compute) -> None:
        self._index, self._build, self._compute = index, build, compute
        self._stop, self._ticks = Stop(), 0

    async def start(self) -> Answer:
        self._tick()
        self._learner, note = await self._compute(self._build, self._compute, self._stop, self._tick)
        shapes = {name: tuple(weight.shape) for name, weight in self._learner.weights().items()}
        return await self._answer((note, shapes), None)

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
        """All ranks pass the same marks, so whichever has passed fewest is the one that the others wait for."""
        return self._ticks

    async def interrupt(self, signal: int) -> None:
        self._stop.signal = signal

    async def end(self) -> None:
        """Nothing else gets a thread out of a collective call."""
        os._exit(1)

    async def _step(self, samples: Any) -> Any:
        return await self._learner.step(samples)

    async def _score(self, *args: Any) -> Any:
        return await self._learner.score(*args)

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
