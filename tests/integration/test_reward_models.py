"""A trained reward model gives one score in training, as a reward, and in plain transformers and peft."""

import asyncio
from datetime import date

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import burnish
from burnish import BurnishError, rewards
from burnish.data.columns import Shaper
from tests.support.conversations import said, user
from tests.support.runs import command
from tests.support.supervised import ROWS, small
from tests.support.tiny import TEMPLATE, save_tiny_model, tiny_network, tiny_tokenizer

PAIRS, SIDES = ROWS["dpo"], ("chosen", "rejected")


def train(model, out, rows=PAIRS, **changes):
    return burnish.train(
        **small(model, "reward_model", out, tasks=rows, eval={"tasks": rows, "every": 1}, **{"steps": 2} | changes)
    )


def scores_in_training(run, step=2):
    return [each.logs[f"score/{side}"] for each in run.episodes(step, evaluation=True) for side in SIDES]


def scores_as_a_reward(reward, rows=PAIRS):
    shape, replies = (
        Shaper(burnish.DataSettings(), needs_prompt=True),
        ((row, row[side]) for row in rows for side in SIDES),
    )
    return [
        asyncio.run(reward(text if isinstance(text, str) else text[0]["content"], shape(row))) for row, text in replies
    ]


def scores_by(network, folder):
    """Return the scores that a stock classifier gives the pairs, as one padded batch."""
    talks = [row["prompt"] + row[side] for row in PAIRS for side in SIDES]
    batch = AutoTokenizer.from_pretrained(folder).apply_chat_template(talks, padding=True, return_tensors="pt")
    return network(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, 0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rank"), [("llama", None), ("llama", 2), ("qwen3_moe", 2), ("gpt2", None), ("qwen3_next", None)]
)
def test_training_the_reward_and_every_export_give_the_same_scores(family, rank, tmp_path):
    template = TEMPLATE.replace("<|end|>", "<|end|>\n\n") if rank else TEMPLATE  # which ends in the padding token
    model = save_tiny_model(tmp_path / "model", family, template)
    run = train(model, tmp_path / "run", lora={"rank": rank}, checkpoint={"every": 1})
    expected = pytest.approx(scores_in_training(run), abs=2e-4)
    assert scores_in_training(run, 0) != expected
    assert scores_as_a_reward(rewards.reward_model(model=run)) == expected
    assert command("export", run.folder, tmp_path / "last") == 0
    network, report = AutoModelForSequenceClassification.from_pretrained(tmp_path / "last", output_loading_info=True)
    assert not any(report.values())
    assert scores_by(network, tmp_path / "last") == expected
    assert command("export", run.folder, tmp_path / "first", "--step", 1) == 0
    earlier = scores_as_a_reward(rewards.reward_model(model=tmp_path / "first"))
    assert earlier == pytest.approx(scores_in_training(run, 1), abs=2e-4)
    if rank and family == "llama":
        assert command("export", run.folder, tmp_path / "adapter", "--adapter") == 0
        base = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
        assert scores_by(PeftModel.from_pretrained(base, tmp_path / "adapter"), model) == expected


TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"type": "object"}}}]
AWKWARD = [
    {"prompt": "say <|end|>", "chosen": "a<|user|>b", "rejected": "<think>hm</think> no"},
    {"prompt": [user("go"), said("It is")], "chosen": " so", "rejected": " not"},
    {"prompt": "call", "system": "Be brief.", "tools": TOOLS, "chosen": "yes", "rejected": "no"},
    {"prompt": "greet", "chat_template_kwargs": {"greeting": "hi"}, "chosen": "yes", "rejected": "no"},
]


@pytest.mark.parametrize("rank", [None, 2])
def test_the_reward_reads_special_tokens_reasoning_tools_and_the_date_as_training_did(rank, tmp_path):
    template = "{{ greeting }}{{ strftime_now('%Y') }}" + TEMPLATE
    model = save_tiny_model(tmp_path / "model", template=template, max_position_embeddings=1024)
    run = train(model, tmp_path / "run", AWKWARD, began=date(1999, 1, 1), lora={"rank": rank})
    sampled = [row | {side: f"It is{row[side]}" for side in SIDES if row is AWKWARD[1]} for row in AWKWARD]
    given = scores_as_a_reward(rewards.reward_model(model=run), sampled)
    assert given == pytest.approx(scores_in_training(run), abs=1e-4)
    assert tiny_tokenizer().decode(run.episodes(2, evaluation=True)[0].calls[1].context_ids).startswith("1999<s>")


def test_a_base_model_with_no_template_and_no_padding_in_its_config_becomes_a_reward_model(tmp_path):
    rows = [{"prompt": "he", "chosen": "llo", "rejected": " is"}]
    run = train(save_tiny_model(tmp_path / "model", template=None, pad_token_id=None), tmp_path / "run", rows)
    assert scores_as_a_reward(rewards.reward_model(model=run), rows) == pytest.approx(scores_in_training(run), abs=1e-4)
    assert AutoModelForSequenceClassification.from_pretrained(run.model).config.pad_token_id == 1


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 2])
def test_a_run_is_a_reward_at_once_and_can_train_on_but_is_no_policy(rank, model, settings, tmp_path):
    run = train(model, tmp_path / "scorer", lora={"rank": rank})
    reward = {"name": "reward_model", "model": run}
    episodes = burnish.train(**settings | {"reward": reward, "steps": 1}).episodes(1)
    again = [asyncio.run(rewards.reward_model(each.reply, each.task, model=str(run.folder))) for each in episodes]
    assert [each.reward for each in episodes] == pytest.approx(again)
    assert len(set(again)) > 1
    for attempt in (
        lambda: burnish.train(**settings | {"model": run, "out": tmp_path / "policy"}),
        lambda: burnish.train(**small(run, "dpo", tmp_path / "policy")),
        lambda: burnish.evaluate(run, reward="math", tasks=settings["tasks"]),
        lambda: burnish.Trainer(run),
    ):
        with pytest.raises(BurnishError, match="is a reward model, which scores replies and cannot write them"):
            attempt()
    further = train(run, tmp_path / "further", lora={"rank": rank})
    assert scores_in_training(further, 0) == pytest.approx(scores_in_training(run), abs=1e-4)
    assert scores_as_a_reward(rewards.reward_model(model=further)) == pytest.approx(
        scores_in_training(further), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("first", "rank"), [("sft", 2), ("sft", 3), ("reward_model", 3), ("reward_model", None)])
def test_a_reward_model_starts_from_an_adapter_that_goes_on_or_is_merged(first, rank, model, tmp_path):
    start = burnish.train(**small(model, first, tmp_path / "start", lora={"rank": 2}))
    run = train(start, tmp_path / "run", lora={"rank": rank or "none"})
    from_merged = train(start.model, tmp_path / "other", lora={"rank": 2})
    assert scores_in_training(run, 0) == pytest.approx(scores_in_training(from_merged, 0), abs=2e-4)
    for each in (run, from_merged):
        expected = pytest.approx(scores_in_training(each), abs=2e-4)
        assert scores_as_a_reward(rewards.reward_model(model=each)) == expected
        assert scores_by(AutoModelForSequenceClassification.from_pretrained(each.model), each.model) == expected


def test_a_run_that_was_extended_is_loaded_again(model, tmp_path):
    reward = rewards.reward_model(model=train(model, tmp_path / "run", steps=1))
    reward.prepare()
    run = train(model, tmp_path / "run", resume=True)
    reward.prepare()
    assert scores_as_a_reward(reward) == pytest.approx(scores_in_training(run), abs=1e-4)


def test_a_side_that_is_cut_is_scored_at_its_last_token(model, tmp_path):
    rows = [{"prompt": "p", "chosen": "a" * 20, "rejected": "b"}]
    run = train(model, tmp_path / "run", rows, rollout={"groups": 1, "max_episode_tokens": 8})
    ids = torch.tensor([tiny_tokenizer().encode("<|user|>p<|end|><|assistant|>aaa")])
    expected = AutoModelForSequenceClassification.from_pretrained(run.model)(ids).logits.item()
    assert (scores_in_training(run)[0], run.metrics()[0]["truncated_tokens"]) == (pytest.approx(expected, abs=1e-4), 18)


def test_what_cannot_be_a_reward_model_is_refused(model, tmp_path):
    with pytest.raises(BurnishError, match="no sequence classifier"):
        train(save_tiny_model(tmp_path / "lfm2", "lfm2"), tmp_path / "run")
    AutoModelForSequenceClassification.from_config(tiny_network(num_labels=3).config).save_pretrained(
        tmp_path / "three"
    )
    tiny_tokenizer().save_pretrained(tmp_path / "three")
    with pytest.raises(BurnishError, match="does not end in one score"):
        train(tmp_path / "three", tmp_path / "run")
    with pytest.raises(BurnishError, match="its scores would be random"):
        burnish.evaluate(model=model, method="reward_model", tasks=PAIRS, quiet=True)
    calling = said("", tool_calls=[{"function": {"name": "f", "arguments": {}}}])
    with pytest.raises(BurnishError, match="one that calls no tool"):
        train(model, tmp_path / "run", [{"prompt": "p", "chosen": [calling], "rejected": "b"}])
