"""An adapter or a loaded model as `model`, and the base that a run keeps. peft on the stock model is the peer."""

import copy
import json
import os
import shutil
from unittest.mock import ANY

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish import BurnishError, Trainer
from burnish.models.files import ModelFiles
from burnish.store import kept
from tests.support import supervised
from tests.support.adapters import with_adapter
from tests.support.base_models import GIVEN, save_base, sft
from tests.support.runs import command, files, outcome, small_run, train_until
from tests.support.tiny import EOT, save_tiny_model, tiny_network, tiny_tokenizer
from tests.support.tiny_vision import save_tiny_vision_model

IDS = torch.tensor([[0, 40, 41, EOT, 99, 7]])
QUICK = {"precision": "fp32", "device": "cpu", "threads": 1, "quiet": True}


def save_adapter(base, folder, **options):
    adapted = with_adapter(AutoModelForCausalLM.from_pretrained(base), **options)
    adapted.save_pretrained(folder)
    return adapted


@torch.no_grad()
def assert_sampled_by(network, episodes):
    for call in (call for episode in episodes for call in episode.calls):
        logits = network(torch.tensor([call.context_ids + call.sampled_ids])).logits[0, len(call.context_ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), call.sampled_ids]
        np.testing.assert_allclose(call.sampler_logp, expected, atol=1e-4)


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=0)


def assert_loaded_by_both(run):
    """peft loads the adapter and transformers the model, and the two agree."""
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")
    assert_alike(adapted, AutoModelForCausalLM.from_pretrained(run.model))
    return adapted


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter(model, folder)


@pytest.mark.slow
def test_an_adapter_goes_on_training_and_is_its_own_reference(adapter, tmp_path):
    (folder, start), settings = adapter, small_run(adapter[0], steps=3, loss={"kl": {"coef": 0.1}}, eval={})
    run = burnish.train(**settings, out=tmp_path / "run")
    assert run.config.lora == burnish.LoraSettings(rank=3, alpha=5, targets=("q_proj", "up_proj"))
    assert_sampled_by(start, run.episodes(1))
    first, *_, last = (row["kl/reference"] for row in run.metrics())
    assert abs(first) < 1e-8 < 1e-5 < last
    before, after = (load_file(each / "adapter_model.safetensors") for each in (folder, run.folder / "adapter"))
    assert before.keys() == after.keys() and all(0 < (after[x] - before[x]).abs().max() < 0.04 for x in before)

    gone = shutil.copytree(folder, tmp_path / "gone")
    train_until(1, **settings | {"model": gone}, out=tmp_path / "broken")
    shutil.rmtree(gone)
    burnish.train(**settings | {"model": gone}, out=tmp_path / "broken", resume=True)
    assert outcome(tmp_path / "broken") == outcome(run.folder)
    assert_loaded_by_both(run)


def test_a_trainer_scores_with_the_adapter_that_it_began_with(adapter):
    with Trainer(adapter[0], **QUICK) as trainer:
        assert trainer.config.optim.lr == 1e-5  # ten times that of full weights
        rows = supervised.ROWS["sft"][:1]
        (first,) = trainer.score(rows)
        trainer.forward_backward(rows)
        trainer.optim_step(lr=1e-2)
        (trained,), (reference,), (again,) = (trainer.score(rows, model=x) for x in ("policy", "reference", "policy"))
    assert (reference == first).all() and (again == trained).all() and abs(trained - first).max() > 1e-2


@pytest.mark.slow
def test_dpo_compares_with_the_adapter_that_it_began_with(adapter, tmp_path):
    settings = supervised.small(str(adapter[0]), "dpo", tmp_path / "run", eval={"tasks": supervised.ROWS["dpo"][:2]})
    run = burnish.train(**settings)
    assert run.metrics()[0]["loss"] == pytest.approx(np.log(2), abs=1e-6) != run.evals()[-1]["loss"]
    assert burnish.evaluate(run)["loss"] == pytest.approx(run.evals()[-1]["loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_sft_then_rl_then_evaluation_and_export_need_no_step_between(tmp_path, tied, capsys):
    base = save_base(tmp_path / "base", tied)
    taught = burnish.train(**sft(base, tmp_path / "sft", steps=3, lora={"rank": 4, "alpha": 6}, quiet=False))
    assert f"burnish.Run({str(taught.folder)!r}).model" in capsys.readouterr().out
    start = peft.AutoPeftModelForCausalLM.from_pretrained(taught.folder / "adapter")
    shutil.rmtree(base)
    run = burnish.train(**small_run(taught, steps=2), out=tmp_path / "rl")
    assert run.config.lora == taught.config.lora
    assert_sampled_by(start, run.episodes(1))
    assert not (taught.folder / "model").exists()
    shutil.rmtree(taught.folder)

    assert burnish.evaluate(run)["reward"] == run.evals()[-1]["reward"]
    assert command("export", run.folder, tmp_path / "merged") == 0
    assert not (run.folder / "model").exists()
    adapted = assert_loaded_by_both(run)
    assert files(tmp_path / "merged") == files(run.model) | {"README.md": ANY}  # An export also has a model card.
    assert (
        adapted.peft_config["default"].trainable_token_indices == start.peft_config["default"].trainable_token_indices
    )
    assert {AutoTokenizer.from_pretrained(x).chat_template for x in (run.model, run.folder / "adapter")} == {GIVEN}
    longer = burnish.train(out=run.folder, resume=True, steps=3)
    assert_sampled_by(adapted, longer.episodes(3))
    assert_loaded_by_both(longer)
    assert files(tmp_path / "merged") != files(longer.model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "layers_to_transform": [1]}),
        ("llama", {"trainable_token_indices": [EOT, 40]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_plain_lora_in_its_other_forms_is_merged_or_taken_over_as_peft_applies_it(tmp_path, family, options):
    expected = save_adapter(save_tiny_model(tmp_path / "base", family), tmp_path / "adapter", **options)
    assert_alike(ModelFiles.open(str(tmp_path / "adapter")).load_network(torch.device("cpu")), expected)
    with Trainer(tmp_path / "adapter", **QUICK) as trainer:
        again = peft.AutoPeftModelForCausalLM.from_pretrained(trainer.export(tmp_path / "again", adapter=True))
    assert_alike(again, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_an_adapter_that_is_more_than_plain_lora_is_merged_only_when_asked(model, tmp_path, options):
    expected = save_adapter(model, tmp_path / "adapter", **options)
    with pytest.raises(BurnishError, match=r"cannot go on training as plain LoRA.*set lora\.rank"):
        Trainer(tmp_path / "adapter", **QUICK)
    with Trainer(tmp_path / "adapter", lora={"rank": 2}, **QUICK) as trainer:
        assert_alike(AutoModelForCausalLM.from_pretrained(trainer.export(tmp_path / "merged")), expected)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{"rank": 2}, {"rank": 3, "alpha": 7}, {"rank": "none"}])
def test_other_lora_settings_train_on_the_merged_model(adapter, tmp_path, lora, capsys):
    run = burnish.train(**small_run(adapter[0], steps=1, eval={}, lora=lora), out=tmp_path / "run")
    assert "its adapter merged in" in capsys.readouterr().out
    assert run.config.lora == burnish.LoraSettings(**lora)
    assert_sampled_by(adapter[1], run.episodes(1))
    trained = AutoModelForCausalLM.from_pretrained(run.model)
    again = burnish.train(run.folder / "config.toml", out=tmp_path / "again", tasks=small_run("")["tasks"])
    assert files(again.model) == files(run.model)
    assert_sampled_by(trained, burnish.train(**small_run(run, steps=1, eval={}), out=tmp_path / "next").episodes(1))
    assert_sampled_by(trained, burnish.train(out=run.folder, resume=True, steps=2).episodes(2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_brings_new_tokens_is_merged_with_them(model, tmp_path):
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), tiny_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(70)])
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    (expected := with_adapter(network)).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    with Trainer(tmp_path / "adapter", lora={"rank": None}, **QUICK) as trainer:
        assert_alike(AutoModelForCausalLM.from_pretrained(trainer.export(tmp_path / "merged")), expected)
    assert "<69>" in AutoTokenizer.from_pretrained(tmp_path / "merged").get_vocab()


@pytest.mark.slow
def test_a_vision_models_adapter_goes_on_training(tmp_path):
    base = save_tiny_vision_model(tmp_path / "base")
    first = burnish.train(**small_run(base, steps=1, lora={"rank": 2}), out=tmp_path / "first")
    second = burnish.train(**small_run(first, steps=1), out=tmp_path / "second")
    ended, began = first.episodes(1, evaluation=True), second.episodes(0, evaluation=True)
    assert [each.calls[0].sampler_logp for each in ended] == [each.calls[0].sampler_logp for each in began]
    assert second.config.lora.rank == 2 and files(second.model).keys() > {"processor_config.json"}


@pytest.mark.slow
def test_a_lora_run_is_a_teacher_and_a_template_with_no_merged_model(model, tmp_path):
    first = burnish.train(**small_run(model, steps=1, eval={}, lora={"rank": 2}), out=tmp_path / "first")
    rows = supervised.ROWS["sft"][:1]
    with Trainer(model, teacher=first, chat={"template": str(first.folder)}, **QUICK) as trainer:
        (taught,), (own,) = trainer.score(rows, model="teacher"), trainer.score(rows)
    assert not (first.folder / "model").exists()
    with Trainer(first.model, **QUICK) as trainer:
        assert abs(trainer.score(rows)[0] - taught).max() < 1e-5 < 1e-2 < abs(own - taught).max()


def test_an_adapter_with_no_base_or_no_weights_to_change_is_refused(model, adapter, tmp_path):
    config = shutil.copytree(adapter[0], tmp_path / "lost") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tmp_path / "no")}))
    with pytest.raises(BurnishError, match=r"which does not exist\. Set base_model_name_or_path"):
        ModelFiles.open(str(tmp_path / "lost"))
    prompts = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), prompts).save_pretrained(tmp_path / "prompts")
    with pytest.raises(BurnishError, match="neither trained nor merged"):
        ModelFiles.open(str(tmp_path / "prompts"))


def test_check_describes_an_adapter(model, adapter, capsys):
    assert command("check", adapter[0]) == 0
    assert (
        f"Its base is {model}.\n  It can go on training: rank 3, alpha 5, on q_proj, up_proj" in capsys.readouterr().out
    )


@pytest.mark.slow
def test_an_adapter_on_the_hub_and_its_base_stay_at_their_commits(tmp_path, monkeypatch):
    def publish(name, commit):
        (tmp_path / f"models--someone--{name}/refs").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"models--someone--{name}/refs/main").write_text(str(commit) * 40)
        return tmp_path / f"models--someone--{name}/snapshots" / (str(commit) * 40)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save_tiny_model(publish("base", 0))
    start = save_adapter("someone/base", publish("adapter", 1))
    settings = small_run("someone/adapter", steps=2, eval={}, loss={"kl": {"coef": 0.1}})
    whole = burnish.train(**settings, out=tmp_path / "whole")
    assert_sampled_by(start, whole.episodes(1))
    train_until(1, **settings, out=tmp_path / "run")
    save_tiny_model(publish("base", 2), seed=1)
    save_adapter("someone/base", publish("adapter", 3), r=2)
    burnish.train(**settings, out=tmp_path / "run", resume=True)
    assert outcome(tmp_path / "run") == outcome(whole.folder)
    assert not (whole.folder / "base").exists()
    assert assert_loaded_by_both(whole).peft_config["default"].revision == "0" * 40


def edited():
    """A model that no files hold: one of its weights was changed, and it has a token more."""
    network, tokenizer = tiny_network(), tiny_tokenizer()
    tokenizer.add_tokens(["<plan>"])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network.model.norm.weight.data *= 3
    return network, tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
def test_a_loaded_model_is_trained_as_it_is_and_left_as_it_was(tmp_path, monkeypatch, adapted):
    monkeypatch.chdir(tmp_path)
    network, tokenizer = edited()
    network = with_adapter(network) if adapted else network

    def state():
        flags = [weight.requires_grad for weight in network.train().parameters()]
        return (
            flags,
            repr(network),
            network.config.to_dict(),
            repr(getattr(network, "peft_config", "")),
            repr(tokenizer),
        )

    before, weights = state(), copy.deepcopy(network.state_dict())
    settings = small_run((network, tokenizer), steps=3, loss={"kl": {"coef": 0.1}})
    whole = burnish.train(**settings)
    assert burnish.evaluate(**settings)["reward"] == whole.evals()[0]["reward"]
    assert network.training and state() == before
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)
    assert_sampled_by(network.eval(), whole.episodes(1))
    assert (whole.config.lora.rank, whole.folder.name[:7]) == (3 if adapted else None, "loaded-")

    train_until(1, **settings, out="run")
    train_until(2, **settings, out="run", resume=True)
    network.get_input_embeddings().weight.data[50, 17] += 1
    with pytest.raises(BurnishError, match="The loaded model has other weights"):
        burnish.train(**settings, out="run", resume=True)
    assert command("export", "run", "exported") == command("resume", "run") == 0
    assert outcome(tmp_path / "run") == outcome(whole.folder)
    assert_sampled_by(AutoModelForCausalLM.from_pretrained("exported"), whole.episodes(3))
    assert "<plan>" in AutoTokenizer.from_pretrained("exported").get_vocab()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exported", "run", "runs"]
    if adapted:
        assert_loaded_by_both(whole)


@pytest.mark.parametrize("state", ["active", "merged", "disabled", "rescaled", "injected"])
def test_a_trainer_takes_a_peft_model_in_the_state_that_it_is_in(tmp_path, monkeypatch, state):
    monkeypatch.chdir(tmp_path)
    network, tokenizer = edited()
    adapted = with_adapter(network)
    {
        "merged": adapted.merge_adapter,
        "disabled": adapted.base_model.disable_adapter_layers,
        "rescaled": lambda: network.model.layers[0].mlp.up_proj.scale_layer(3),
    }.get(state, list)()
    lora = {"rank": 3} if state == "rescaled" else {}
    with Trainer((network if state == "injected" else adapted, tokenizer), lora=lora, **QUICK) as trainer:
        assert_alike(AutoModelForCausalLM.from_pretrained(trainer.export("merged")), adapted)
        if state == "active":
            trainer.export("adapter", adapter=True)
    assert not list(tmp_path.glob(".*"))
    if state == "active":
        assert_alike(
            peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("adapter/base"), "adapter"), adapted
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda network, tokenizer: network, r"needs its tokenizer too"),
        (lambda network, tokenizer: (tokenizer, network), r"and then its tokenizer"),
        (lambda network, _: network.model.norm.register_forward_hook(lambda *x: 2 * x[2]) and None, "norm has a hook"),
        (lambda network, _: setattr(network.model.layers[0].mlp, "act_fn", torch.nn.ReLU()), "act_fn is a ReLU"),
        (lambda network, _: network.model.layers.pop(1) and None, "layers has 1 parts"),
    ],
)
def test_a_loaded_model_that_files_cannot_hold_is_refused(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    pair = tiny_network(), tiny_tokenizer()
    with pytest.raises(BurnishError, match=message):
        burnish.train(**small_run(change(*pair) or pair))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_run_outlives_its_base(model, tmp_path, monkeypatch, fate):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(model, tmp_path / "base")
    (base / "credentials.json").write_text("mine")
    settings = small_run("base", steps=2, eval={}, lora={"rank": 2}, loss={"kl": {"coef": 0.1}})
    whole = burnish.train(**settings, out="whole")
    train_until(1, **settings, out="run")
    assert (base / "model.safetensors").samefile("run/base/model.safetensors")
    assert not (tmp_path / "run/base/credentials.json").exists()
    shutil.rmtree(base)
    if fate == "replaced":
        save_tiny_model(base, seed=1, num_hidden_layers=1)
    run = burnish.train(**settings, out=(tmp_path / "run").rename(tmp_path / "moved"), resume=True)
    assert outcome(run.folder) == outcome(whole.folder)
    assert command("export", whole.folder, "adapter", "--adapter") == 0
    shutil.rmtree(whole.folder)
    exported = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("adapter/base"), "adapter")
    assert_alike(exported, assert_loaded_by_both(run))


def test_a_base_that_is_overwritten_in_place_is_noticed(model, tmp_path, capsys):
    weights = shutil.copytree(model, tmp_path / "base") / "model.safetensors"
    run = burnish.train(**small_run(weights.parent, steps=1, eval={}, lora={"rank": 2}), out=tmp_path / "run")
    original = weights.read_bytes()
    weights.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    for words in (["resume", run.folder, "--steps", 2], ["export", run.folder, tmp_path / "merged"]):
        assert command(*words) == 2
        assert f"{run.folder / 'base/model.safetensors'} has changed" in capsys.readouterr().err
    with pytest.raises(BurnishError, match="overwritten in place"):
        _ = run.model
    weights.write_bytes(original)
    assert_loaded_by_both(run)


@pytest.mark.slow
def test_a_base_is_copied_where_links_fail_and_the_estimate_counts_it(model, tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.chdir(tmp_path)
    settings = small_run(model, steps=1, eval={}, lora={"rank": 2})
    monkeypatch.setattr(os, "link", refuse)
    run = burnish.train(**settings, out="run")
    copied, original = run.folder / "base/model.safetensors", tmp_path / model / "model.safetensors"
    assert copied.read_bytes() == original.read_bytes() and not copied.samefile(original)
    burnish.dry_run(**settings)
    size = sum(path.stat().st_size for path in original.parent.iterdir())
    assert f"a copy of the starting model ({size / 1e3:.1f} kB)" in capsys.readouterr().out
    monkeypatch.setattr(kept.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, 20_000))
    with pytest.raises(BurnishError, match=r"a copy of .*model\.safetensors needs"):
        burnish.train(**settings, out="full")


@pytest.mark.slow
def test_a_start_that_failed_leaves_no_base_to_the_next_and_a_renamed_run_finds_its_own(model, tmp_path):
    settings = small_run(save_tiny_model(tmp_path / "other", seed=1), steps=1, eval={}, lora={"rank": 2})
    with pytest.raises(BurnishError):
        burnish.train(**settings | {"reward": lambda reply, task: 1 / 0}, out=tmp_path / "run")
    assert (tmp_path / "run/base").is_dir()
    run = burnish.train(
        **settings | {"model": model},
        out=tmp_path / "run",
        on_step=lambda _: (tmp_path / "run").rename(tmp_path / "new"),
    )
    assert_sampled_by(tiny_network(), run.episodes(1))
    assert assert_loaded_by_both(run).peft_config["default"].base_model_name_or_path == model
