"""Scores with intervals, in a run and outside one."""

import json

import pytest

import burnish
from burnish.cli.main import main
from burnish.kinds import validate
from burnish.language.inputs import load_inputs
from burnish.rollout.evaluation import interval
from tests.support.scripted import Scripted, in_turn


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1] * 8 + [0] * 2, (0.4902, 0.9433)),
        ([0] * 10, (0, 0.2775)),
        ([1] * 10, (0.7225, 1)),
        ([0, 0, 0, 0.5], (0, 0.5228)),
        ([1, 2, 3, 4, 5], (1.0371, 4.9629)),
    ],
)
def test_intervals(scores, expected):
    assert interval(scores) == pytest.approx(expected, abs=1e-4)


def test_the_held_out_split_ignores_the_seed_and_is_never_trained_on(settings):
    def split(seed):
        config = validate(settings | {"tasks": list("abcdefghij"), "eval": {"hold_out": 3}, "seed": seed})
        training, evaluating = load_inputs(config, training=True), load_inputs(config, training=False)
        assert list(evaluating.held_out[0]) == list(training.held_out[0])
        return [row.id for row in training.train[0]], [row.id for row in training.held_out[0]]

    trained, held = split(0)
    assert split(1) == (trained, held)
    assert (len(held), sorted(trained + held)) == (3, list(range(10)))


def test_evaluate_takes_the_arguments_of_train_and_writes_nothing(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = burnish.evaluate(**settings | {"reward": lambda reply, task: task["answer"] < 2}, on_step=print)
    assert (scores["reward"], scores["tasks"], scores["episodes"]) == (0.4, 5, 5)
    assert (scores["low"], scores["high"]) == interval([1, 1, 0, 0, 0])
    assert not list(tmp_path.iterdir())


def test_each_task_counts_once_and_unscorable_episodes_are_left_out(settings, monkeypatch):
    Scripted().install(monkeypatch)
    given = {"a": in_turn(1), "b": in_turn(0, None, None), "c": in_turn(None)}
    settings |= {"tasks": list(given), "reward": lambda reply, task: given[task["prompt"]](), "eval": {"samples": 3}}
    scores = burnish.evaluate(**settings)
    assert (scores["reward"], scores["tasks"], scores["episodes"], scores["failed"]) == (0.5, 2, 9, 5)
    with pytest.raises(burnish.BurnishError, match="No episode of the evaluation could be scored"):
        burnish.evaluate(**settings | {"tasks": ["c"]})


def test_greedy_evaluation_ignores_the_seed(settings):
    def replies(seed, temperature):
        said = []
        changes = {"reward": lambda reply, task: said.append(reply.text) or 0, "rollout": {"temperature": temperature}}
        changes["rollout"] |= {"max_tokens": 4, "group_size": 1}
        burnish.evaluate(**settings | changes, seed=seed)
        return sorted(said)

    assert replies(0, temperature=0) == replies(1, temperature=0) != replies(1, temperature=1)


def test_eval_of_a_recipe_scores_its_held_out_tasks(model, monkeypatch, capsys):
    def adder(prompt):
        return str(sum(int(word) for word in prompt.replace("?", " ").split() if word.isdigit()))

    Scripted(adder, "no idea").install(monkeypatch)
    assert main(["eval", "arithmetic", "--model", model]) == 0
    assert "reward 0.500 (95% interval 0.431 to 0.569, 200 tasks)" in capsys.readouterr().out


def test_eval_of_a_toml_file_and_of_its_run_repeat_the_scores_before_and_after(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": f"task {n}"}) for n in range(9)))
    (tmp_path / "grade.py").write_text("def weight(reply, task): return sum(reply.encode()) / 100")
    (tmp_path / "run.toml").write_text(
        f'model = "{model}"\ntasks = "tasks.jsonl"\nreward = "grade.py:weight"\nsteps = 3\nprecision = "fp32"\n'
        "optim.lr = 0.05\neval = { hold_out = 4, every = 2 }\nrollout = { groups = 1, max_tokens = 4 }"
    )
    run = burnish.train("run.toml", out="run")
    before, _, after = run.evals()
    assert [row["step"] for row in run.evals()] == [0, 2, 3]
    assert burnish.evaluate("run.toml")["reward"] == before["reward"] != after["reward"]
    assert burnish.evaluate(run)["reward"] == after["reward"]
    assert burnish.evaluate(run, tasks=["just one"])["tasks"] == 1

    monkeypatch.chdir(model)
    capsys.readouterr()
    assert main(["eval", str(run.folder)]) == 0
    assert f"reward {after['reward']:.3f} (95% interval" in capsys.readouterr().out
    assert main(["eval", str(run.model)]) == 2
    assert "--model" in capsys.readouterr().err


def test_a_run_from_a_script_needs_only_its_reward_again(settings):
    run = burnish.train(**settings | {"steps": 1}, eval={"hold_out": 2})
    with pytest.raises(burnish.BurnishError, match="reward came from a Python script"):
        burnish.evaluate(run)
    assert burnish.evaluate(run, reward=settings["reward"])["reward"] == run.evals()[-1]["reward"]
