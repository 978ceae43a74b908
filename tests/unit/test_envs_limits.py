"""The limits on an environment's calls, its threads, and its closing."""

import asyncio
import random
import threading
import time
from functools import partial

import numpy as np
import pytest

from burnish.envs import stepped
from burnish.envs.hosting import CallLimits, Host, Overrun
from tests.support.envs import Echo, play, shown

LONG = 30  # only a failing test waits this long


@pytest.mark.parametrize("concurrency", [1, 3])
def test_calls_reach_the_limit_and_never_pass_it_and_an_exception_frees_its_slot(concurrency):
    inside, peaks, steps = [], [], iter(range(99))
    together = threading.Barrier(concurrency)

    def work(wait=lambda: time.sleep(0.005)):
        inside.append(1)
        peaks.append(len(inside))
        wait()
        inside.pop()

    class Busy:
        def __init__(self):
            work()

        def reset(self):
            return work()

        def step(self, action):
            work(partial(together.wait, LONG))
            return "", 1 / (next(steps) % 2), True

    episodes, _ = play(stepped(make=Busy, concurrency=concurrency), rollout={"group_size": 12})
    assert max(peaks) == concurrency and len(peaks) == 36
    assert [episode.failure for episode in episodes].count("ZeroDivisionError") == 6


def test_an_episode_keeps_to_one_thread_off_the_loop_and_is_closed_whatever_happens(caplog):
    threads, steps = [], iter(range(9))

    class Tied:
        def __init__(self):
            self.seen = {threading.current_thread()}

        def reset(self):
            with pytest.raises(RuntimeError, match="no running event loop"):
                asyncio.get_running_loop()
            self.seen.add(threading.current_thread())

        def step(self, action):
            self.seen.add(threading.current_thread())
            return "", 1 / next(steps), True

        def close(self):
            threads.append(self.seen | {threading.current_thread()})
            raise OSError("stuck")

    episodes, _ = play(stepped(make=Tied), rollout={"group_size": 3})
    assert list(map(len, threads)) == [1, 1, 1]
    assert sorted(episode.reward or 0 for episode in episodes) == [0, 0.5, 1] and "closed: stuck" in caplog.text
    for (thread,) in threads:
        thread.join(LONG)
        assert not thread.is_alive()


@pytest.mark.parametrize("stalled", ["construction", "step"])
def test_a_cancelled_call_keeps_its_slot_until_its_thread_ends_and_is_then_closed(stalled):
    began, release, events = threading.Event(), threading.Event(), []
    closed = threading.Event()

    def stall(where):
        if where == stalled:
            began.set()
            release.wait(LONG)
            events.append("ended")

    class Slow:
        def __init__(self):
            stall("construction")

        def close(self):
            closed.set()

    async def episode(host):
        try:
            await host.build(Slow)
            await host.call("step", partial(stall, "step"))
        finally:
            await host.close()

    async def main():
        limits = CallLimits(1, None, False)
        first = asyncio.create_task(episode(Host(limits, 0)))
        await asyncio.to_thread(began.wait, LONG)
        first.cancel()
        await asyncio.wait([first])

        async def enter():
            events.append("next")

        second = asyncio.create_task(Host(limits, 0).call("step", enter))
        for _ in range(20):
            await asyncio.sleep(0)
        assert not events and not closed.is_set()
        release.set()
        await second

    asyncio.run(main())
    assert events == ["ended", "next"] and closed.wait(LONG)


def test_a_queue_behind_a_hung_call_fails_instead_of_hanging():
    release = threading.Event()

    async def main():
        limits = CallLimits(1, 0.05, False)
        for message in ("step took over 0.05 s", "no room"):
            with pytest.raises(Overrun, match=message):
                await Host(limits, 0).call("step", partial(release.wait, LONG))
        release.set()
        await limits.slots.acquire(LONG)

    asyncio.run(main())


@pytest.mark.parametrize("cause", ["Overrun", "spare"])
def test_a_stalled_async_member_is_not_scored_and_is_closed(cause):
    steps, closed = iter(range(9)), []

    class Stalls:
        async def reset(self):
            return "go"

        async def step(self, action):
            await asyncio.sleep(0 if next(steps) else LONG)
            return "", 1, True

        async def close(self):
            await asyncio.sleep(0)
            closed.append(self)

    async def make():
        return Stalls()

    rollout = {"group_size": 2, "spares": 1} if cause == "spare" else {"group_size": 3}
    episodes, _ = play(stepped(make=make, max_call_seconds=None if cause == "spare" else 0.5), rollout=rollout)
    assert [episode.reward for episode in episodes if episode.reward is not None] == [1, 1] and len(closed) == 3
    assert cause == "spare" or "Overrun" in [episode.failure for episode in episodes]


def test_an_environment_s_own_timeout_is_not_taken_for_the_limit():
    class Remote(Echo):
        def step(self, action):
            raise TimeoutError("the server's")

    with pytest.raises(Exception, match="TimeoutError: the server's"):
        play(stepped(make=Remote))


@pytest.mark.parametrize("module", [random, np.random])
def test_users_of_a_global_generator_are_found_and_kept_apart(module):
    class Dice:
        def reset(self, seed):
            module.seed(seed)
            return "roll"

        def step(self, action):
            time.sleep(0.002)
            return repr(float(module.random())), 0, False

    module.seed(9)
    tasks = [{"seed": seed} for seed in range(3)]
    episodes, _ = play(stepped(make=Dice, max_turns=4), tasks=tasks, rollout={"groups": 3, "group_size": 3})
    mine = module.random()
    for episode in episodes:
        module.seed(episode.task["seed"])
        assert shown(episode)[1:] == [repr(float(module.random())) for _ in range(3)]
    module.seed(9)
    assert mine == module.random()
