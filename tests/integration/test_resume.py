import itertools
import json
import shutil
import subprocess
import sys

import pytest

import burnish
from burnish.core.errors import BurnishError
from tests.support import supervised
from tests.support.runs import command, files, outcome, saved_state, saved_steps, small_run, train_until, varied


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run = burnish.train(**small_run(model), out=out, checkpoint={"every": 1, "keep": 4})
    assert all(row["grad_norm"] > 0 for row in run.metrics())
    assert len({row["lr"] for row in run.metrics()}) > 2
    return out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_run_stopped_at_any_step_ends_as_an_unbroken_one(model, unbroken, out, step):
    train_until(step, **small_run(model), out=out)
    assert burnish.Run(out).status == "interrupted"
    assert saved_state(out, step) == saved_state(unbroken, step)
    assert command("resume", out) == 0
    assert outcome(out) == outcome(unbroken)


@pytest.mark.slow
def test_a_script_can_stop_after_every_step_and_go_on(model, unbroken, out):
    for step in range(1, 5):
        run = burnish.train(**small_run(model, reward=varied), out=out, resume=True, on_step=lambda _: True)
        assert (len(run.metrics()), run.status) == (step, "stopped" if step < 4 else "finished")
    assert outcome(out) == outcome(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "lora"), [("sft", {}), ("dpo", {"rank": 2})])
def test_so_can_one_that_learns_from_rows_and_it_notices_other_rows(model, tmp_path, out, method, lora):
    """Its epochs end inside step 2 and with step 3."""
    settings = supervised.small(model, method, out, steps=4, lora=lora, rollout={"groups": 4})
    settings["optim"] = small_run(model)["optim"]
    whole = burnish.train(**settings | {"out": tmp_path / "whole"})
    for _ in range(4):
        burnish.train(**settings, resume=True, on_step=lambda _: True)
    assert outcome(out) == outcome(whole.folder)
    side = "rejected" if method == "dpo" else "messages"
    first, *_, last = rows = settings["tasks"]
    with pytest.raises(BurnishError, match="The tasks have changed"):
        burnish.train(**settings | {"tasks": [*rows[:-1], last | {side: first[side]}], "steps": 5}, resume=True)


@pytest.mark.parametrize(("groups", "steps"), [(4, 2), (7, 1)])
def test_an_epoch_that_does_not_fill_its_last_step_leaves_out_no_row(model, out, groups, steps):
    run = burnish.train(**supervised.small(model, "sft", out, rollout={"groups": groups}))
    assert (run.status, len(run.metrics())) == ("finished", steps)
    assert {each.task_id for step in range(steps) for each in run.episodes(step + 1)} == set(range(6))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"precision": "bf16"}, {"rollout": {"groups": 2, "max_tokens": 3, "top_k": 9, "top_p": 0.9}}],
    ids=["bf16", "top-k"],
)
def test_resume_is_exact_under_other_settings(model, tmp_path, out, changes):
    settings = small_run(model, steps=2, **changes)
    burnish.train(**settings, out=tmp_path / "whole")
    train_until(1, **settings, out=out)
    burnish.train(**settings | {"precision": "auto", "threads": None}, out=out, resume=True)
    assert outcome(out) == outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_finished_run_is_extended_wherever_it_is_moved(model, unbroken, tmp_path, out):
    burnish.train(**small_run(model, steps=2), out=tmp_path / "first")
    assert command("resume", (tmp_path / "first").rename(tmp_path / "second"), "--steps", 3) == 0
    assert command("resume", (tmp_path / "second").rename(out), "--steps", 4) == 0
    assert outcome(out) == outcome(unbroken)
    assert burnish.Run(out).config.steps == 4


def test_resuming_a_finished_run_changes_nothing(unbroken, out):
    shutil.copytree(unbroken, out)
    assert command("resume", out) == 0
    assert outcome(out) == outcome(unbroken)
    assert burnish.Run(out).metrics() == burnish.Run(unbroken).metrics()


def test_the_first_rollout_after_a_resume_carries_the_restored_version(unbroken, out):
    shutil.copytree(unbroken, out)
    run = burnish.train(out=out, resume=True, steps=5)
    assert {version for episode in run.episodes(5) for call in episode.calls for version in call.versions} == {4}
    assert run.metrics()[4]["lag"] == 0
    assert run.metrics()[4]["drift"] < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": [{"prompt": f"task {number}"} for number in (0, 1, 7)]}, "The tasks have changed"),
        ({"tasks": [{"prompt": f"task {number}"} for number in (2, 1, 0)]}, "The tasks have changed"),
        ({"eval": {"tasks": [{"prompt": "held"}]}}, "The eval.tasks have changed"),
        ({"optim": {"lr": 0.5}}, "optim.lr is 0.5"),
        ({"seed": 1}, "seed is 1"),
        ({"steps": 3}, "has taken 4"),
    ],
)
def test_a_change_that_would_make_it_another_run_is_refused(unbroken, out, changes, message):
    shutil.copytree(unbroken, out)
    with pytest.raises(BurnishError, match=message):
        burnish.train(out=out, resume=True, **changes)
    assert files(out) == files(unbroken)


def test_a_tasks_file_edited_in_place_is_noticed(model, tmp_path, out, capsys):
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text(json.dumps({"prompt": "a", "answer": 1}))
    burnish.train(**small_run(model, tasks=tasks, steps=1), out=out)
    tasks.write_text(json.dumps({"prompt": "a", "answer": 2}))
    assert command("resume", out, "--steps", 2) == 2
    assert "tasks have changed" in capsys.readouterr().err


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_trained_over(unbroken, out, capsys):
    shutil.copytree(unbroken, out, ignore=shutil.ignore_patterns("checkpoints"))
    before = files(out)
    assert command("resume", out, "--steps", 5) == 2
    assert "were deleted" in capsys.readouterr().err
    assert files(out) == before


def test_a_run_whose_reward_broke_goes_on_once_it_is_mended(model, unbroken, out):
    calls = itertools.count()

    def breaking(reply, task):
        return varied(reply, task) if not task["prompt"].startswith("task") or next(calls) < 12 else 1 / 0

    with pytest.raises(BurnishError, match="ZeroDivisionError"):
        burnish.train(**small_run(model, reward=breaking), out=out, checkpoint={"best": False})
    assert (burnish.Run(out).status, saved_steps(out)) == ("failed", [2])
    burnish.train(**small_run(model), out=out, resume=True)
    assert outcome(out) == outcome(unbroken)


@pytest.mark.slow
def test_resume_never_imports_the_script_of_a_python_reward(model, tmp_path, out, monkeypatch):
    (tmp_path / "own_script.py").write_text("print('imported')\ndef score(reply, task):\n    return len(reply)\n")
    monkeypatch.syspath_prepend(tmp_path)
    burnish.train(**small_run(model, reward=__import__("own_script").score, steps=1), out=out)
    words = [sys.executable, "-m", "burnish", "resume", out, "--steps", "2"]
    ended = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert "script again with resume=True" in ended.stderr


def test_resume_loads_a_reward_file_again_from_any_folder(model, tmp_path, out, monkeypatch):
    (tmp_path / "scores.py").write_text("def score(reply, task):\n    return len(reply)\n")
    monkeypatch.chdir(tmp_path)
    burnish.train(**small_run(model, reward="scores.py:score", steps=1), out="run")
    monkeypatch.chdir(out)
    assert command("resume", ".", "--steps", 2) == 0
    assert len(burnish.Run(out).metrics()) == 2
