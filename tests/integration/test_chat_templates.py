"""chat.template gives any model a template, and the token that ends its turns stops replies and can be learnt."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, GenerationConfig

import burnish
from burnish.chat.template import variables_of
from burnish.config.layers import read_layer
from burnish.kinds import validate
from burnish.language.model import open_files, open_renderer
from burnish.models.files import ModelFiles
from burnish.models.tokenizer import end_of_turn
from burnish.store.weights import Stored
from tests.support.base_models import ASKED, GIVEN, save_base, sft
from tests.support.ranks import config_of
from tests.support.runs import command, outcome, train_until
from tests.support.stock_templates import NAMES, stock
from tests.support.tiny import BOS, END, EOT, TEMPLATE, VOCABULARY, save_tiny_model, tiny_network, tiny_tokenizer
from tests.support.tiny_vision import save_tiny_vision_model
from tests.support.wiring import load_policy, samplers_of

CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["text", "file", "json", "model", "argument"])
def test_a_template_is_trained_on_and_saved(model, tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    Path("own.jinja").write_text(GIVEN)
    tiny_tokenizer(GIVEN).save_pretrained("other")
    Path("own.json").write_text(json.dumps({"chat_template": GIVEN}))
    named = {"text": GIVEN, "file": Path("own.jinja"), "json": "own.json", "model": "other"}
    chat = {"template": named[form]} if form in named else {"template_kwargs": {"chat_template": GIVEN}}
    run = burnish.train(**sft(model, tmp_path / "run", chat=chat))
    (call,), saved = run.episodes(1)[0].calls, AutoTokenizer.from_pretrained(run.model)
    assert saved.decode(call.context_ids + call.sampled_ids) == "USER: Tree?<|eot|>ASSISTANT: Oak<|eot|>"
    assert saved.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"] == call.context_ids
    Path("own.jinja").unlink()
    monkeypatch.chdir("other")
    assert not command("resume", run.folder, "--steps", 2)


def test_a_file_is_sought_beside_the_settings_that_name_it(tmp_path):
    (tmp_path / "own.jinja").write_text(GIVEN)
    (tmp_path / "run.toml").write_text('model = "m"\nmethod = "sft"\ntasks = "t"\nchat.template = "own.jinja"')
    assert validate(read_layer(tmp_path / "run.toml")).chat.template == GIVEN


def test_a_vision_models_processor_is_saved_with_the_template(tmp_path):
    files = ModelFiles.open(save_tiny_vision_model(tmp_path / "model"), template=GIVEN)
    files.describe(tmp_path / "saved", torch.float32)
    assert AutoProcessor.from_pretrained(tmp_path / "saved").chat_template == GIVEN


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ({"template": "absent.jinja"}, "does not exist"),
        ({"template": "./absent"}, "not Jinja text, a file, or a model"),
        ({"template": "the model"}, "has no template"),
        ({"template": "{% for m in messages %}"}, "not valid Jinja"),
        ({"template": GIVEN.replace("<|eot|>", "<|im_end|>")}, r"<\|im_end\|>, which is not a token.*eos_token"),
        ({"template": GIVEN, "template_kwargs": {"chat_template": GIVEN}}, "both"),
        ({"template": GIVEN, "template_kwargs": {"content": "x"}}, "content, which the chat template never uses"),
        ({}, "Give it one in chat.template"),
    ],
)
def test_what_could_not_work_is_refused(tmp_path, chat, cause):
    base = save_base(tmp_path / "base")
    chat = {name: base if value == "the model" else value for name, value in chat.items()}
    with pytest.raises(burnish.BurnishError, match=cause):
        rl = {"method": "grpo", "tasks": [{"prompt": ASKED}], "reward": "tests.support.runs:varied"}
        burnish.train(**sft(base, tmp_path / "run", chat=chat, **rl))


def test_only_names_in_a_templates_code_are_its_variables():
    found = variables_of({"default": "tone {# mood #}{{ m.style ~ 'voice' }}", "tool_use": "{% if brief %}{% endif %}"})
    assert found & {"tone", "mood", "style", "voice", "m", "brief"} == {"m", "brief"}


def test_no_stock_template_gains_a_stop_token_that_its_model_does_not_declare():
    for name in NAMES:
        tokenizer, stops = stock(name)
        assert end_of_turn(tokenizer, stops) in [*stops, None], name


@pytest.mark.parametrize(
    ("name", "token"),
    [("qwen3", "<|im_end|>"), ("llama3_1", "<|eot_id|>"), ("gemma3", "<end_of_turn>"), ("gptoss", "<|return|>")],
)
def test_the_end_of_a_turn_is_found_for_a_model_that_declares_none(name, token):
    tokenizer, _ = stock(name)
    assert tokenizer.decode(end_of_turn(tokenizer, ())) == token


def test_white_space_ends_no_turn_even_where_it_is_an_added_token():
    tokenizer = tiny_tokenizer(GIVEN.replace("<|eot|>", "\n\n"))
    tokenizer.add_tokens(["\n\n"])
    assert end_of_turn(tokenizer, [END]) is None


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "tied"), [({"rank": 8}, True), ({"rank": 8}, False), ({}, True)])
def test_a_base_model_learns_to_answer_and_to_stop(tmp_path, lora, tied):
    base = save_base(tmp_path / "base", tied)
    run = burnish.train(**sft(base, tmp_path / "run", steps=30, lora=lora, optim={"lr": 1e-2 if lora else 3e-3}))
    network, tokenizer = AutoModelForCausalLM.from_pretrained(run.model), AutoTokenizer.from_pretrained(run.model)
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    ids = network.generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(ids[0]).endswith("ASSISTANT: Oak<|eot|>")
    logits = network(ids).logits
    assert logits[0, -2].softmax(0)[EOT] > 0.9  # As one of 21 alike, it could not pass 0.05.
    assert GenerationConfig.from_pretrained(run.model).eos_token_id == [END, EOT]
    if lora:
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")
        torch.testing.assert_close(adapted(ids).logits, logits, atol=1e-4, rtol=0)
        assert AutoTokenizer.from_pretrained(run.folder / "adapter").chat_template == GIVEN


@pytest.mark.slow
def test_adapters_learn_a_models_own_stop_token_that_was_never_trained(tmp_path):
    tokenizer, (stop, *_) = stock("qwen2_5")
    network = tiny_network(vocab_size=len(tokenizer) + 20, eos_token_id=stop)
    network.lm_head.weight.data[-20:] = network.lm_head.weight.data[stop] = 0
    network.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    run = burnish.train(**sft(str(tmp_path / "base"), tmp_path / "run", steps=40, lora={"rank": 8}, chat={}))
    (call,), trained = run.episodes(1)[0].calls, AutoModelForCausalLM.from_pretrained(run.model)
    assert trained(torch.tensor([call.context_ids + call.sampled_ids])).logits[0, -2].softmax(0)[stop] > 0.2


@pytest.mark.slow
def test_a_new_row_survives_a_resume_and_the_export_of_a_checkpoint(tmp_path):
    base, changes = save_base(tmp_path / "base"), {"steps": 3, "lora": {"rank": 2}, "checkpoint": {"every": 1}}
    whole = burnish.train(**sft(base, tmp_path / "whole", **changes))
    train_until(1, **sft(base, tmp_path / "broken", **changes))
    burnish.train(**sft(base, tmp_path / "broken", **changes, resume=True))
    assert outcome(tmp_path / "broken") == outcome(whole.folder)
    assert not command("export", whole.folder, tmp_path / "merged", "--step", 2)
    assert not command("export", whole.folder, tmp_path / "adapter", "--step", 2, "--adapter")
    final, merged = (AutoModelForCausalLM.from_pretrained(each) for each in (whole.model, tmp_path / "merged"))
    assert torch.equal(merged.lm_head.weight, final.lm_head.weight)
    ids, adapted = torch.tensor([[BOS, EOT, 40]]), peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert ModelFiles.open(str(tmp_path / "merged")).tokenizer.chat_template == GIVEN


def test_ranks_and_engines_are_given_the_same_new_row(tmp_path):
    base = save_base(tmp_path / "base")
    config = config_of(base, tmp_path, method="sft", lora={"rank": 2}, chat={"template": GIVEN})
    files, handed = open_files(config), {}
    head, stored = files.load_network(CPU).lm_head.weight, AutoModelForCausalLM.from_pretrained(base).lm_head.weight
    assert (head != stored).any(1).nonzero().flatten().tolist() == [EOT]
    open_files(config).divert_weights(handed.__setitem__)
    assert torch.equal(handed["model.embed_tokens.weight"], head)
    engine = config.model_copy(update={"sampler": config.sampler.model_copy(update={"kind": "vllm"})})
    weight_store = samplers_of(engine, files).open_weight_store(tmp_path / "shelf")
    weight_store.put(load_policy(files, config).weights(), 0)
    assert torch.equal(Stored(weight_store.base)["model.embed_tokens.weight"], head)


def test_a_row_is_replaced_only_where_stopping_could_not_be_learnt(model, tmp_path):
    def replaced(model, learns=True, **settings):
        return list(open_files(config_of(model, tmp_path, chat={"template": GIVEN}, **settings), learns).new_rows)

    base, lora = save_base(tmp_path / "base"), {"rank": 2}
    assert replaced(base, method="sft") == [EOT]
    assert replaced(base, learns=False, method="sft") == replaced(model, method="sft", lora=lora) == []
    assert replaced(base, lora=lora) == []  # In RL it can stop with <|end|>.
    assert list(replace(ModelFiles.open(base), must_learn=(frozenset({EOT, VOCABULARY}),)).new_rows) == [EOT]


def test_the_end_of_a_turn_stops_sampling(tmp_path):
    network = tiny_network("phi")
    network.lm_head.bias.data[EOT] = 99
    network.save_pretrained(tmp_path / "base")
    tiny_tokenizer(None).save_pretrained(tmp_path / "base")
    rl = {
        "method": "grpo",
        "tasks": ["a"],
        "reward": "tests.support.runs:varied",
        "rollout": {"groups": 1, "max_tokens": 4},
    }
    run = burnish.train(**sft(str(tmp_path / "base"), tmp_path / "run", **rl))
    assert {tuple(episode.calls[0].sampled_ids) for episode in run.episodes(1)} == {(EOT,)}


def test_a_run_of_the_first_format_keeps_its_prompts_its_stop_tokens_and_its_fingerprint(tmp_path):
    base = Path(shutil.copytree(save_tiny_model(tmp_path / "model"), tmp_path / "base"))
    (base / "generation_config.json").unlink()
    chat = burnish.ChatSettings(template_kwargs={"chat_template": "{{ mood }}" + GIVEN, "mood": "!", "unused": 1})
    files = ModelFiles.open(str(base), template=chat.given_template, first_format=True)
    assert open_renderer(files, chat).render(ASKED) == "!USER: Tree?<|eot|>ASSISTANT: "
    began_with = sorted(files.tokenizer.get_vocab().items()), TEMPLATE, [END]
    assert files.fingerprint() == hashlib.sha256(repr(began_with).encode()).hexdigest()
