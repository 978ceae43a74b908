"""`burnish check`, and a dry run."""

import re
import sys
from pathlib import Path

import pytest

import burnish
from tests.support.runs import command, small_run
from tests.support.tiny import TEMPLATE, save_tiny_model, tiny_network

FORGETFUL = (
    "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | trim }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def checked(capsys, folder, *flags, **model):
    name = save_tiny_model(folder, **model)
    Path(name, "model.safetensors").unlink()  # it reads no weights
    assert command("check", name, *flags) == 0
    return capsys.readouterr().out


def costs(text, mode):
    line = re.search(rf"{mode} +([\d,]+) tokens computed, ([\d,]+) in the longest", text)
    return [int(number.replace(",", "")) for number in line.groups()]


def test_a_plain_model(tmp_path, capsys):
    text = checked(capsys, tmp_path, "--precision", "fp32")
    assert f"llama, {tiny_network().num_parameters():,} parameters" in text
    for words in ("fast: ", "<|end|> (1), <|eot|> (2)", "'<s><|user|>QUESTION<|end|><|assistant|>'", "drops nothing"):
        assert words in text
    whole = 1 + 8 * (199 + 299 + 4)  # a token for each byte, and four to a turn
    assert costs(text, "template") == costs(text, "keep") == costs(text, "strict") == [whole - 1, whole]
    assert "Training every weight: 0.3 GB" in text and "LoRA of rank 16" in text


def test_with_no_extras_nothing_is_refused_that_was_not_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    text = checked(capsys, tmp_path / "plain")
    assert "Training every weight" in text and "needs the extra lora" in text and "Refused" not in text
    assert "Refused: lora.rank needs peft" in checked(capsys, tmp_path / "asked", "--lora.rank", "4")


def test_a_hybrid_whose_template_forgets(tmp_path, capsys):
    text = checked(capsys, tmp_path, family="lfm2", template=FORGETFUL)
    assert "general: " in text and "stops the run" in text and "7 branches, as a reply's reasoning was dropped" in text
    assert "drops the reasoning of earlier turns, and the white space around a reply, and a system message" in text
    (computed, longest), (kept, kept_longest) = costs(text, "template"), costs(text, "keep")
    assert computed > kept and longest < kept_longest / 2


@pytest.mark.parametrize(
    ("template", "words"),
    [(None, "a prompt is plain text"), (TEMPLATE.replace("<|end|>", "\n"), "which has none of them")],
)
def test_what_would_keep_a_reply_from_ending_is_named(template, words, tmp_path, capsys):
    assert words in checked(capsys, tmp_path, template=template)


def test_a_dry_run_shows_the_first_step_of_the_real_one_and_keeps_nothing(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = small_run(model, steps=1000, tasks=["red \x1b[31m", "two\nlines"], out="run", eval={})
    metrics = burnish.dry_run(**settings)
    text = capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    (real,) = (run := burnish.train(**settings, on_step=lambda _: True)).metrics()
    assert all(metrics[name] == real[name] for name in ("reward", "loss", "grad_norm", "sampled_tokens"))
    assert "    | <s><|user|>two\n    | lines<|end|><|assistant|>\n" in text
    assert "red \\x1b[31m" in text and "\x1b" not in text
    assert f"reward {max(episode.reward for episode in run.episodes(1)):.3g}," in text
    assert re.search(r"Expected: [\d:]+ for 1000 steps", text) and re.search(r"Memory: \d+\.\d GB", text)
    assert "taught nothing" not in text


def test_a_dry_run_that_teaches_nothing_says_why_and_shows_the_answers(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    burnish.dry_run(**small_run(model, tasks=[{"prompt": "Norway", "answer": "Oslo "}], reward="exact", eval={}))
    text = capsys.readouterr().out
    assert "Task 0 (its answer is 'Oslo '): reward 0" in text and "It taught nothing: the reward is constant" in text


@pytest.mark.parametrize("words", [["cartpole"], ["--method", "sft", "--tasks", "rows.jsonl", "--model"]])
def test_other_runs_have_a_dry_run_too(words, model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text('{"prompt": "hi", "completion": "hello"}\n')
    assert command("train", "--dry-run", *words, *[model] * (len(words) > 1)) == 0
    assert ("    | hello<|end|>" if words[1:] else "Expected: ") in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]
