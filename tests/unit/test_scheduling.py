"""Episodes go at their own pace, spares stand in for stragglers, and time limits hold."""

import asyncio
import itertools
import threading

import openai
import pytest

import burnish
from burnish.rollout.evaluation import summarise_step
from burnish.runtime.threads import call_user
from tests.support.runs import letters
from tests.support.scripted import Scripted, play, take


def test_no_episode_waits_for_another_between_turns():
    members, done = itertools.count(), asyncio.Event()

    async def env(chat, task):
        slow = next(members) == 0
        await chat.ask("one")
        if slow:
            await done.wait()
        await chat.ask("two")
        await chat.ask("three")
        done.set()
        return slow

    assert [episode.reward for episode in play(env=env, rollout={"group_size": 2})] == [1, 0]


def test_a_straggler_is_cancelled_counted_and_never_trained(settings):
    members, cancelled = itertools.count(), []

    async def env(chat, task):
        stalls = next(members) % 3 == 0
        reply = await chat.ask("stall" if stalls else "go")
        try:
            await asyncio.sleep(3600 * stalls)
        except asyncio.CancelledError:
            cancelled.append(chat.messages[0]["content"])
            await chat.ask("one more")
            raise
        return letters(reply, task)

    rollout = {"groups": 2, "group_size": 2, "spares": 1, "max_tokens": 1}
    run = burnish.train(**settings | {"reward": None, "env": env, "steps": 2, "rollout": rollout})
    assert cancelled == ["stall"] * 4
    for metrics in run.metrics():
        assert [episode.messages[0]["content"] for episode in run.episodes(metrics["step"])] == ["go"] * 4
        stragglers = [episode for episode in run.episodes(metrics["step"], left_out=True) if episode.dropped]
        assert [(each.dropped, each.reward, len(each.calls)) for each in stragglers] == [("straggler", None, 1)] * 2
        books = "stragglers", "sampled_tokens", "trained_tokens", "dropped_tokens/straggler"
        assert [metrics[name] for name in books] == [2, 6, 4, 2]


@pytest.mark.parametrize("how", ["in a thread", "deaf to cancellation"])
def test_a_straggler_that_will_not_end_holds_nothing_up(how, monkeypatch):
    monkeypatch.setattr("burnish.rollout.episode.UNWIND_SECONDS", 0.01)
    members, released = itertools.count(), threading.Event()

    async def env(chat, task):
        stalls = next(members) == 0
        await chat.ask("hi")
        if stalls and how == "in a thread":
            await call_user(released.wait)
        elif stalls:
            await asyncio.sleep(3600)
        return 1

    async def deaf(chat, task):
        try:
            return await env(chat, task)
        except asyncio.CancelledError:
            await asyncio.sleep(3600 * (how != "in a thread"))

    (group,) = take(env=deaf, rollout={"spares": 1})
    released.set()
    assert ([each.reward for each in group.episodes], [each.reward for each in group.left_out]) == ([1], [None])


def test_a_failed_member_yields_to_a_spare_and_is_still_counted():
    members = itertools.count()

    async def env(chat, task):
        number = next(members)
        await chat.ask("hi")
        await asyncio.sleep(0.01 * number)
        return 1 / number

    groups = take(env=env, rollout={"group_size": 2, "spares": 1})
    assert [episode.reward for episode in groups[0].episodes] == [1, 0.5]
    assert summarise_step(groups, 0)["failed/ZeroDivisionError"] == 1


def test_an_evaluation_has_no_spares(settings):
    scores = burnish.evaluate(**settings | {"rollout": {"spares": 2, "max_tokens": 1}})
    assert scores["sampled_tokens"] == len(settings["tasks"])


def test_past_the_time_limit_an_episode_gets_no_replies_and_is_scored():
    async def env(chat, task):
        while not (await chat.ask("more")).truncated:
            await asyncio.sleep(0.05)
        return 1

    (episode,) = play(env=env, rollout={"max_seconds": 0.5}, context=None)
    assert (episode.outcome, episode.reward) == ("truncated", 1)


def test_a_slow_tool_is_no_way_past_the_time_limit():
    async def wait() -> None:
        await asyncio.sleep(3600)

    settings = {"tools": [wait], "reward": lambda reply, task: -1, "rollout": {"max_seconds": 0.5}, "context": None}
    (episode,) = play(Scripted("<wait>{}</wait>"), **settings)
    assert (episode.reward, episode.counts["tool_errors"]) == (-1, 1)


def test_a_hung_environment_is_ended_and_not_scored():
    members = itertools.count()

    async def env(chat, task):
        hangs = next(members) == 0
        await chat.ask("hi")
        await asyncio.sleep(3600 * hangs)
        return 1

    episodes = play(env=env, rollout={"group_size": 2, "max_seconds": 0.2})
    assert [(episode.failure, episode.reward) for episode in episodes] == [("timeout", None), (None, 1)]


def test_an_outside_agent_that_never_stops_is_ended_with_the_lowest_score(monkeypatch):
    monkeypatch.setattr("burnish.chat.context.MAX_EMPTY_REPLIES", 2)

    async def env(chat, task):
        client = openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key)
        while True:
            await client.chat.completions.create(model=chat.model, messages=[{"role": "user", "content": "hi"}])

    (episode,) = play(env=env, rollout={"max_turns": 1})
    assert (episode.outcome, episode.reward, len(episode.calls)) == ("truncated", 0, 1)


def test_an_untrained_fork_has_a_key_of_its_own():
    def env(chat, task):
        for each in (chat, chat.untrained()):
            client = openai.OpenAI(base_url=each.base_url, api_key=each.api_key)
            client.chat.completions.create(model=each.model, messages=[{"role": "user", "content": "hi"}])
        return 1

    assert [call.trained for call in play(env=env)[0].calls] == [True, False]


def test_the_gateway_listens_where_it_is_told_to():
    def env(chat, task):
        return (
            chat.base_url.startswith("http://127.0.0.2:")
            and openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key)
            .chat.completions.create(model=chat.model, messages=[{"role": "user", "content": "hi"}])
            .usage.completion_tokens
        )

    assert play(env=env, gateway={"host": "127.0.0.2"})[0].reward == 3


def test_an_episode_that_is_cancelled_with_the_whole_run_is_not_reported_as_failed(caplog):
    async def env(chat, task):
        own = asyncio.current_task()
        everyone = sorted(asyncio.all_tasks(), key=lambda each: each is not own)  # the worst order
        asyncio.get_running_loop().call_soon(lambda: [each.cancel() for each in everyone])
        await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        play(env=env)
    assert not caplog.messages
