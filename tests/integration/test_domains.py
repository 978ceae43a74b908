"""Several domains in one run, their figures, and the curriculum."""

import itertools
from collections import Counter

import pytest

import burnish
from burnish.config.layers import read_layer
from burnish.kinds import validate
from burnish.language.inputs import load_inputs
from burnish.rollout.evaluation import pass_at
from tests.support.runs import command, outcome, small_run, train_until, varied
from tests.support.scripted import Scripted, in_turn, play, take


async def twice(chat, task):
    return len(await chat.ask(f"level {task['level']}") + await chat.ask("again"))


def test_each_domain_has_its_own_tasks_scoring_and_share():
    domains = {
        "sums": {"tasks": [{"Q": "1", "answer": "ok"}], "data": {"columns": {"prompt": "Q"}}, "share": 0.5},
        "game": {"tasks": [{"level": 1}, {"level": 2}], "env": twice, "share": 0.3},
        "chat": {"tasks": ["a"], "reward": in_turn({"x": 1}), "reward_weights": {"x": 7}, "share": 0.2},
    }
    episodes = play(tasks=None, domains=domains, reward="exact", data={"system": "s"}, rollout={"groups": 3}, steps=10)
    assert Counter((each.domain, each.reward) for each in episodes) == {("sums", 1): 15, ("game", 4): 9, ("chat", 7): 6}
    assert Counter(each.domain for each in episodes[:10]) == {"sums": 5, "game": 3, "chat": 2}
    assert {(each.domain, each.task_id) for each in episodes} == {("sums", 0), ("game", 1), ("game", 2), ("chat", 3)}
    assert episodes[0].messages[:2] == [{"role": "system", "content": "s"}, {"role": "user", "content": "1"}]


def test_one_file_is_dealt_to_domains_by_tag(tmp_path):
    (tmp_path / "all.csv").write_text("prompt,Tag\na,gsm8k\nb,chat\nc,aime\n")
    domains = {"math": {"tags": ["gsm8k", "aime"], "reward": in_turn(1), "share": 2}, "chat": {"reward": in_turn(2)}}
    episodes = play(tasks=tmp_path / "all.csv", domains=domains, steps=3)
    assert {each.task["prompt"]: each.reward for each in episodes} == {"a": 1, "b": 2, "c": 1}


def test_evaluation_scores_each_row_once_whatever_the_shares(settings, monkeypatch, capsys):
    def reward(reply, task):
        scored.append(task["prompt"])
        return next(outcomes[task["prompt"]])

    Scripted().install(monkeypatch)
    monkeypatch.setattr("burnish.rollout.evaluation.EPISODES_AT_ONCE", 8)
    scored, outcomes = [], {"a": iter([1] * 4), "b": iter([0] * 4), "c": iter([1, 0, 0, 0])}
    domains = {"x": {"eval_tasks": ["a", "b"], "share": 0}, "y": {"eval_tasks": ["c"], "share": 9}}
    scores = burnish.evaluate(**settings | {"tasks": None, "reward": reward}, domains=domains, eval={"samples": 4})
    assert Counter(scored) == dict.fromkeys("abc", 4)
    assert [scores[name] for name in ("reward", "pass@1", "pass@2", "pass@4")] == pytest.approx(
        [5 / 12, 5 / 12, 0.5, 2 / 3]
    )
    assert [scores[f"domain/x/{name}"] for name in ("reward", "tasks", "pass@4")] == [0.5, 2, 0.5]
    assert scores["domain/x/low"] < 0.5 < scores["domain/x/high"]
    assert "y: 0.250 (95% interval" in capsys.readouterr().out


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(k):
    subsets = list(itertools.combinations([1, 1, 0, 0, 0, 0], k))
    assert pass_at(k, 6, 2) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_a_mixture_resumes_from_the_shell_as_if_unbroken(model, tmp_path):
    domains = {"a-1": {"tasks": list("abc"), "share": 3}, "b": {"tasks": list("defg"), "eval_tasks": ["h"]}}
    run = small_run(model, tasks=None, domains=domains, eval={"hold_out": 1, "every": 2})
    whole = burnish.train(**run, out=tmp_path / "whole")
    train_until(1, **run, out=tmp_path / "broken")
    assert command("resume", tmp_path / "broken", "--domains.a-1.share", 0) == 2
    assert command("resume", tmp_path / "broken") == 0
    assert outcome(tmp_path / "broken") == outcome(whole.folder)
    assert sum(row.get("domain/b/episodes", 0) for row in whole.metrics()) == 6
    assert [(each.domain, each.task["prompt"] == "h") for each in whole.episodes(4, evaluation=True)] == [
        ("a-1", False),
        ("b", True),
    ]


def hardest(progress, count):
    """Reads the rewards, its own state, its random numbers and the usual order, so each must be restored."""
    progress.state["calls"] = progress.state.get("calls", 0) + 1
    played = sorted(progress.rewards, key=lambda id_: progress.rewards[id_][-1])
    again = played[progress.state["calls"] % len(played)] if played else progress.random.choice(list(progress.tasks))
    return [again, *(progress.draw() for _ in range(count - 1))]


@pytest.mark.slow
def test_a_curriculum_resumes_as_if_unbroken(model, tmp_path):
    run = small_run(
        model, curriculum="tests.integration.test_domains:hardest", reward=varied, tasks=list("abcdefg"), steps=5
    )
    whole = burnish.train(**run, out=tmp_path / "whole")
    train_until(3, **run, out=tmp_path / "broken")
    burnish.train(**run, out=tmp_path / "broken", resume=True)
    assert outcome(tmp_path / "broken") == outcome(whole.folder)


def test_a_curriculum_sees_past_rewards_and_chooses_the_tasks():
    def choose(progress, count):
        seen.append((progress.step, dict(progress.rewards)))
        return [id_ for id_, task in progress.tasks.items() if task["prompt"] == "c"] * count

    seen = []
    groups = take(tasks=list("abc"), reward=in_turn(1, 0, 0, 0), curriculum=choose, rollout={"group_size": 2}, steps=3)
    assert [group.task_id for group in groups] == [2, 2, 2]
    assert seen == [(0, {}), (1, {2: [0.5]}), (2, {2: [0.5, 0]})]


@pytest.mark.parametrize(
    ("choose", "words"),
    [
        (lambda progress, count: [], "Return a list of 1 task ids"),
        (lambda progress, count: list({0, 1} - set(progress.tasks)), "not the id of a training task"),
        (lambda progress, count: progress.state.update({1: 2}) or [progress.draw()], "Keep only JSON data"),
        (lambda progress, count: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_curriculums_mistake_is_explained(choose, words):
    with pytest.raises(burnish.BurnishError, match=words):
        take(tasks=["a", "b"], eval={"hold_out": 1}, reward=in_turn(1), curriculum=choose)


@pytest.mark.parametrize("recipe", ["gsm8k", "code", "mixed"])
def test_a_recipe_loads_and_holds_out_tasks_that_it_does_not_train_on(recipe, caplog):
    own = {"tasks": [{"question": str(n), "answer": f"#### {n}"} for n in range(201)]} if recipe == "gsm8k" else {}
    inputs = load_inputs(validate(read_layer(recipe) | own), training=True)
    assert len(inputs.train) == len(inputs.held_out) == (4 if recipe == "mixed" else 1)
    assert not caplog.text
