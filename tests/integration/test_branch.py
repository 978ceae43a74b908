"""A branch is a new run that goes on from another's checkpoint."""

import errno
import json
import os
import shutil
import signal
import tarfile

import pytest
from transformers import AutoModelForCausalLM

import burnish
from burnish import BurnishError
from burnish.store.folder import RunFolder
from tests.integration.test_control_runs import small as control_run
from tests.stored import ARCHIVE
from tests.stored.write import ALL_STEPS, STORED_STEPS
from tests.support import base_models, supervised
from tests.support.marks import slow_except
from tests.support.runs import before_each_change, command, files, in_process, outcome, saved_steps, small_run, varied

KEEP_ALL = {"checkpoint": {"every": 1, "keep": 9}}


@pytest.fixture(scope="module")
def parent(model, tmp_path_factory):
    settings = small_run(model, optim={"lr": 1e-2}, quiet=True, **KEEP_ALL)
    return burnish.train(**settings, out=tmp_path_factory.mktemp("parent")).folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "branch"


def about(folder):
    return json.loads((folder / "run.json").read_text())


def rates(folder):
    return [row["lr"] for row in burnish.Run(folder).metrics()]


def no_links(*_):
    raise OSError(errno.EXDEV, "Invalid cross-device link")


@pytest.mark.parametrize("step", [1, 3, 4])
def test_with_nothing_changed_it_ends_bit_identical_to_its_parent(parent, out, step, monkeypatch):
    if step == 3:
        monkeypatch.setattr(os, "link", no_links)
    before = files(parent)
    assert command("branch", parent, out, "--step", step) == 0
    assert outcome(out) == outcome(parent) and files(parent) == before
    assert (about(out)["parent"], about(out)["changes"]) == ({"run": parent.name, "step": step}, [])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo", "ppo", "redq"])
def test_so_it_does_for_other_methods_and_kinds(model, tmp_path, out, method):
    if method in supervised.ROWS:
        settings = supervised.small(model, method, None, epochs=2, rollout={"groups": 2}, eval={"hold_out": 2})
    else:
        settings = control_run(method) if method == "redq" else small_run(model, method=method, lora={"rank": 2})
    run = burnish.train(**settings | KEEP_ALL | {"out": tmp_path / "parent"})
    assert outcome(burnish.branch(run, out, step=1).folder) == outcome(run.folder)


def test_a_changed_rate_shows_from_the_step_of_the_branch_on(parent, out):
    assert command("branch", parent, out, "--step", 2, "--steps", 5, "--optim.lr", 1e-3) == 0
    assert rates(out) == [1e-2, 1e-2, 1e-3, 1e-3, 1e-3]
    assert about(out)["changes"] == [{"step": 3, "setting": "optim.lr", "was": 1e-2, "now": 1e-3}]
    ours, theirs = (outcome(folder)["metrics"] for folder in (out, parent))
    assert ours[:2] == theirs[:2] and ours[2] | {"lr": 1e-2} == theirs[2]


@pytest.mark.slow
def test_it_has_the_settings_with_which_the_parent_took_the_next_step(parent, out, tmp_path):
    steered = burnish.branch(parent, tmp_path / "steered", step=2, optim={"lr": 1e-3}, on_step=lambda _: True)
    later = {"optim": {"lr": 1e-4}, "rollout": {"groups": 3, "temperature": 0.5}, "reward_weights": {"reward": 2}}
    burnish.train(out=steered.folder, resume=True, method="cispo", **later)
    burnish.branch(steered, out, step=2)
    assert (
        rates(out) == [1e-2, 1e-2, 1e-3, 1e-3] and outcome(out)["metrics"][2] == outcome(steered.folder)["metrics"][2]
    )
    assert about(out)["changes"] == [{"step": 3, "setting": "optim.lr", "was": 1e-2, "now": 1e-3}]
    back = burnish.branch(steered, tmp_path / "back", step=1).folder
    assert outcome(back) == outcome(parent) and about(back)["changes"] == []
    assert outcome(burnish.branch(steered, tmp_path / "last", step=3).folder) == outcome(steered.folder)


@pytest.mark.slow
def test_a_schedule_is_as_it_was_before_the_parent_was_extended_unless_steps_are_given(model, tmp_path, out):
    optim = {"lr": 1e-2, "schedule": "cosine", "warmup_ratio": 0.3}
    run = burnish.train(**supervised.small(model, "sft", tmp_path / "parent", steps=3, optim=optim, **KEEP_ALL))
    burnish.train(out=run.folder, resume=True, steps=5)
    assert rates(burnish.branch(run, out, step=1).folder) == pytest.approx([1e-2, 1e-2, 5e-3, 0, 0])
    longer = burnish.branch(run, tmp_path / "longer", step=1, steps=4).folder
    assert rates(longer) == pytest.approx([1e-2, 1e-2, 1e-2, 5e-3])
    assert about(longer)["changes"] == [{"step": 2, "setting": "optim.warmup_steps", "was": 1, "now": 2}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"), [("dpo", "simpo"), ("simpo", "orpo"), ("orpo", "dpo"), ("sft", "distill"), ("distill", "sft")]
)
def test_a_method_may_give_way_to_another_on_the_same_rows(model, tmp_path, out, first, second):
    own = {"dpo": {"dpo": {"beta": 0.5}}, "simpo": {"simpo": {"beta": 1.0}}, "distill": {"teacher": model}}
    settings = supervised.small(model, first.replace("distill", "sft"), tmp_path / "parent", steps=2, **KEEP_ALL)
    settings |= {"method": first, "eval": {"hold_out": 2}, "rollout": {"groups": 2}} | own.get(first, {})
    run = burnish.train(**settings)
    before = outcome(run.folder)
    burnish.train(out=run.folder, resume=True, steps=3, method=second, **own.get(second, {}))
    assert about(run.folder)["changes"][0] == {"step": 3, "setting": "method", "was": first, "now": second}
    assert RunFolder(run.folder).scored_alike_since() == 3
    assert command("export", run.folder, tmp_path / "early", "--step", 2) == 0
    assert f"trained by `{first}` for 2 steps" in (tmp_path / "early/README.md").read_text()
    # An evaluation loads DPO's reference afresh, so this shows that the run's was the starting model too.
    assert burnish.evaluate(run)["loss"] == pytest.approx(run.evals()[-1]["loss"], abs=1e-5)
    assert outcome(burnish.branch(run, out, step=1, steps=2).folder) == before and about(out)["changes"] == []


@pytest.mark.slow
def test_a_method_that_the_checkpoint_would_not_fit_is_refused_with_its_reason(tmp_path, out):
    base_models.save_base(base := tmp_path / "base")
    chat = {"template": base_models.GIVEN}
    run = burnish.train(**supervised.small(str(base), "simpo", tmp_path / "parent", steps=1, chat=chat))
    for method, reason in [("orpo", "repairs that token"), ("reward_model", "score layer"), ("kto", "read the rows")]:
        with pytest.raises(BurnishError, match=reason):
            burnish.branch(run, out, steps=2, method=method)
    assert not out.exists()


@pytest.mark.slow
def test_its_model_may_be_given_again_by_name_or_loaded(parent, model, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("branch", parent, out, "--step", 3, "--model", model) == 0
    assert outcome(out) == outcome(parent)
    loaded = AutoModelForCausalLM.from_pretrained(model), supervised.tokenizer_of(model)
    run = burnish.train(**supervised.small(loaded, "sft", "loaded", steps=2, **KEEP_ALL))
    assert outcome(burnish.branch(run, "again", step=1, model=loaded).folder) == outcome(run.folder)


def with_a_secret(reply, task, token):
    return varied(reply, task) + len(token)


@pytest.mark.slow
def test_it_outlives_its_parent_and_has_its_private_arguments_its_inputs_and_its_base(model, tmp_path, out):
    reward = {"name": "tests.integration.test_branch:with_a_secret", "token": "FAKE-TOKEN"}
    first = burnish.train(**small_run(model, reward=reward, steps=1, out=tmp_path / "parent")).folder
    (inside := first / "more.jsonl").write_text('{"prompt": "other"}\n')
    (first / "base").mkdir()
    (first / "base/weights").write_text("frozen")
    burnish.train(out=first, resume=True, steps=2, eval={"tasks": inside})
    run = burnish.branch(first, out, steps=3)
    assert (out / "base/weights").samefile(first / "base/weights")
    shutil.rmtree(first)
    assert command("resume", out, "--steps", 4) == command("export", out, tmp_path / "best", "--best") == 0
    assert [row["reward"] // 10 for row in run.metrics()] == [1] * 4 and len(run.episodes(1)) == 6
    assert not any(word in text for text in files(out).values() for word in (b"FAKE-TOKEN", bytes(first)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", 9], "Choose from [1, 2, 3, 4]"),
        (["--seed", 1], "That cannot change"),
        (["--out", "elsewhere"], "Drop `out`"),
        (["--optim.lr", 0.5], "none would use that"),
        (["--step", 3, "--steps", 2], "has taken 3"),
        (["--step", 1, "--sampler.kind", "vllm", "--sampler.python", "no"], "is not a program"),
    ],
)
def test_a_refused_branch_leaves_nothing(parent, out, flags, message, capsys):
    assert command("branch", parent, out, *flags) == 2
    said = capsys.readouterr()
    assert message in said.err and "To go on" not in said.out and not list(out.parent.iterdir())


def test_a_used_folder_a_folder_inside_the_run_and_a_damaged_checkpoint_are_refused(parent, out, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "copy")
    (copy / "checkpoints/step-000002/state.json").write_text("{}")
    before = files(copy)
    for source, destination, message in (
        (parent, copy, "in use"),
        (copy, copy / "b", "inside"),
        (copy, out, "damaged"),
    ):
        with pytest.raises(BurnishError, match=message):
            burnish.branch(source, destination, step=2)
    assert files(copy) == before and not out.exists()


def killed_at(event, name, parent, out):
    def kill(seen, path):
        if seen == event and str(path).endswith(name):
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_change(out.parent, kill)
    command("branch", parent, out, "--step", 2, "--optim.lr", 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "name", "fix"),
    [
        ("open", "metrics.jsonl.burnish.partial", "repeat"),  # while it copies
        ("open", "branch/.lock", "repeat"),  # between the copy and the resume
        ("open", "branch/config.toml.burnish.partial", "repeat"),  # between run.json and config.toml
        ("open", "step-000003.jsonl.burnish.partial", "resume"),
    ],
)
def test_a_kill_part_way_loses_nothing_and_never_leaves_the_parents_settings(parent, out, tmp_path, event, name, fix):
    before = files(parent)
    assert in_process(tmp_path / "log", killed_at, event, name, parent, out).status == -signal.SIGKILL
    assert command("resume", out) == (0 if fix == "resume" else 2)
    if fix == "repeat":
        assert command("branch", parent, out, "--step", 2, "--optim.lr", 1e-3) == 0
    assert rates(out) == [1e-2, 1e-2, 1e-3, 1e-3] and files(parent) == before
    assert about(out)["changes"] == [{"step": 3, "setting": "optim.lr", "was": 1e-2, "now": 1e-3}]
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("name", slow_except(["rl", "dpo", "ppo-lora", "diffusion", "control"], "rl"))
def test_a_branch_of_a_stored_run_goes_on_as_that_run_does(tmp_path, out, name):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    before = files(folder := tmp_path / "runs" / name)
    burnish.branch(folder, out, step=STORED_STEPS, steps=ALL_STEPS)
    assert files(folder) == before and about(out)["changes"] == [] and saved_steps(out)[-1] == ALL_STEPS
    assert outcome(out) == outcome(burnish.train(out=folder, resume=True, steps=ALL_STEPS).folder)
