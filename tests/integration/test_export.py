import json
import resource
import shutil
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import burnish
from burnish import BurnishError
from burnish.core.protocols import OnDemand
from burnish.core.tree import build_tree
from burnish.learner.setup import LearnerSetup
from burnish.models.files import ModelFiles
from burnish.models.writing import write_trained
from burnish.store import weights
from tests.support.numeric import disagreement
from tests.support.runs import command, files, in_process, small_run, train_until
from tests.support.tiny import END, EOT, save_tiny_model
from tests.support.tiny_vision import save_tiny_vision_model


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return burnish.train(**small_run(model, steps=2), out=tmp_path_factory.mktemp("run"), checkpoint={"every": 1})


def without_card(folder):
    exported = files(folder)
    assert b"# Model card" in exported.pop("README.md")
    return exported


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2", "lfm2"])
def test_an_export_is_the_trained_policy(tmp_path, family):
    base, out = save_tiny_model(tmp_path / "base", family), tmp_path / "run"
    train_until(1, **small_run(base, steps=2), out=out)
    assert command("export", out, tmp_path / "from-checkpoint") == 0
    run = burnish.train(out=out, resume=True)
    assert command("export", out, tmp_path / "final") == 0
    for folder, step in ((tmp_path / "from-checkpoint", 1), (tmp_path / "final", 2)):
        episodes = run.episodes(step, evaluation=True)
        assert disagreement(folder, episodes) < 1e-4
        assert disagreement(base, episodes) > 1e-2
        assert b"burnish" not in (folder / "config.json").read_bytes()


@pytest.mark.parametrize("step", [1, 2])
def test_ties_stop_tokens_and_the_tokenizer_survive(model, run, tmp_path, step):
    assert command("export", run.folder, tmp_path / "new/qwen2.5-0.5b", "--step", step) == 0
    network = AutoModelForCausalLM.from_pretrained(tmp_path / "new/qwen2.5-0.5b")
    assert network.get_input_embeddings().weight is network.get_output_embeddings().weight
    assert network.generation_config.eos_token_id == [END, EOT]
    exported, base = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "new/qwen2.5-0.5b", model))
    messages = [{"role": "user", "content": "hello"}]
    assert exported.apply_chat_template(messages) == base.apply_chat_template(messages)


def test_an_empty_folder_is_filled_in_place(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inode = tmp_path.stat().st_ino
    assert command("export", run.folder, ".") == 0
    assert (without_card(tmp_path), tmp_path.stat().st_ino) == (files(run.model), inode)


def test_the_newest_whole_weights_are_exported(run, tmp_path, capsys):
    out = shutil.copytree(run.folder, tmp_path / "run")
    (out / "checkpoints/step-000002/state.json").unlink()
    assert command("export", out, tmp_path / "a") == 0
    assert without_card(tmp_path / "a") == files(run.model)
    shutil.rmtree(out / "model")
    assert command("export", out, tmp_path / "b", "--step", 2) == 2
    assert command("export", out, tmp_path / "b") == 0
    printed = capsys.readouterr()
    assert "Exported step 1" in printed.out
    assert "step-000002 is damaged" in printed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["."], "already in use"),
        (["mine"], "already in use"),
        (["mine/dest"], "could not be written"),
        (["dest", "--step", 7], "Choose from [1, 2]"),
        (["m.Q4_K_M.GGML"], "cannot write a .GGML file"),
        (["model.safetensors"], "name a folder such as model-model"),
        (["m.tar.gz"], "cannot write a .gz file"),
        (["best.parquet"], "episodes to a .jsonl file"),
        (["dest", "--adapter"], "has no adapter"),
    ],
)
def test_an_export_that_cannot_be_made_says_why(run, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").write_text("mine")
    assert command("export", run.folder, *words) == 2
    assert message in capsys.readouterr().err
    assert files(tmp_path) == {"mine": b"mine"}


@pytest.mark.parametrize(("step", "word", "dtype"), [(1, "bf16", torch.bfloat16), (2, "float16", torch.float16)])
def test_a_narrower_export_is_the_rounded_fp32_one(run, tmp_path, step, word, dtype):
    assert command("export", run.folder, tmp_path / "wide", "--step", step) == 0
    assert command("export", run.folder, tmp_path / "narrow", "--step", step, "--dtype", word) == 0
    assert without_card(tmp_path / "narrow").keys() == files(run.model).keys()
    wide, narrow = (load_file(tmp_path / name / "model.safetensors") for name in ("wide", "narrow"))
    torch.testing.assert_close(narrow, {name: tensor.to(dtype) for name, tensor in wide.items()}, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "narrow").dtype == dtype


def test_a_weight_that_fp16_cannot_hold_is_refused(model, tmp_path):
    with pytest.raises(BurnishError, match=r"model\.norm\.weight holds a number that is too large"):
        write_trained(ModelFiles.open(model), {"model.norm.weight": torch.full([32], 1e5)}, tmp_path, torch.float16)


@pytest.mark.parametrize("source", ["trained", "its own"])
def test_a_model_is_written_with_little_of_it_in_memory(tmp_path, monkeypatch, source):
    base = ModelFiles.open(save_tiny_model(tmp_path / "base", "qwen3_moe", num_hidden_layers=12))
    stock, alive, most = base.load_network(torch.device("cpu")).state_dict(), weakref.WeakSet(), []

    def doubled(name, _=None):
        tensor = 2 * stock[name]
        alive.add(tensor.untyped_storage())
        most.append(sum(storage.nbytes() for storage in alive))
        return tensor

    monkeypatch.setattr(weights, "buckets", partial(weights.buckets, size=20_000))
    write_trained(base, OnDemand(stock if source == "trained" else [], doubled), tmp_path / "out", change=doubled)
    assert max(most) < sum(tensor.nbytes for tensor in stock.values()) / 3
    written = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(written, {name: 2 * tensor for name, tensor in stock.items()}, rtol=0, atol=0)


def test_a_checkpoint_is_not_mixed_with_another_model(tmp_path, capsys):
    train_until(1, **small_run(save_tiny_model(tmp_path / "base"), eval={}), out=tmp_path / "run")
    for shape in ({"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"intermediate_size": 40}):
        save_tiny_model(tmp_path / "base", **shape)
        assert command("export", tmp_path / "run", tmp_path / "dest") == 2
        assert "does not fit the model" in capsys.readouterr().err
    assert not list(tmp_path.glob("dest*"))


def test_any_step_of_a_lora_run_is_exported_merged_or_as_an_adapter(model, tmp_path):
    from peft import PeftModel

    settings = small_run(model, steps=2, lora={"rank": 2}, checkpoint={"every": 1})
    run = burnish.train(**settings, out=tmp_path / "run")
    for step in (1, 2):
        merged, adapter = tmp_path / f"merged-{step}", tmp_path / f"adapter-{step}"
        assert command("export", run.folder, merged, "--step", step) == 0
        assert command("export", run.folder, adapter, "--step", step, "--adapter") == 0
        episodes = run.episodes(step, evaluation=True)
        assert disagreement(merged, episodes) < 1e-4 < 1e-2 < disagreement(model, episodes)
        theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter).merge_and_unload()
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged).state_dict(), theirs.state_dict())
        assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == model


@pytest.mark.slow
@pytest.mark.parametrize("train_encoder", [False, True])
def test_a_vision_model_keeps_its_encoder_and_processor(tmp_path, train_encoder):
    base, vision = save_tiny_vision_model(tmp_path / "base"), {"train_encoder": train_encoder}
    run = burnish.train(**small_run(base, steps=1, eval={}, vision=vision), out=tmp_path / "run")
    written = run.model.rename(tmp_path / "written")
    assert command("export", run.folder, tmp_path / "dest") == 0
    ours, theirs = (AutoModelForImageTextToText.from_pretrained(each) for each in (tmp_path / "dest", written))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (
        without_card(tmp_path / "dest").keys()
        == files(written).keys()
        > {"processor_config.json", "chat_template.jinja"}
    )


WITHOUT_BURNISH = """
import sys, torch
sys.modules["burnish"] = None
from transformers import AutoModelForCausalLM
print(AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.arange(20)[None]).logits[0].tolist())
"""


@pytest.mark.slow
def test_a_process_without_burnish_gets_the_trained_logits(tmp_path, monkeypatch):
    learnt, build = [], LearnerSetup.build
    monkeypatch.setattr(LearnerSetup, "build", lambda *args: learnt.append(args[1].policy) or build(*args))
    train_until(1, **small_run(save_tiny_model(tmp_path / "base", "qwen3_moe"), eval={}), out=tmp_path / "run")
    assert command("export", tmp_path / "run", tmp_path / "dest") == 0
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_BURNISH, tmp_path / "dest"])
    with torch.no_grad():
        trained = learnt[0].logits(learnt[0].tier.hidden(build_tree([list(range(20))])))
    torch.testing.assert_close(torch.tensor(json.loads(printed)), trained, rtol=0, atol=1e-4)


def export_with_a_file_limit(*words):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    return command("export", *words)


def test_a_full_disk_is_not_blamed_on_the_model(run, tmp_path):
    ended = in_process(tmp_path / "log", export_with_a_file_limit, run.folder, tmp_path / "dest", "--dtype", "bf16")
    assert ended.status == 2
    assert f"{tmp_path / 'dest'} could not be written" in ended.output
    assert not list(tmp_path.glob("dest*"))


def test_an_evaluation_refuses_a_folder_that_it_would_not_write(run, tmp_path, capsys):
    assert command("eval", run.folder, "--out", tmp_path / "ev") == 2
    assert "writes no files" in capsys.readouterr().err
