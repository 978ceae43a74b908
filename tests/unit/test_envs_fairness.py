"""A game's score is the policy's own: not another episode's, not the queue's, and not a way round its rules."""

import itertools
import threading
import time

import pytest
import reasoning_gym
from reasoning_gym.composite import DatasetSpec

import burnish
from burnish.envs.adapter import Question, _could_run
from tests.support.scripted import Scripted, play, take


class TwoSteps:
    def __init__(self, deck, resetting=lambda: None):
        self.deck, self.resetting = deck, resetting

    def reset(self):
        self.resetting()
        return "Go."

    def step(self, action):
        return "On.", self.deck.pop(), not self.deck


def game(resetting=lambda: None, **arguments):
    return burnish.envs.stepped(make=TwoSteps, args={"deck": [1, 2], "resetting": resetting}, **arguments)


def test_each_episode_has_its_own_arguments():
    assert [episode.reward for episode in play(env=game(), rollout={"group_size": 3})] == [3] * 3


def test_a_spare_stands_in_for_a_stall_in_the_very_first_reset(monkeypatch):
    monkeypatch.setattr("burnish.envs.hosting.PROBE_SECONDS", 0.1)
    resets, released = itertools.count(), threading.Event()
    try:
        (group,) = take(env=game(lambda: next(resets) or released.wait()), rollout={"group_size": 2, "spares": 1})
    finally:
        released.set()
    assert ([episode.reward for episode in group.episodes], len(group.left_out)) == ([3, 3], 1)


@pytest.mark.slow
def test_the_clock_stands_still_in_the_queue():
    env = game(lambda: time.sleep(0.2), concurrency=1, global_random=False)
    assert [episode.reward for episode in play(env=env, rollout={"group_size": 12, "max_seconds": 1.5})] == [3] * 12


def test_running_out_of_tokens_saves_no_penalties():
    def reward(reply):
        rollout = {"max_episode_tokens": 1400}
        (episode,) = play(Scripted(reply), env="sokoban", tasks=[{"seed": 0}], rollout=rollout, context=None)
        assert sum(call.reward for call in episode.calls) == pytest.approx(episode.reward)
        return episode.reward

    assert reward("Up" + " ." * 100) < reward("Up")


def test_a_composite_data_set_does_not_run_the_answer(tmp_path):
    questions = reasoning_gym.create_dataset("composite", size=2, seed=0, datasets=[DatasetSpec("n_queens", 1, {})])
    question = Question(questions)
    question.reset(0)
    assert question.step(f"open({str(tmp_path / 'mark')!r}, 'w').close()")[1] == 0
    assert not (tmp_path / "mark").exists()
    assert question.step(questions[0]["answer"])[1] == 1


def test_an_answer_that_could_grow_without_bound_is_not_evaluated():
    huge = ["9**(99*99*499)", "999999999!", "1<<99999999999", "[0]*9999999999", "9^9^9", "((9**99)**99)**99", "1e999"]
    assert all(map(_could_run, [*huge, "9 ** 9_999_999", "(1,)*99999999999"]))
    assert not any(map(_could_run, ["(3+4)*5 - 6/2", "x**3/3 + 2*(x+1)**2 + C", "x^(1/2)", "[['Q', '_']]", "2**x"]))
