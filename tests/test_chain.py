"""One run as the start of the next."""

import shutil

import pytest

import burnish
from burnish import BurnishError
from tests.runs import command, small_run, train_until
from tests.test_export import disagreement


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


def test_replacing_the_earlier_model_is_noticed_where_it_matters(first, tmp_path, capsys):
    earlier = shutil.copytree(first.folder, tmp_path / "earlier")
    settings = small_run(earlier, steps=2, eval={})
    train_until(1, **settings, out=tmp_path / "adapted", lora={"rank": 2})
    train_until(1, **settings, out=tmp_path / "anchored", loss={"kl": {"coef": 0.1}})
    assert command("resume", earlier, "--steps", 2) == 0
    capsys.readouterr()
    for words in (["resume", tmp_path / "adapted"], ["export", tmp_path / "adapted", tmp_path / "merged"]):
        assert command(*words) == 2
        assert f"The weights in {earlier / 'model'} have changed" in capsys.readouterr().err
    assert command("resume", tmp_path / "anchored") == 0
    assert "The weights of the reference have changed" in capsys.readouterr().err
