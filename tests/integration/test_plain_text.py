"""SFT on rows of plain text: which tokens are trained, TRL's loss, held-out texts and resuming."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish import BurnishError
from tests.support.runs import command, outcome, train_until
from tests.support.supervised import WORDS, small, tokenizer_of
from tests.support.tiny import save_tiny_model
from tests.support.trainers import quick

TEXTS = [{"text": f"It was {word}.", "url": "somewhere"} for word in WORDS[:-1]]
TEXTS.append({"text": "<|user|>hello<|end|><|assistant|>yes<|end|>", "url": "a formatted conversation"})


def trained_texts(run, model):
    decode = tokenizer_of(model).decode
    return {(decode(call.context_ids), decode(call.sampled_ids)) for each in run.episodes(1) for call in each.calls}


@pytest.mark.slow
def test_the_loss_equals_trls_in_a_run_under_any_split_and_in_a_trainer(model, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(output_dir=str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    parts = {"train_dataset": Dataset.from_list(TEXTS), "processing_class": AutoTokenizer.from_pretrained(model)}
    theirs = SFTTrainer(AutoModelForCausalLM.from_pretrained(model), args=arguments, **parts)
    expected = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset))).item()
    settings = small(model, "sft", tmp_path / "run", tasks=TEXTS, eval={"tasks": TEXTS}, learner={"token_budget": 1})
    run = burnish.train(**settings)
    with burnish.Trainer(model, **quick()) as trainer:
        whole = trainer.forward_backward(next(trainer.batches(TEXTS, method="sft", groups=6))) | trainer.optim_step()
    assert [run.metrics()[0]["loss"], run.evals()[0]["loss"], whole["loss"]] == pytest.approx([expected] * 3, rel=1e-5)
    assert run.metrics()[0]["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)


def test_a_text_gets_one_start_and_one_end_and_needs_no_template(tmp_path):
    model = save_tiny_model(tmp_path / "model", template=None)
    (file := tmp_path / "texts.csv").write_text(f"id,Text\n1,one\n2,<s>two<|eot|>\n3,\n4,{'x' * 20}\n")
    rollout = {"groups": 3, "max_episode_tokens": 8}
    run = burnish.train(**small(model, "sft", tmp_path / "run", tasks=str(file), rollout=rollout))
    assert trained_texts(run, model) == {("<s>", "one<|end|>"), ("<s>", "two<|eot|>"), ("<s>", "x" * 7)}
    assert run.metrics()[0]["truncated_tokens"] == 14


def test_a_row_with_a_reply_is_plain_text_only_if_the_column_is_named(model, tmp_path):
    rows, one = [{"instruction": "a", "output": "b", "text": "both", "content": "other"}], {"groups": 1}
    for columns, expected in [({}, "b"), ({"text": "text"}, "both"), ({"text": "content"}, "other")]:
        settings = small(model, "sft", tmp_path / expected, tasks=rows, rollout=one, data={"columns": columns})
        assert [reply for _, reply in trained_texts(burnish.train(**settings), model)] == [f"{expected}<|end|>"]


@pytest.mark.parametrize(
    ("row", "data", "cause"),
    [
        ({"text": "x" * 300}, {}, "the text is longer than the model's context"),
        ({"text": ["a"]}, {}, "Make it a string"),
        ({"text": "a", "image": "cat.png"}, {}, "no place for its images"),
        ({"text": "a", "label": 0}, {}, "may be a class"),
        ({"text": "a"}, {"system": "Be brief.", "columns": {"text": "text"}}, "no prompt for data.system"),
    ],
)
def test_what_plain_text_cannot_honour_is_refused(row, data, cause, model, tmp_path):
    with pytest.raises(BurnishError, match=cause):
        burnish.train(**small(model, "sft", tmp_path / "run", tasks=[row], data=data))


@pytest.mark.slow
def test_a_held_out_text_is_never_trained_on_and_a_run_resumes_exactly(model, tmp_path):
    changes = {"tasks": TEXTS * 2, "rollout": {"groups": 4}, "eval": {"hold_out": 2}, "lora": {"rank": 2}}
    whole = burnish.train(**small(model, "sft", tmp_path / "whole", **changes))
    held = {each.reply for each in whole.episodes(0, evaluation=True)}
    trained = {each.reply for step in (1, 2) for each in whole.episodes(step)}
    assert (len(held), len(trained), held | trained) == (2, 4, {row["text"] for row in TEXTS})
    train_until(1, **small(model, "sft", tmp_path / "broken", **changes))
    assert command("resume", tmp_path / "broken") == 0
    assert outcome(tmp_path / "broken") == outcome(whole.folder)


def test_the_lines_of_a_text_file_are_learnt_once_the_user_says_that_they_are_no_prompts(model, tmp_path):
    (file := tmp_path / "book.txt").write_text("one\n\ntwo\n")
    settings = small(model, "sft", tmp_path / "run", tasks=str(file), rollout={"groups": 2})
    with pytest.raises(BurnishError, match=r'set data\.columns\.text = "text"'):
        burnish.train(**settings)
    run = burnish.train(**settings, data={"columns": {"text": "text"}})
    assert trained_texts(run, model) == {("<s>", "one<|end|>"), ("<s>", "two<|end|>")}
