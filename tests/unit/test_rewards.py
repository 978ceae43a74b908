"""What a reward may be, and whose fault it is when there is none."""

import asyncio
import math
import threading

import numpy as np
import pytest
import torch

import burnish
from burnish.rollout.evaluation import summarise_step
from tests.support.scripted import Scripted, in_turn, play, take

PAIR = {"group_size": 2}
FAULTS = [
    (None, "no_reward", "was None"),
    ({}, "no_reward", "empty dict"),
    ({"a": 1, "b": None}, "no_reward", "was None"),
    (math.nan, "not_finite", "was nan"),
    (-math.inf, "not_finite", "was -inf"),
    ({"a": 1e308, "b": 1e308}, "not_finite", "was inf"),
    ("1", "not_a_number", "was '1'"),
    ([1.0], "not_a_number", "Return a number"),
    (KeyError("answer"), "KeyError", "raised KeyError: 'answer'"),
    (SystemExit(1), "SystemExit", "raised SystemExit"),
    (asyncio.CancelledError(), "CancelledError", "raised CancelledError"),
]


def rewards(episodes):
    return [episode.reward for episode in episodes]


@pytest.mark.parametrize("one", [1, True, np.float32(1), np.True_, torch.tensor(1.0), {"only": 1}], ids=repr)
def test_any_kind_of_number_is_a_reward(one):
    (reward,) = rewards(play(reward=in_turn(one)))
    assert (type(reward), reward) == (float, 1)


@pytest.mark.parametrize(("fault", "cause", "words"), FAULTS, ids=[repr(row[0]) for row in FAULTS])
def test_a_fault_is_counted_by_cause_is_not_zero_and_stops_a_whole_step(fault, cause, words):
    (group,) = take(reward=in_turn(1, fault, 0, 1), rollout={"group_size": 4})
    assert rewards(group.episodes) == [1, None, 0, 1]
    assert group.episodes[1].outcome == "failed"
    metrics = summarise_step([group], 0)
    assert (metrics["reward"], metrics["failed"], metrics[f"failed/{cause}"]) == (pytest.approx(2 / 3), 1, 1)
    with pytest.raises(burnish.BurnishError, match=f"No episode of step 1 could be scored.*{words}"):
        take(reward=in_turn(fault), rollout=PAIR)


def test_only_the_first_traceback_is_shown(caplog):
    take(reward=in_turn(1, ValueError("the judge is down")), rollout={"group_size": 4}, steps=2)
    assert caplog.text.count("Traceback") == 1
    assert "ValueError: the judge is down" in caplog.text
    assert caplog.text.count('File "') == 1  # the function's own frame


@pytest.mark.parametrize(("size", "warns"), [(20, False), (19, True)])
def test_over_five_percent_is_a_warning(size, warns, caplog):
    take(reward=in_turn(None, *[1] * 19), rollout={"group_size": size})
    assert (f"1 of {size} episodes of step 1 could not be scored" in caplog.text) == warns


def test_a_reply_that_is_cut_off_is_scored():
    (episode,) = play(Scripted("abcdef"), reward=lambda reply, task: -len(reply), rollout={"max_tokens": 3})
    assert (episode.outcome, episode.reward) == ("truncated", -3)


@pytest.mark.parametrize(
    ("limit", "calls"),
    [({"max_turns": 2}, 2), ({"max_episode_tokens": 40}, 1), ({}, 5)],
    ids=["turns", "cap", "context"],
)
def test_an_episode_at_its_limit_is_scored(limit, calls):
    async def env(chat, task):
        replies = [await chat.ask("go") for _ in range(9)]
        assert (replies[-1], replies[-1].truncated, replies[-1].tokens) == ("", True, 0)
        return -1

    (episode,) = play(Scripted("x" * 50), env=env, rollout=limit)
    assert (episode.outcome, episode.reward, len(episode.calls)) == ("truncated", -1, calls)


def test_an_episode_that_never_ends_does_not_escape_a_bad_score():
    async def env(chat, task):
        while await chat.ask("go") != "done":
            pass
        return -2

    episodes = play(Scripted("done", "no"), env=env, rollout=PAIR | {"max_turns": 1})
    assert [(episode.outcome, episode.reward) for episode in episodes] == [("finished", -2), ("truncated", -2)]


def test_a_fault_of_the_sampler_ends_the_run_even_if_the_environment_catches_it():
    async def env(chat, task):
        try:
            await chat.ask("go")
        except ZeroDivisionError:
            return 0

    with pytest.raises(ZeroDivisionError):
        play(Scripted(lambda prompt: 1 / 0), env=env)


@pytest.mark.parametrize("setting", ["reward", "group_reward"])
def test_episodes_that_the_end_of_a_run_cancels_are_not_blamed(setting, caplog):
    async def env(chat, task):
        if task["prompt"] == "fatal":
            await chat.ask("first")
            await waiting.wait()
        await chat.ask(task["prompt"])
        return await stall() if setting == "reward" else 1

    async def stall(*_):
        waiting.set()
        await asyncio.Event().wait()

    waiting, sampler = asyncio.Event(), Scripted(lambda prompt: 1 / 0 if "fatal" in prompt else "ok")
    with pytest.raises(ZeroDivisionError):
        play(sampler, env=env, group_reward=stall, tasks=["slow", "fatal"], rollout={"groups": 2})
    assert not caplog.text


def test_an_environment_that_is_not_async_is_explained():
    with pytest.raises(burnish.BurnishError, match="async def"):
        play(env=lambda chat, task: 1)


@pytest.mark.parametrize("untrained", [False, True])
def test_a_step_with_nothing_to_train_is_an_error(untrained):
    async def env(chat, task):
        if untrained:
            await chat.untrained().ask("go")
        return 1

    with pytest.raises(burnish.BurnishError, match=r"nothing to train.*await chat\.ask"):
        play(env=env)


def test_named_rewards_are_weighted_and_each_is_logged(caplog):
    parts = in_turn({"right": 1, "style": 4, "size": 10}, {"right": 0, "style": 2, "size": None})
    groups = take(reward=parts, reward_weights={"style": 0.5, "size": 0}, rollout=PAIR)
    assert rewards(groups[0].episodes) == [3, 1]
    metrics = summarise_step(groups, 0)
    assert [metrics[f"reward{name}"] for name in ("", "/right", "/style", "/size")] == [2, 0.5, 3, 10]
    assert not caplog.text


def test_a_weight_for_no_reward_is_refused():
    with pytest.raises(burnish.BurnishError, match="Did you mean style"):
        take(reward=in_turn({"style": 1}), reward_weights={"stlye": 2})


def test_a_group_reward_compares_the_episodes_that_could_be_scored():
    def longest(episodes, task):
        return [task["bonus"] * (episode.reply == max((e.reply for e in episodes), key=len)) for episode in episodes]

    settings = {"tasks": [{"prompt": "go", "bonus": 4}], "group_reward": longest, "rollout": {"group_size": 3}}
    assert rewards(play(Scripted("a", "bbb", "cc"), **settings)) == [0, 4, 0]
    both = play(Scripted("a", "bbb", "cc"), **settings, reward=in_turn(1, None, 1), reward_weights={"group": 0.5})
    assert rewards(both) == [1, None, 3]
    assert both[2].rewards == {"reward": 1, "group": 4}


def test_an_environment_may_leave_the_scoring_to_the_group_reward():
    async def env(chat, task):
        await chat.ask("go")

    assert rewards(play(env=env, group_reward=in_turn(np.array([2, 3])), rollout=PAIR)) == [2, 3]


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [([1, None], [2, None]), ([math.nan, {"rank": 2}], [None, 3])]
    + [(fault, [None, None]) for fault in (None, [1], OSError("down"), SystemExit(1), asyncio.CancelledError())],
    ids=repr,
)
def test_a_fault_of_the_group_reward_spares_the_other_groups(verdict, expected):
    episodes = play(reward=in_turn(1), group_reward=in_turn(verdict, [0, 1]), rollout=PAIR | {"groups": 2})
    assert rewards(episodes) == [*expected, 1, 2]


@pytest.mark.parametrize(
    ("verdict", "words"),
    [
        (1.0, "a list with one reward for each"),
        ({0: 5, 1: 7}, "a list with one reward for each"),
        ([1], "1 rewards for 2 episodes"),
        ([{"right": 0}] * 2, "both named a reward right"),
    ],
)
def test_a_group_reward_of_the_wrong_shape_is_explained(verdict, words):
    with pytest.raises(burnish.BurnishError, match=words):
        play(reward=in_turn({"right": 1}), group_reward=in_turn(verdict), rollout=PAIR)


def test_sync_rewards_run_side_by_side_if_threads_are_asked_for():
    barrier = threading.Barrier(4)  # only four calls that are under way at once can pass it
    reward = {"name": lambda reply, task: barrier.wait(timeout=30), "concurrency": 4}
    episodes = play(reward=reward, rollout={"group_size": 4})
    assert sorted(rewards(episodes)) == [0, 1, 2, 3]


def test_a_reward_cannot_change_the_task_for_others():
    episodes = play(tasks=[{"prompt": "go", "left": [1, 2]}], reward=lambda _, task: task["left"].pop(), rollout=PAIR)
    assert [(episode.reward, episode.task["left"]) for episode in episodes] == [(2, [1, 2])] * 2


def test_groups_are_keyed_on_the_task_and_not_on_its_text():
    numbers = iter(range(4))

    async def env(chat, task):
        await chat.ask(f"variant {next(numbers) % 2}")
        return 1

    groups = take(env=env, tasks=["same", "same"], rollout=PAIR | {"groups": 2})
    assert sorted([episode.task_id for episode in group.episodes] for group in groups) == [[0, 0], [1, 1]]
    assert all(len({episode.messages[0]["content"] for episode in group.episodes}) == 2 for group in groups)


def test_the_books_balance_and_no_fault_reaches_the_weights(settings):
    # A group with some faults, one with a single score, and one with none.
    outcomes = [1, math.nan, 0, math.inf, 1, None, None, KeyError(), None, None, None, None]
    made = iter(outcomes * 2)

    async def env(chat, task):
        score = in_turn(next(made))
        await chat.ask("one")
        await chat.untrained().ask("aside")
        return await score()

    rollout = settings["rollout"] | {"groups": 3}
    run = burnish.train(**settings | {"reward": None, "env": env, "steps": 2, "rollout": rollout})
    for metrics in run.metrics():
        episodes = run.episodes(metrics["step"])
        scored = [episode for episode in episodes if episode.reward is not None]
        assert rewards(scored) == [1, 0, 1]
        assert metrics["trained_tokens"] == sum(len(episode.calls[0].sampled_ids) for episode in scored)
        assert metrics["dropped_tokens/untrained"] == sum(len(episode.calls[1].sampled_ids) for episode in scored)
        assert metrics["dropped_tokens/failed"] == sum(e.sampled_tokens for e in episodes if e not in scored)
        assert metrics["sampled_tokens"] == metrics["trained_tokens"] + metrics["dropped_tokens"]
        assert all(map(math.isfinite, metrics.values()))
        assert metrics["grad_norm"] > 0
