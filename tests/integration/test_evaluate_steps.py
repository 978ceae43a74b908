"""Evaluating a run's checkpoints, and the rows that an evaluation writes."""

import json
import os
import shutil
import signal
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

import burnish
from burnish import BurnishError
from tests.support.engines import Vllm
from tests.support.runs import command, files, in_process, small_run, train_until, varied
from tests.support.scripted import Scripted, in_turn
from tests.support.supervised import ROWS, small

HELD_OUT = {"tasks": [f"held {number}" for number in range(4)], "every": 1, "samples": 2}
KEPT = {"every": 1, "keep": 9}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def kept_run(model, **changes):
    return small_run(model, steps=2, optim={"lr": 0.1}, eval=HELD_OUT, checkpoint=KEPT, quiet=True) | changes


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return burnish.train(**kept_run(model), out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(("lora", "precision"), [({}, "fp32"), ({"rank": 2}, "fp32"), ({"rank": 2}, "bf16")])
def test_each_step_repeats_the_runs_own_evaluation_and_leaves_nothing(model, tmp_path, lora, precision):
    run = burnish.train(**kept_run(model, precision=precision), lora=lora, out=tmp_path / "run")
    before, listed = files(run.folder), sorted(run.folder.iterdir())
    assert len({row["reward"] for row in run.evals()}) == 3
    for own in run.evals():
        rows = tmp_path / f"{own['step']}.jsonl"
        assert burnish.evaluate(run, step=own["step"], rows=rows)["reward"] == own["reward"]
        episodes = run.episodes(own["step"], evaluation=True)
        assert [(row["prompt"], row["reply"], row["reward"]) for row in read(rows)] == [
            (episode.task["prompt"], episode.reply, episode.reward) for episode in episodes
        ]
    assert (files(run.folder), sorted(run.folder.iterdir())) == (before, listed)
    difference = burnish.compare(tmp_path / "0.jsonl", tmp_path / "2.jsonl").difference
    assert difference == pytest.approx(run.evals()[2]["reward"] - run.evals()[0]["reward"])


@pytest.mark.slow
def test_an_adapter_too_small_to_survive_a_merge_in_bf16_is_still_evaluated(model, tmp_path, capsys):
    base, held = shutil.copytree(model, tmp_path / "base"), {"tasks": ROWS["sft"][:2], "every": 1}
    settings = {"lora": {"rank": 2}, "optim": {"lr": 1e-5}, "precision": "bf16", "eval": held, "checkpoint": KEPT}
    run = burnish.train(**small(str(base), "sft", tmp_path / "run", steps=2, tasks=ROWS["sft"][2:], **settings))
    own = [row["loss"] for row in run.evals()]
    assert [burnish.evaluate(run, step=step)["loss"] for step in (0, 1, None)] == pytest.approx(own, abs=1e-7)
    merged = burnish.evaluate(run, model=str(run.model))["loss"]
    assert abs(merged - own[2]) > 1e-6
    capsys.readouterr()
    burnish.evaluate(run, tasks=["a"], reward=varied, rollout={"max_tokens": 2})
    assert "LoRA of rank 2" in capsys.readouterr().out

    shutil.rmtree(run.folder / "checkpoints")
    assert burnish.evaluate(run)["loss"] == pytest.approx(own[2], abs=1e-7)
    assert burnish.evaluate(run, model=str(run.folder / "adapter"))["loss"] == pytest.approx(own[2], abs=1e-7)
    shutil.rmtree(run.folder / "adapter")  # Only the merged model is left, so that is evaluated in fp32.
    exact = burnish.evaluate(run, model=str(run.model), precision="fp32")["loss"]
    assert burnish.evaluate(run)["loss"] == burnish.evaluate(run, step=2)["loss"] == exact != merged


@pytest.mark.slow
def test_an_engine_is_given_the_adapter_of_a_step(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    greedy = HELD_OUT | {"temperature": 0, "samples": 1}
    run = burnish.train(**kept_run(model, eval=greedy), lora={"rank": 2}, out="run")
    with Vllm(model, lora=True) as engine:
        scores = burnish.evaluate(run, step=1, sampler={"kind": "vllm", "url": engine.url})
    assert [scores["reward"] == own["reward"] for own in run.evals()] == [False, True, False]


def test_the_commands_score_and_compare_the_steps_of_a_run_that_did_not_end(run, model, tmp_path, capsys):
    train_until(1, **kept_run(model), out=tmp_path / "cut")
    assert command("eval", tmp_path / "cut") == 2
    assert "--step N" in capsys.readouterr().err
    assert command("eval", "--step=1", tmp_path / "cut", "--rows", tmp_path / "new" / "b.jsonl") == 0
    assert command("eval", tmp_path / "cut", "--step", 0, "--rows", tmp_path / "a.jsonl", "--eval.samples", 2) == 0
    assert "Wrote 8 rows" in capsys.readouterr().out
    assert command("compare", tmp_path / "a.jsonl", tmp_path / "new" / "b.jsonl") == 0
    a, b, _ = (row["reward"] for row in run.evals())
    assert f"reward {a:.3f} in A, {b:.3f} in B: {b - a:+.3f}" in capsys.readouterr().out


def test_a_checkpoint_has_trained_on_the_runs_tasks_and_the_starting_model_has_not(run):
    assert burnish.evaluate(run, step=1, tasks=["task 0", "new"])["trained_on"] == 1
    assert "trained_on" not in burnish.evaluate(run, step=0, tasks=["task 0", "new"])


def test_a_step_that_names_no_weights_is_refused(run, model, capsys):
    listed = sorted(run.folder.iterdir())
    for words, message in [
        ((run.folder, "--step", 7), "no checkpoint for step 7. Choose from [1, 2]"),
        ((run.folder, "--step", -1), "step is -1"),
        ((run.folder, "--steps", 1), "write --step 1"),
        ((run.folder, "--step", 1, "--model", model), "Give only one"),
        (("arithmetic", "--step", 1), "Name the run"),
    ]:
        assert command("eval", *words) == 2
        assert message in capsys.readouterr().err
    assert sorted(run.folder.iterdir()) == listed


def test_step_0_is_refused_once_the_starting_model_has_changed(model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    run = burnish.train(**kept_run(str(base), steps=1), out=tmp_path / "run")
    doubled = {name: 2 * weight for name, weight in load_file(base / "model.safetensors").items()}
    save_file(doubled, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(BurnishError, match="not its step 0"):
        burnish.evaluate(run, step=0)


def evaluate_until_terminated(folder):
    from burnish.language import model

    model.open_model = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)  # once the checkpoint is exported
    burnish.evaluate(folder, step=1)


@pytest.mark.slow
def test_an_evaluation_that_fails_or_is_terminated_leaves_nothing(run, tmp_path):
    listed = sorted(run.folder.iterdir())
    with pytest.raises(BurnishError, match="No episode"):
        burnish.evaluate(run, step=1, reward=lambda reply, task: None, rows=tmp_path / "rows.jsonl")
    assert not list(tmp_path.iterdir())
    assert in_process(tmp_path / "log", evaluate_until_terminated, run.folder).status == 143
    assert sorted(run.folder.iterdir()) == listed


@pytest.mark.slow
@pytest.mark.parametrize(("method", "lora"), [("sft", {}), ("dpo", {}), ("dpo", {"rank": 2})])
def test_the_rows_of_a_supervised_run_have_its_losses(model, tmp_path, method, lora):
    """The run follows another, whose reference it must not take for its own."""
    evaluated = {"tasks": ROWS[method][2:], "eval": {"tasks": ROWS[method][:2], "every": 1}, "checkpoint": KEPT}
    first = burnish.train(**small(model, method, tmp_path / "first", steps=1))
    run = burnish.train(**small(first, method, tmp_path / "run", steps=2, lora=lora, **evaluated))
    for step in (0, 1):
        scores = burnish.evaluate(run, step=step, rows=tmp_path / f"{step}.jsonl")
        assert scores["loss"] == pytest.approx(run.evals()[step]["loss"], abs=1e-5)
    rows, own = read(tmp_path / "1.jsonl"), [run.episodes(step, evaluation=True) for step in (0, 1)]
    assert [row["loss"] for row in rows] == pytest.approx([each.logs["loss"] for each in own[1]], abs=1e-5)
    assert [(row["reply"], row["reward"], row["outcome"]) for row in rows] == [
        ("a", None, "finished"),
        ("hello there", None, "finished"),
    ]
    comparison = burnish.compare(tmp_path / "0.jsonl", tmp_path / "1.jsonl")
    changes = [after.logs["loss"] - before.logs["loss"] for before, after in zip(*own, strict=True)]
    assert (comparison.metric, comparison.failed) == ("loss", (0, 0))
    assert comparison.difference == pytest.approx(sum(changes) / 2, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_each_step_of_a_reward_model_is_evaluated_as_one_and_never_as_a_language_model(model, tmp_path, lora):
    held = {"hold_out": 2, "every": 1}
    run = burnish.train(
        **small(model, "reward_model", tmp_path / "run", steps=2, lora=lora, eval=held, checkpoint=KEPT)
    )
    own = [row["loss"] for row in run.evals()]
    assert [burnish.evaluate(run, step=step)["loss"] for step in (0, 1, None)] == pytest.approx(own, abs=1e-5)
    named = {"method": "reward_model", "tasks": ROWS["reward_model"], "eval": held, "precision": "fp32"}
    assert burnish.evaluate(model=run.folder, **named)["loss"] == pytest.approx(own[2], abs=1e-5)
    sampling = {"tasks": ["a"], "reward": varied, "rollout": {"max_tokens": 2}}
    for step in (1, None):
        with pytest.raises(BurnishError, match="run is a reward model"):
            burnish.evaluate(run, step=step, **sampling)
    assert burnish.evaluate(run, step=0, **sampling)["tasks"] == 1


@pytest.mark.slow
def test_a_run_is_evaluated_by_another_method_without_the_settings_of_its_own(run, model, tmp_path):
    kto = burnish.train(**small(model, "kto", tmp_path / "kto", steps=1, lora={"rank": 2}))
    rows = {"method": "sft", "tasks": ROWS["sft"]}
    for each in (kto, run):
        expected = burnish.evaluate(model=each.folder, precision="fp32", **rows)["loss"]
        assert burnish.evaluate(each, **rows)["loss"] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(BurnishError, match=r"kto\.beta is set"):
        burnish.evaluate(kto, **rows, kto={"beta": 0.5})
    for step in (0, None):
        with pytest.raises(BurnishError, match="would be random"):
            burnish.evaluate(kto, step=step, method="reward_model", tasks=ROWS["dpo"])


@pytest.mark.slow
@pytest.mark.parametrize("kept_digests", [True, False])
def test_what_earlier_runs_of_a_chain_trained_on_is_never_called_held_out(model, tmp_path, kept_digests):
    rows = [{"prompt": f"q{number}", "completion": "a"} for number in range(3)]
    first = burnish.train(**small(model, "sft", tmp_path / "first", steps=1, tasks=rows[:2]))
    if not kept_digests:
        (first.folder / "trained-on.npz").unlink()
    second = burnish.train(**small(first, "sft", tmp_path / "second", steps=1, tasks=rows[1:], lora={"rank": 2}))
    shutil.rmtree(first.folder)
    held = {"tasks": ["q0", "q1", "q2", "new"]}
    run = burnish.train(**kept_run(second, eval=held, steps=1), out=tmp_path / "run")
    shutil.rmtree(second.folder)
    run = burnish.branch(run, tmp_path / "branch", steps=2)
    assert [row["trained_on"] for row in run.evals()] == [3, 3, 3]
    assert [burnish.evaluate(run, step=step)["trained_on"] for step in (0, None)] == [3, 3]
    assert burnish.evaluate(run, tasks=["q0", "task 0", "new"])["trained_on"] == 2
    pairs = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in ("q0", "task 0", "new")]
    assert burnish.evaluate(model=run.folder, method="simpo", tasks=pairs)["trained_on"] == 2
    assert command("export", run.folder, tmp_path / "shipped") == 0
    assert "3 of the tasks are trained on" in (tmp_path / "shipped/README.md").read_text()


@pytest.fixture
def rows_of(model, tmp_path, monkeypatch):
    """A function that evaluates scripted replies, and returns the rows."""

    def rows_of(*replies, name="rows", **settings):
        Scripted(*replies).install(monkeypatch)
        burnish.evaluate(model=model, precision="fp32", rows=tmp_path / f"{name}.jsonl", **settings)
        return read(tmp_path / f"{name}.jsonl")

    return rows_of


def test_each_sample_has_a_row_and_a_failed_one_has_no_reward_and_no_message(rows_of, tmp_path):
    reward = in_turn({"right": 1, "style": 0.5}, KeyError("a secret"))
    tasks = [{"question": "2+2", "answer": 4, "level": "easy"}]
    scored, failed = rows_of("<think>hm</think>4", tasks=tasks, reward=reward, eval={"samples": 2})
    assert scored.pop("key") == failed.pop("key")
    both = {"prompt": "2+2", "reply": "4", "reasoning": "hm", "tokens": scored["tokens"], "task": tasks[0]}
    scores = {"reward": 1.5, "reward/right": 1, "reward/style": 0.5}
    assert scored == both | scores | {"outcome": "finished", "failure": None, "sample": 0}
    assert failed == both | {"reward": None, "outcome": "failed", "failure": "KeyError", "sample": 1}


def test_an_example_in_the_prompt_is_not_taken_for_the_reply_of_an_episode_that_had_none(rows_of):
    shown = [{"role": role, "content": "x" * 30} for role in ("user", "assistant", "user")]
    long, short = rows_of(tasks=[{"prompt": shown}, "a"], reward=varied, rollout={"max_episode_tokens": 40})
    assert (long["reply"], long["failure"], short["reply"]) == (None, "PromptTooLong", "ok")


def test_an_environments_row_has_its_conversation_and_each_domain_is_named(rows_of):
    async def twice(chat, task):
        await chat.ask(f"seed {task['seed']}")
        return len(await chat.ask("again"))

    domains = {"game": {"tasks": [{"seed": 3}], "env": twice}, "quiz": {"tasks": ["q"], "reward": varied}}
    game, quiz = rows_of("yes", domains=domains)
    assert (game["domain"], game["prompt"], game["reward"]) == ("game", [{"role": "user", "content": "seed 3"}], 3)
    assert [message["content"] for message in game["messages"]] == ["seed 3", "yes", "again", "yes"]
    assert (quiz["domain"], "messages" in quiz) == ("quiz", False)


def test_tasks_are_matched_by_content_whatever_their_order_and_their_file(rows_of, tmp_path):
    def right(reply, task):
        return reply == str(task["answer"])

    tasks = [{"prompt": f"say {number}", "answer": number, "id": number} for number in (1, 2, 3)]
    (tmp_path / "tasks.csv").write_text("Question,Answer,note\nsay 3,3,x\nsay  1,1,y\nsay 2,2,z\n")
    rows_of("1", name="a", tasks=tasks, reward=right)
    rows_of("3", name="b", tasks=tmp_path / "tasks.csv", reward=right)
    rows_of("2", name="told", tasks=tasks, reward=right, data={"system": "Be brief."})
    rows_of("1", name="rekeyed", tasks=[tasks[0] | {"answer": 9}, *tasks[1:]], reward=right)
    against = partial(burnish.compare, tmp_path / "a.jsonl")
    flipped = against(tmp_path / "b.jsonl").flipped
    assert [(pair.prompt, pair.change, pair.replies_b) for pair in flipped] == [
        ("say 1", -1, ["3"]),
        ("say 3", 1, ["3"]),
    ]
    with pytest.raises(BurnishError, match="2 are in both, 1 only in"):
        against(tmp_path / "rekeyed.jsonl")
    with pytest.raises(BurnishError, match=r"no task in common.*--by id"):
        against(tmp_path / "told.jsonl")
    assert [pair.change for pair in against(tmp_path / "told.jsonl", by="id").pairs] == [-1, 1, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("mine.jsonl", "exists"), ("rows.csv", "does not end in .jsonl"), ("mine.jsonl/rows.jsonl", "not a folder")],
)
def test_a_file_that_cannot_take_the_rows_is_refused_before_any_reply(settings, tmp_path, monkeypatch, name, message):
    sampler = Scripted().install(monkeypatch)
    (tmp_path / "mine.jsonl").write_text("mine")
    with pytest.raises(BurnishError, match=message):
        burnish.evaluate(**settings, rows=tmp_path / name)
    assert (sampler.requests, files(tmp_path)) == ([], {"mine.jsonl": b"mine"})
