"""What happens to a run when its project, its models or its functions change."""

import hashlib
import json
import os
import shutil
import time
from datetime import date
from functools import partial
from pathlib import Path

import pytest
import torch

import burnish
from burnish import BurnishError, api
from burnish.config.stored import stored_layer
from burnish.core.code_digest import code_digest, was_edited
from burnish.models.files import ModelFiles
from burnish.models.policy import Policy
from burnish.models.setup import load_frozen
from burnish.store.folder import RunFolder
from burnish.viewer.overview import overview
from burnish.viewer.reading import Confined
from tests.support import supervised
from tests.support.runs import command, files, outcome, saved_steps, small_run, train_until
from tests.support.tiny import TEMPLATE, save_tiny_model

SCORES = """import re
LIMIT, calls, seen = 17, 0, []
def helper(reply):
    return sum(map(ord, reply))
def score(reply, task, scale=1):
    global calls
    calls += 1
    seen.append(reply)
    return scale * (helper(reply) % LIMIT)
def unused():
    return 1
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    return burnish.train(**small_run(model, steps=2), out=tmp_path_factory.mktemp("finished")).folder


def about(out):
    return json.loads((out / "run.json").read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
def test_a_moved_project_goes_on_by_its_script_and_by_the_command(tmp_path, monkeypatch):
    first = tmp_path / "a"
    save_tiny_model(first / "m")
    (first / "scores.py").write_text(SCORES)
    (first / "tasks.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    own = {"tasks": "tasks.jsonl", "reward": "scores.py:score", "lora": {"rank": 2}, "loss": {"kl": {"coef": 0.1}}}
    settings = small_run("m", **own, eval={}, steps=3, resume=True)
    monkeypatch.chdir(first)
    burnish.train(**settings, out=tmp_path / "whole")
    train_until(1, **settings, out="runs/one")
    monkeypatch.chdir(shutil.copytree(first, tmp_path / "b"))
    train_until(2, **settings, out="runs/one")
    monkeypatch.chdir(tmp_path)
    out = (tmp_path / "b").rename(tmp_path / "c") / "runs/one"
    assert command("export", out, tmp_path / "exported") == command("resume", out) == 0
    assert outcome(out) == outcome(tmp_path / "whole")
    assert about(out)["changes"] == []


def test_another_model_is_refused_and_the_same_one_elsewhere_is_not(model, finished, out, tmp_path):
    shutil.copytree(finished, out)
    with pytest.raises(BurnishError, match="which has other weights than"):
        burnish.train(model=save_tiny_model(tmp_path / "other", seed=1), out=out, resume=True)
    copy = shutil.copytree(model, tmp_path / "copy")
    edit_json(copy / "config.json", transformers_version="9.9")
    assert burnish.train(model=copy, out=out, resume=True, steps=3).config.model == str(copy)
    before = files(out)
    edit_json(copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    with pytest.raises(BurnishError, match=r"architecture of .* has changed .* in rope_parameters\.rope_theta"):
        burnish.train(out=out, resume=True, steps=4)
    assert files(out) == before


@pytest.mark.parametrize("role", ["teacher", "reference"])
def test_a_changed_teacher_or_reference_is_refused(model, tmp_path, out, role):
    other = save_tiny_model(tmp_path / "other")
    own = {"method": "distill", "teacher": other} if role == "teacher" else {"model": other}
    burnish.train(**supervised.small(model, "sft" if role == "teacher" else "dpo", out) | own)
    before = files(out)
    save_tiny_model(tmp_path / "other", seed=1)
    with pytest.raises(BurnishError, match=f"The weights of the {role}, .*, have changed"):
        burnish.train(out=out, resume=True, steps=2)
    assert files(out) == before


def test_a_references_fingerprint_is_the_same_however_it_is_held(model):
    opened, cpu = ModelFiles.open(model), torch.device("cpu")
    whole, narrow = opened.load_network(cpu), load_frozen(opened, cpu, torch.bfloat16)
    assert Policy(whole, torch.float32).fingerprint() == Policy(narrow, torch.bfloat16).fingerprint()


@pytest.mark.slow
def test_the_fingerprint_that_format_1_took_of_a_reference_is_still_checked(tmp_path, out):
    model = save_tiny_model(tmp_path / "model")
    burnish.train(**small_run(model, steps=1, eval={}, loss={"kl": {"coef": 0.1}}), out=out)
    weights = ModelFiles.open(model).load_network(torch.device("cpu")).parameters()
    first = hashlib.sha256(b"".join(weight.detach().flatten()[:256].numpy().tobytes() for weight in weights))
    kept = {name: about(out)[name] for name in ("status", "fingerprints", "model", "base", "model_step")}
    (out / "run.json").write_text(json.dumps(kept | {"format": 1, "frozen": {"reference": first.hexdigest()}}))
    save_tiny_model(tmp_path / "model", seed=1)
    with pytest.raises(BurnishError, match="The weights of the reference have changed"):
        burnish.train(out=out, resume=True, steps=2)
    assert burnish.Run(out).status == "finished"
    save_tiny_model(tmp_path / "model")
    assert len(burnish.train(out=out, resume=True, steps=2).metrics()) == 2


@pytest.mark.slow
def test_a_model_on_the_hub_stays_at_the_commit_that_the_run_began_with(tmp_path, out, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    for seed in range(2):
        save_tiny_model(repository / "snapshots" / (str(seed) * 40), seed=seed)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    settings = small_run("someone/tiny", steps=2, eval={}, lora={"rank": 2}, teacher="someone/tiny")
    settings |= {"loss": {"teacher_tau": 0.1}, "resume": True}
    burnish.train(**settings, out=tmp_path / "whole")
    train_until(1, **settings, out=out)
    (repository / "refs/main").write_text("1" * 40)
    with pytest.raises(BurnishError, match="which has other weights than"):
        burnish.train(**settings | {"model": "someone/tiny@main"}, out=out)
    burnish.train(**settings, out=out)
    assert outcome(out) == outcome(tmp_path / "whole")
    assert about(out)["commits"] == {"someone/tiny": "0" * 40}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_template_prints_the_day_on_which_the_run_began(tmp_path, out, method):
    model = save_tiny_model(tmp_path / "model", template="{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    settings = small_run(model) if method == "grpo" else supervised.small(model, method, out)
    run = burnish.train(**settings | {"steps": 1, "out": out})
    assert abs(date.fromisoformat(about(out)["began"]) - date.today()).days <= 1
    edit_json(out / "run.json", began="2001-02-03")
    burnish.train(out=out, resume=True, steps=2)
    assert supervised.tokenizer_of(model).decode(run.episodes(2)[0].calls[0].context_ids).startswith("2001-02-03")


@pytest.mark.slow
def test_an_edited_reward_is_recorded_at_the_step_where_it_changed(model, tmp_path, out, capsys):
    (file := tmp_path / "scores.py").write_text(SCORES)
    burnish.train(**small_run(model, steps=1, reward=f"{file}:score"), out=out)
    assert command("resume", out, "--steps", 2) == 0
    assert "changed" not in capsys.readouterr().out
    file.write_text(SCORES.replace("sum(", "1 + sum("))
    assert command("resume", out, "--steps", 3) == 0
    assert "reward changed at step 3" in capsys.readouterr().out.partition("After:")[2]
    assert command("resume", out, "--steps", 4, "--reward.scale", 2) == 0
    assert about(out)["changes"] == [{"step": 3, "setting": "reward"}, {"step": 4, "setting": "reward"}]


def digest_of(source, wrap=lambda function: function):
    exec(source, names := {"__name__": "scores"})
    digest = code_digest([wrap(names["score"])])
    names["score"]("a", {})
    assert code_digest([wrap(names["score"])]) == digest  # What it has counted or cached is no edit.
    return digest


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("= 17", "= 18", True),
        ("sum(", "max(", True),
        ("scale=1", "scale=2", True),
        ("scale * ", "scale + ", True),
        ("return 1", "return 2", False),
        ("import re", "\n\n# A comment.", False),
    ],
)
def test_only_what_a_function_uses_counts_as_an_edit(old, new, edited):
    for wrap in (lambda function: function, partial, lambda function: lambda *given: function(*given)):
        assert was_edited(digest_of(SCORES, wrap), digest_of(SCORES.replace(old, new), wrap)) == edited


def broken(reply, task):
    return 1 / 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--reward", "tests.integration.test_resume_changes:broken"],
        ["--sampler.kind", "vllm", "--sampler.python", "no"],
    ],
)
def test_a_failed_extension_leaves_the_finished_run_as_it_was(finished, out, flags):
    shutil.copytree(finished, out)
    assert command("resume", out, "--steps", 4, *flags) == 2
    assert files(out) == files(finished)
    assert command("eval", out) == 0


@pytest.mark.slow
def test_an_extension_that_fails_later_leaves_a_finished_run_and_loses_no_step(model, finished, out, tmp_path):
    shutil.copytree(finished, out)
    with pytest.raises(ZeroDivisionError):
        burnish.train(out=out, resume=True, steps=4, on_step=lambda _: 1 / 0)
    run = burnish.Run(out)
    assert (run.status, run.config.steps, saved_steps(out)[-2:]) == ("finished", 2, [2, 3])
    assert burnish.evaluate(run)["reward"] == burnish.Run(finished).evals()[-1]["reward"]
    assert command("resume", out, "--steps", 4) == 0
    assert outcome(out) == outcome(burnish.train(**small_run(model), out=tmp_path / "whole").folder)


def scaled(reply, task, scale):
    return scale * (sum(map(ord, reply)) % 17 + 1)


def test_a_failed_extension_hides_nothing_of_the_finished_run_and_can_be_dropped(model, out, tmp_path):
    settings = small_run(model, steps=2, out=out, resume=True, checkpoint={"every": 1, "keep": 1, "best": False})
    run = burnish.train(**settings)
    before = run.metrics(), run.evals(), overview(Confined(out), "")["evals"]
    with pytest.raises(ZeroDivisionError):
        burnish.train(**settings | {"steps": 9}, on_step=lambda metrics: 1 / (5 - metrics["step"]))
    assert saved_steps(out) == [2, 5] and (run.metrics(), run.evals(), overview(Confined(out), "")["evals"]) == before
    left = files(out)
    assert burnish.train(**settings).status == "finished" and files(out) == left
    shutil.rmtree(out / "checkpoints/step-000005")
    burnish.train(**settings | {"steps": 4})
    whole = burnish.train(**settings | {"steps": 4, "out": tmp_path / "whole"})
    assert saved_steps(out) == [4] and outcome(out) == outcome(whole.folder)


def test_the_best_is_chosen_by_the_last_reward_and_the_viewer_says_that_it_changed(model, out, tmp_path, capsys):
    for steps, scale in ((2, 100), (5, 1)):
        reward = {"name": "tests.integration.test_resume_changes:scaled", "scale": scale}
        run = burnish.train(
            **small_run(model, steps=steps, reward=reward, out=out, resume=True, checkpoint={"keep": 1})
        )
    best = max(run.evals()[3:], key=lambda row: row["reward"])["step"]
    assert saved_steps(out) == sorted({best, 5})
    capsys.readouterr()
    assert (
        command("export", out, tmp_path / "best", "--best") == 0 and f"step {best}" in capsys.readouterr().out.lower()
    )
    assert "reward changed at step 3, so scores" in overview(Confined(out), "")["notes"][0]


def test_a_resume_spares_a_users_files_and_a_copy_that_is_made_of_hard_links(finished, out, tmp_path):
    shutil.copytree(finished, out)
    shutil.copytree(out, copy := tmp_path / "copy", copy_function=os.link, ignore=shutil.ignore_patterns(".lock"))
    (mine := out / "episodes/eval-2024.jsonl").write_text("mine")
    shared = (copy / "episodes/tasks.jsonl").read_bytes()
    assert command("resume", out, "--steps", 3) == 0
    assert mine.read_text() == "mine" and (copy / "episodes/tasks.jsonl").read_bytes() == shared
    assert not (out / "episodes/tasks.jsonl").samefile(copy / "episodes/tasks.jsonl")


def test_the_advice_of_an_error_can_be_followed(model, out):
    settings = small_run(model, steps=2, eval={}, optim={"lr": 1e-2}, resume=True, out=out)
    train_until(1, **settings)
    lower = {"optim": {"lr": 1e-3}, "rollout": {"max_tokens": 2, "max_seconds": 600}}
    spoiling = torch.nn.modules.module.register_module_forward_hook(spoil_the_gradient)
    with spoiling, pytest.raises(BurnishError, match=r"not finite.*lower optim\.lr"):
        burnish.train(**settings)
    run = burnish.train(**settings | lower)
    assert [row["lr"] for row in run.metrics()] == [1e-2, 1e-3]
    assert {"step": 2, "setting": "optim.lr", "was": 1e-2, "now": 1e-3} in about(out)["changes"]


def spoil_the_gradient(module, inputs, output):
    if isinstance(module, torch.nn.Embedding) and output.requires_grad:
        output.register_hook(lambda gradient: gradient * float("nan"))


def test_runs_that_start_in_the_same_second_have_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    with api._new_folder("m") as first, api._new_folder("m") as second:
        assert (first.name, second.name) == ("m-now", "m-now-2")
    with pytest.raises(BurnishError):
        burnish.train(model="m", tasks="missing.jsonl", reward="exact")
    assert not Path("runs").exists()


def test_a_run_follows_its_folder_when_that_is_renamed(model, finished, out, tmp_path):
    def rename(metrics):
        if metrics["step"] == 1:
            out.rename(tmp_path / "nice")

    run = burnish.train(**small_run(model, steps=2), out=out, on_step=rename)
    assert (run.folder, out.exists()) == (tmp_path / "nice", False)
    assert outcome(run.folder) == outcome(finished)


def test_a_run_whose_folder_is_deleted_stops_and_makes_no_other(model, out):
    with pytest.raises(BurnishError, match="was deleted, or moved to another disk"):
        burnish.train(**small_run(model), out=out, on_step=lambda _: shutil.rmtree(out))
    assert not out.exists()


def test_a_run_stored_when_disk_was_the_default_does_not_get_deltas(finished, out):
    stored = shutil.copytree(finished, out) / "config.toml"
    stored.write_text(stored.read_text().replace('transfer = "auto"', 'transfer = "disk"'))
    assert stored_layer(RunFolder(out))["sampler"]["transfer"] == "disk"
    stored.write_text(stored.read_text().replace("pipeline_chunks = 1\n", ""))
    assert "transfer" not in stored_layer(RunFolder(out))["sampler"]
