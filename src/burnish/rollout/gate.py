"""Makes the sampler's batches independent of timing, which is what keeps a rerun bit-identical.

The last digits of a product depend on what else is in the batch. So each episode's first request blocks here until
every episode has made one or has ended, and they then go on in a fixed order. Episodes may wait for each other (on a
lock of the user's, say), so a pause in arrivals also releases them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from burnish.core.records import Call, Request

PATIENCE_SECONDS = 2.0
Place = tuple[int, int]  # of an episode: its draw, and its number in the group


class StartingGate:
    def __init__(self, episodes: Iterable[Place]) -> None:
        self._expected = set(episodes)
        self._gated = frozenset(self._expected)
        self._waiting: list[tuple[Place, asyncio.Future[None]]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def sample(self, sample: Callable[[Request], Awaitable[Call]], episode: Place, request: Request) -> Call:
        if self._expected and episode in self._gated:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append((episode, turn))
            self.arrive(episode)
            await turn
        return await sample(request)

    def arrive(self, episode: Place) -> None:
        if episode not in self._expected:
            return
        self._expected.remove(episode)
        if self._timer is not None:
            self._timer.cancel()
        if not self._expected:
            self._open()
        elif self._waiting:
            self._timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._open)

    def _open(self) -> None:
        self._expected.clear()
        # In a later callback, so that the episode which arrived last is waiting too, and takes its turn in order.
        asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        for _, turn in sorted(self._waiting, key=lambda waiter: waiter[0]):
            if not turn.done():
                turn.set_result(None)
