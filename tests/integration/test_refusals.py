"""Settings and scores that a run would not honour are refused before its first update."""

import pytest

import burnish
from burnish.learner.optimiser import Optimiser
from tests.support.runs import letters
from tests.support.scripted import Scripted, in_turn, play, take


@pytest.fixture
def no_update(monkeypatch):
    monkeypatch.setattr(Optimiser, "update", lambda *_: pytest.fail("The weights were updated."))


def scoring(returned):
    """An environment that scores its reply, and returns what a function makes of that score."""

    async def env(chat, task):
        reply = await chat.ask(task["prompt"])
        reply.score(score := 1 + sum(map(ord, reply)) % 17)
        return returned(score)

    return {"reward": None, "env": env, "steps": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"reward": [letters, "length"], "reward_weights": {"lenght": 0}}, "names lenght.* Did you mean length?"),
        ({"eval": {"hold_out": 1, "pass_reward": "right"}}, "eval.pass_reward names right"),
        ({"eval": {"samples": 4}}, "eval.samples is set, but nothing is evaluated"),
        ({"loss": {"kl": {"coef": 1, "estimator": "k1"}}}, "expected gradient of 0"),
        (scoring(lambda _: 0), "nothing would be learnt"),
        (scoring(lambda _: 1) | {"method": "rloo"}, "nothing would be learnt"),
        (scoring(lambda score: score + 5) | {"method": "ppo"}, "reads only its reply.score values"),
        (scoring(lambda score: score + 5) | {"method": "step_reinforce"}, "reads only its reply.score values"),
    ],
)
def test_what_would_go_unread_is_refused(settings, no_update, change, words):
    with pytest.raises(burnish.BurnishError, match=words):
        burnish.train(**settings | change)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        scoring(lambda score: score),
        scoring(lambda score: score % 2),
        scoring(lambda _: 0) | {"method": "step_reinforce"},
        scoring(lambda score: score + 5) | {"method": "gigpo"},
    ],
)
def test_a_method_that_reads_what_was_scored_trains_with_no_warning(settings, caplog, change):
    assert burnish.train(**settings | change).metrics()[0]["grad_norm"] > 0
    assert not [record for record in caplog.records if record.name == "burnish"]


def test_a_weight_may_name_a_reward_that_has_no_value_yet():
    def other_tasks(completions):
        return [None]

    parts = [lambda reply, task: {"right": 1, "judged": None}, other_tasks]
    (episode,) = play(reward=parts, reward_weights={"judged": 0, "other_tasks": 2})
    assert (episode.rewards, episode.counts) == ({"right": 1}, {"no_value/judged": 1, "no_value/other_tasks": 1})


def test_a_name_is_checked_once_and_not_again_after_a_resume(settings):
    assert len(take(reward=in_turn({"a": 1, "rare": 1}, {"a": 1}), reward_weights={"rare": 2}, steps=2)) == 2
    earned = {"rare": 1}
    settings |= {"reward": lambda reply, task: {"a": len(reply)} | earned, "reward_weights": {"rare": 2}}
    burnish.train(**settings | {"steps": 1})
    earned.clear()
    assert burnish.train(**settings | {"steps": 2, "resume": True}).status == "finished"


def test_a_domains_weights_are_checked_without_waiting_for_the_other_domains():
    domains = {"a": {"tasks": ["x"], "reward_weights": {"typo": 2}}, "b": {"tasks": ["y"], "share": 1e-9}}
    with pytest.raises(burnish.BurnishError, match="names typo"):
        play(Scripted(), tasks=None, reward=letters, domains=domains)
    del domains["a"]["reward_weights"]
    with pytest.raises(burnish.BurnishError, match="names leters"):
        play(tasks=None, reward=[letters], reward_weights={"leters": 2}, domains=domains)
    assert play(tasks=None, reward=[letters], reward_weights={"of_the_other": 2}, domains=domains)
