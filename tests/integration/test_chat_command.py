"""`burnish chat` gives the replies that transformers gives to the same conversation."""

import io
import json
import shutil
import textwrap

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish.chat.messages import Reply
from burnish.cli import chat as chat_command
from burnish.samplers.embedded import EmbeddedSampler
from tests.support.runs import command, small_run, train_until
from tests.support.tiny import TEMPLATE, save_tiny_model, tiny_tokenizer

GREEDY = ("--rollout.temperature", 0, "--rollout.max-tokens", 6, "--precision", "fp32")
GIVEN = TEMPLATE.replace("{{ m['content'] }}", ":{{ m['content'] }}")


@pytest.fixture
def talk(monkeypatch, capsys):
    """Return a function that pipes text to the command. It gives the output, and the calls to the sampler."""
    calls, sample = [], EmbeddedSampler.sample

    async def recorded(self, request):
        calls.append(call := await sample(self, request))
        return call

    def talk(text, *words, status=0):
        capsys.readouterr()
        calls.clear()
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        assert command("chat", *words, *GREEDY) == status
        return capsys.readouterr(), calls

    monkeypatch.setattr(EmbeddedSampler, "sample", recorded)
    return talk


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    own = {"data": {"system": "Be brief.", "template": "Q: {prompt}"}, "chat": {"template": GIVEN}, "eval": {}}
    settings = small_run(model, steps=2, lora={"rank": 2}, optim={"lr": 0.3}, **own)
    return burnish.train(**settings, out=tmp_path_factory.mktemp("run"))


def prompt_of(call):
    return tiny_tokenizer().decode(call.context_ids)


def greedy(folder, call):
    ids = torch.tensor([call.context_ids])
    network = AutoModelForCausalLM.from_pretrained(folder)
    made = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False)
    return made[0, ids.shape[1] :].tolist()


def shown(call):
    return chat_command._harmless(tiny_tokenizer().decode(call.sampled_ids, skip_special_tokens=True))


def test_a_run_is_prompted_as_in_training_over_several_turns(run, talk):
    printed, calls = talk("one\n\ntwo\\\nlines\n/new\nthree", run.folder)
    opening = "<s><|system|>:Be brief.<|end|><|user|>:Q: "
    first, second, third = map(prompt_of, calls)
    assert (first, third) == (f"{opening}one<|end|><|assistant|>", f"{opening}three<|end|><|assistant|>")
    assert second.startswith(first) and second.endswith("<|end|><|user|>:Q: two\nlines<|end|><|assistant|>")
    assert AutoTokenizer.from_pretrained(run.model).decode(calls[0].sampled_ids, skip_special_tokens=True) in second
    assert [call.sampled_ids for call in calls] == [greedy(run.model, call) for call in calls]
    assert printed.out == "".join(f"{shown(call)}\n" for call in calls)
    assert "System prompt: Be brief." in printed.err and "cut off after 6 tokens" in printed.err


def test_the_starting_model_answers_the_same_prompt_beside_it(model, run, talk):
    printed, (trained, start) = talk("one\n", run.folder, "--compare")
    assert trained.context_ids == start.context_ids
    assert greedy(run.model, trained) == trained.sampled_ids != start.sampled_ids == greedy(model, start)
    texts = [textwrap.indent(shown(call), "  ") for call in (trained, start)]
    assert printed.out == f"trained:\n{texts[0]}\nstarting model:\n{texts[1]}\n"


def test_flags_replace_the_runs_prompting(run, talk):
    _, (call,) = talk("one\n", run.folder, "--data.system", "none", "--data.template", "{question}?")
    assert prompt_of(call) == "<s><|user|>:one?<|end|><|assistant|>"


def test_an_unfinished_run_talks_from_its_checkpoint_with_the_system_prompt_of_its_rows(tmp_path, talk):
    base, out = save_tiny_model(tmp_path / "base"), tmp_path / "run"
    tasks = [{"prompt": f"task {number}", "system": "Rhyme."} for number in range(3)]
    train_until(1, **small_run(base, tasks=tasks, eval={}), out=out)
    printed, (call,) = talk("one\n", out)
    assert prompt_of(call).startswith("<s><|system|>Rhyme.<|end|>") and "checkpoint of step 1" in printed.err
    save_tiny_model(base, seed=1)
    assert "not its starting model" in talk("one\n", out, "--compare", status=2)[0].err


def test_a_full_context_is_reported_and_the_chat_can_start_again(model, talk):
    printed, calls = talk(f"one\n{'x' * 300}\n/new\ntwo\n", model)
    assert list(map(prompt_of, calls)) == [f"<s><|user|>{text}<|end|><|assistant|>" for text in ("one", "two")]
    assert "fills the model's context" in printed.err


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("labels", [[""], ["trained", "starting model"]])
def test_a_reply_cannot_drive_the_terminal(monkeypatch, capsys, terminal, labels):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "dumb")  # so that the table has no styles of its own
    chat_command._show(dict.fromkeys(labels, Reply("\x1b]0;a\x07\x9b2J\r\u202e\n[red]é\n\tb")))
    out = capsys.readouterr().out
    assert out.count("\\x1b]0;a\\x07\\x9b2J\\r\\u202e") == out.count("[red]é") == len(labels)
    assert all(char.isprintable() or char in "\n\t" for char in out)


def test_what_cannot_chat_is_refused(model, run, tmp_path, talk):
    config = shutil.copytree(model, tmp_path / "scorer") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"architectures": ["LlamaForSequenceClassification"]})
    )
    for words, message in [
        ([], "Name one model"),
        ([model, "--compare"], "is not a run"),
        ([run.folder, "--optim.lr", 1], "--optim.lr has no effect on a chat"),
        ([tmp_path / "scorer"], "reward model"),
    ]:
        assert message in talk("one\n", *words, status=2)[0].err
