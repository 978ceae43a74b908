"""An exported adapter outlives its run, and its card names the base that it was trained on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish.models.files import ModelFiles
from tests.support.adapters import with_adapter
from tests.support.runs import command, files, small_run

IDS = torch.tensor([[0, 40, 41, 99, 7]])
QUICK = {"precision": "fp32", "device": "cpu", "threads": 1, "quiet": True}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(model, out, **settings):
    return burnish.train(**small_run(model, **{"steps": 1, "eval": {}} | settings), out=out)


def with_local_paths(folder, tmp_path):
    return [name for name, content in files(Path(folder)).items() if bytes(tmp_path.parent) in content]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["loaded", "another run"])
def test_an_adapter_brings_a_base_that_only_its_run_has(model, tmp_path, start):
    pair = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    run = train(pair if start == "loaded" else train(model, "runs/first"), "runs/lora", lora={"rank": 2})
    assert command("export", run.folder, "copied", "--adapter") == 0
    assert command("export", run.folder, "narrowed", "--adapter", "--dtype", "fp16") == 0
    with burnish.Trainer(run, **QUICK) as trainer:
        trainer.export("trainers", adapter=True)
    assert not (run.folder / "adapter/base").exists()
    expected = AutoModelForCausalLM.from_pretrained(run.model)(IDS).logits
    shutil.rmtree("runs")
    for name, atol in (("copied", 1e-4), ("trainers", 1e-4), ("narrowed", 1e-2)):
        moved = Path(name).rename(f"{name}-moved")
        theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(moved / "base"), moved)
        for network in (theirs, ModelFiles.open(str(moved)).load_network(torch.device("cpu"))):
            torch.testing.assert_close(network(IDS).logits, expected, atol=atol, rtol=0)
        assert "only the weights in `base/`" in (moved / "README.md").read_text()
        assert with_local_paths(moved, tmp_path) == []


@pytest.mark.slow
def test_only_the_adapters_config_has_the_path_of_a_local_base(model, tmp_path):
    base = shutil.copytree(model, tmp_path / "mine")
    run = train(train(base, "first", lora={"rank": 2}), "second")
    assert command("export", run.folder, "x", "--adapter") == 0
    assert with_local_paths("x", tmp_path) == ["adapter_config.json"] and not Path("x/base").exists()
    card = Path("x/README.md").read_text()
    assert "`first`, which is an adapter of the local model `mine`." in card and "base is not in this folder" in card


@pytest.mark.slow
def test_a_card_names_the_base_on_the_hub_and_the_starting_adapter(model, tmp_path, monkeypatch):
    def published(name, commit):
        (refs := tmp_path / f"models--org--{name}/refs").mkdir(parents=True)
        (refs / "main").write_text(commit * 40)
        return refs.parent / "snapshots" / (commit * 40)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.copytree(model, published("base", "a"))
    with_adapter(AutoModelForCausalLM.from_pretrained("org/base")).save_pretrained(published("ad", "b"))
    train("org/ad", "first")
    first = burnish.train(**small_run("org/ad", steps=2, eval={}), out="first", resume=True)
    assert json.loads(Path("first/run.json").read_text())["commits"] == {"org/ad": "b" * 40, "org/base": "a" * 40}
    assert command("export", "first", "hub") == command("export", train(first, "next").folder, "run", "--adapter") == 0
    with burnish.Trainer("org/ad", **QUICK) as trainer:
        trainer.export("trainers")
    on_hub = f"`org/ad` at the commit `{'b' * 40}`"
    for name, start in (("hub", on_hub), ("trainers", on_hub), ("run", "the local model `first`")):
        card = Path(name, "README.md").read_text()
        assert ModelCard(card).data.base_model == "org/base" and "## Loading" not in card
        assert f"from {start}, which is an adapter of `org/base` at the commit `{'a' * 40}`." in card
