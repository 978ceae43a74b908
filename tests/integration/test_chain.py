"""One run as the start of the next."""

import json
import shutil

import pytest
import torch

import burnish
from burnish import BurnishError
from burnish.models.files import ModelFiles
from tests.support.numeric import disagreement
from tests.support.runs import command, files, outcome, small_run, train_until
from tests.support.supervised import ROWS, small, tokenizer_of
from tests.support.tiny import TEMPLATE, save_tiny_model
from tests.support.tiny_vision import save_tiny_vision_model


@pytest.fixture(scope="module")
def first(model, tmp_path_factory):
    return burnish.train(**small_run(model, steps=1), out=tmp_path_factory.mktemp("first"))


def test_a_run_stands_for_its_model(model, first, tmp_path, monkeypatch):
    monkeypatch.chdir(first.folder.parent)
    settings = small_run(first, steps=1, method="ppo", teacher=first.folder, critic={"model": first.folder.name})
    second = burnish.train(**settings, loss={"teacher_tau": 0.1}, out=tmp_path / "second")
    assert {second.config.model, second.config.teacher, second.config.critic.model} == {str(first.model)}
    assert disagreement(first.model, second.episodes(1)) < 1e-4 < 1e-2 < disagreement(model, second.episodes(1))
    scores = burnish.evaluate(**small_run(str(first.folder)))
    assert scores["reward"] == first.evals()[-1]["reward"] != first.evals()[0]["reward"]


def test_a_run_with_no_model_is_refused(model, first, tmp_path, capsys):
    train_until(1, **small_run(model, eval={}), out=tmp_path / "unfinished")
    for words in (["train", "arithmetic", "--model"], ["eval", "arithmetic", "--model"], ["serve"]):
        assert command(*words, tmp_path / "unfinished") == 2
        assert "is interrupted, so its newest model is not written yet" in capsys.readouterr().err
    shutil.copytree(first.folder, tmp_path / "emptied", ignore=shutil.ignore_patterns("model"))
    with pytest.raises(BurnishError, match="was deleted"):
        burnish.train(**small_run(tmp_path / "emptied"), out=tmp_path / "next")
    with pytest.raises(BurnishError, match="was deleted"):
        burnish.evaluate(tmp_path / "emptied")


@pytest.mark.slow
def test_replacing_the_earlier_model_is_noticed_where_it_matters(first, tmp_path, capsys):
    earlier = shutil.copytree(first.folder, tmp_path / "earlier")
    settings = small_run(earlier, steps=2, eval={})
    train_until(1, **settings, out=tmp_path / "adapted", lora={"rank": 2})
    train_until(1, **settings, out=tmp_path / "anchored", loss={"kl": {"coef": 0.1}})
    whole = burnish.train(**settings, out=tmp_path / "whole", lora={"rank": 2})
    assert command("resume", earlier, "--steps", 2) == 0
    capsys.readouterr()
    assert command("resume", tmp_path / "adapted") == 0  # It has kept its base.
    assert outcome(tmp_path / "adapted") == outcome(whole.folder)
    assert command("resume", tmp_path / "anchored") == 2
    assert f"The weights of the reference, {earlier / 'model'}, have changed" in capsys.readouterr().err


def test_a_checkpoint_is_not_taken_for_a_model(model, tmp_path):
    run = burnish.train(**small(model, "sft", tmp_path / "run", lora={"rank": 2}))
    with pytest.raises(BurnishError, match="Name the run's own folder"):
        burnish.train(**small(run.folder / "checkpoints/step-000001", "sft", tmp_path / "next"))


@pytest.mark.slow
def test_another_precision_is_not_taken_for_another_teacher(model, tmp_path, caplog):
    distilling = {"method": "distill", "teacher": model, "lora": {"rank": 2}}
    run = burnish.train(**small(model, "sft", tmp_path / "run") | distilling)
    assert command("resume", run.folder, "--steps", 2, "--precision", "bf16") == 0
    assert "have changed" not in caplog.text


def test_the_best_checkpoint_of_a_supervised_run_has_the_lowest_loss(model, tmp_path):
    watched = {"steps": 3, "eval": {"tasks": ROWS["sft"][:2], "every": 1}, "checkpoint": {"every": 1, "keep": 3}}
    run = burnish.train(**small(model, "sft", tmp_path / "run", **watched))
    lowest = min(run.evals()[1:], key=lambda row: row["loss"])["step"]
    assert command("export", run.folder, tmp_path / "best", "--best") == 0
    assert command("export", run.folder, tmp_path / "lowest", "--step", lowest) == 0
    assert files(tmp_path / "best") == files(tmp_path / "lowest")


def test_a_supervised_run_is_sampled_from_as_it_was_prompted(tmp_path):
    model, seen = save_tiny_model(tmp_path / "model", template="{{ mood }}" + TEMPLATE), []
    prompting = {
        "chat": {"template_kwargs": {"mood": "calm"}},
        "data": {"system": "Be brief.", "template": "Q {prompt}"},
    }
    run = burnish.train(**small(model, "sft", tmp_path / "run", **prompting))

    def compare(episodes, task):
        seen.extend(tokenizer_of(model).decode(episode.calls[0].context_ids) for episode in episodes)
        return [0.0] * len(episodes)

    sampling = {"rollout": {"max_tokens": 1}, "threads": 1, "quiet": True}
    burnish.evaluate(run, tasks=["hi"], reward=lambda reply, task: 0, group_reward=compare, **sampling)
    assert set(seen) == {"calm<s><|system|>Be brief.<|end|><|user|>Q hi<|end|><|assistant|>"}


def test_each_part_of_a_written_config_has_the_dtype_of_the_weights(tmp_path):
    ModelFiles.open(save_tiny_vision_model(tmp_path / "model")).describe(tmp_path / "out", torch.bfloat16)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert {each["dtype"] for each in (config, config["text_config"], config["vision_config"])} == {"bfloat16"}
