"""Whatever plays groups, here or in other processes, and waiting for it."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from burnish.core.errors import Stalled
from burnish.core.records import Group
from burnish.core.settings import RolloutSettings
from burnish.data.tasks import Row

MOST_NAMED = 3
LOOKS = 8  # at the players, in each period of rollout.stall_minutes


@dataclass(frozen=True)
class Draw:
    number: int
    row: Row
    seed: int


@dataclass(frozen=True)
class Activity:
    events: int  # replies and episodes that have ended, so far
    waits: list[str]  # who waits for whom


class Players(Protocol):
    def start(self, draws: Sequence[Draw], settings: RolloutSettings) -> list[asyncio.Task[Group]]:
        """One group for each draw. Cancelling its task ends it."""

    async def activity(self) -> Activity: ...


async def wait_for_one(
    players: Players, playing: Collection[asyncio.Task[Group]], who: str, minutes: float | None
) -> None:
    """Until one of the groups ends, whose error is then raised."""
    counts: list[int] = []
    while True:
        seconds = None if minutes is None else 60 * minutes / LOOKS
        ended, _ = await asyncio.wait(playing, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if ended:
            break
        now = await players.activity()
        counts = [*counts[-LOOKS:], now.events]
        if len(counts) > LOOKS and counts[0] == now.events:
            more = len(now.waits) - MOST_NAMED
            raise Stalled(
                f"Nothing has happened for {minutes:g} minutes. {who} waits for {len(playing)} groups: "
                f"{'; '.join(now.waits[:MOST_NAMED])}{f'; and {more} more' * (more > 0)}. Mend what does not answer, "
                "bound episodes with rollout.max_seconds, or raise rollout.stall_minutes."
            )
    for task in ended:
        task.result()


@contextlib.contextmanager
def cancelled_on_error(playing: Collection[asyncio.Task[Group]]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for task in playing:
            if not task.cancel() and not task.cancelled():
                task.exception()  # several may have met the same fault, which is reported once
        raise


async def play_all(players: Players, draws: Sequence[Draw], settings: RolloutSettings, who: str) -> list[Group]:
    playing = players.start(draws, settings)
    with cancelled_on_error(playing):
        while pending := [task for task in playing if not task.done()]:
            await wait_for_one(players, pending, who, settings.stall_minutes)
        return [task.result() for task in playing]
