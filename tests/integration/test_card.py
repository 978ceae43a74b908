"""The model card of an export says how its very weights were made, and gives away nothing private."""

import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import burnish
from burnish.config.layers import keyword_layer
from burnish.config.validate import validate
from burnish.language.card import WITHHELD, Learnt, trainer_card
from burnish.language.config import TrainerConfig
from tests.support.runs import command, small_run, varied


def keyed(reply, task, key, pin):
    return varied(reply, task)


def card_of(run, destination, *flags):
    assert command("export", run.folder, destination, *flags) == 0
    return (destination / "README.md").read_text()


def card_for(model="owner/base", **settings):
    config = validate(TrainerConfig, keyword_layer({"model": model, **settings}))
    return trainer_card(config, 1, "model", Learnt())


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "sums.jsonl").write_text("".join(json.dumps({"prompt": f"task {n}"}) + "\n" for n in range(3)))
    reward = {"name": f"{__file__}:keyed", "key": "open sesame", "pin": 987654}
    settings = small_run(model, steps=2, tasks=folder / "sums.jsonl", reward=reward, data={"system": "Be brief."})
    return burnish.train(**settings, out=folder / "run", lora={"rank": 2}, checkpoint={"every": 1})


@pytest.mark.parametrize(("step", "flags", "library"), [(1, [], "transformers"), (2, ["--adapter"], "peft")])
def test_a_card_has_the_method_data_settings_and_scores_of_its_step(model, run, tmp_path, step, flags, library):
    card = card_of(run, tmp_path / "m", "--step", step, *flags)
    assert ModelCard(card).data.to_dict() == {"library_name": library, "tags": ["burnish", "grpo"]}
    expected = [
        f"`grpo` for {step} step",
        "- `tasks`: `sums.jsonl`",
        "- `eval.tasks`: given in Python",
        "\nBe brief.\n",
    ]
    expected += ["- `reward`: `keyed`\n", "- `optim.lr`: `0.01`", "- `lora.rank`: `2`", "- `rollout.group_size`: `3`"]
    expected.append(f"mean reward of {run.metrics()[step - 1]['reward']:.3f}")
    assert [text for text in expected if text not in card] == []
    scores = [(str(row["step"]), f"{row['reward']:.3f}") for row in run.evals()[: step + 1]]
    assert re.findall(r"(?m)^\| (\d+) \| ([\d.]+)", card) == scores
    assert ("merged in" in card) == (not flags)
    for private in ("open sesame", "987654", "<private", str(run.folder.parent), model, __file__):
        assert private not in card
    assert not re.search(r"[\s`]/\w", card)


def test_a_later_change_is_not_passed_off_as_that_of_an_earlier_step(run, tmp_path):
    out = shutil.copytree(run.folder, tmp_path / "run")
    later = burnish.train(out=out, resume=True, steps=4, optim={"lr": 3e-3}, eval={"every": 0}, checkpoint={"keep": 4})
    before, after = (card_of(later, tmp_path / str(step), "--step", step) for step in (2, 3))
    assert "0.003" not in before and "at step 3" not in before
    assert "- `optim.lr`: `0.003`" in after and re.search(r"`optim.lr` changed.* at step 3", after)
    assert "of step 3, were not evaluated" in after and "were not evaluated" not in before


def test_a_change_that_recorded_its_values_gives_each_step_its_own(run, tmp_path):
    copy = burnish.Run(shutil.copytree(run.folder, tmp_path / "run"))
    file, changes = copy.folder / "run.json", [{"step": 2, "setting": "optim.lr", "was": 0.5, "now": 0.01}]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"changes": changes}))
    first, second = (card_of(copy, tmp_path / str(step), "--step", step) for step in (1, 2))
    assert "- `optim.lr`: `0.5`" in first and "changed" not in first
    assert "- `optim.lr`: `0.01`" in second and "`optim.lr` changed from `0.5` at step 2." in second


@pytest.mark.slow
def test_each_step_is_credited_to_the_method_that_took_it(run, tmp_path):
    flags = ["--steps", 3, "--method", "rloo", "--checkpoint.keep", 4]
    assert command("branch", run.folder, tmp_path / "run", "--step", 1, *flags) == 0
    later = burnish.train(out=tmp_path / "run", resume=True, steps=4, method="grpo")
    first, both = "`grpo` for 1 step", ["grpo", "rloo"]
    for step, sentence, tags in [
        (1, first, ["grpo"]),
        (2, f"{first}, and then by `rloo` for 1 step", both),
        (4, f"{first}, and then by `rloo` for 2 steps, and then by {first}", both),
    ]:
        card = card_of(later, tmp_path / str(step), "--step", step, "--adapter")
        assert f"It was trained by {sentence}.\n" in card and ModelCard(card).data.tags == ["burnish", *tags]
        assert ("rloo" in card, "The method changed later" in card) == (step > 1, step < 4)


def test_a_trainers_card_names_what_it_learnt_by_even_after_a_load(model, tmp_path):
    rows = [{"prompt": "a", "completion": "b"}]
    with burnish.Trainer(model, precision="fp32", quiet=True) as trainer:
        loss = trainer.forward_backward(rows)["loss"]
        trainer.optim_step()
        trainer.save(tmp_path / "saved")
        trainer.forward_backward([{"prompt": "a", "chosen": "b", "rejected": "c"}])
        waiting = (trainer.export(tmp_path / "waiting") / "README.md").read_text()
        trainer.optim_step()
        assert "by `sft` and `dpo`." in (trainer.export(tmp_path / "both") / "README.md").read_text()
        trainer.load(tmp_path / "saved")
        assert (trainer.export(tmp_path / "loaded") / "README.md").read_text() == waiting
    assert "for 1 step in its author's own loop, by `sft`." in waiting and f"mean loss of {loss:.3f}" in waiting
    assert "grpo" not in waiting and str(tmp_path.parent) not in waiting


def test_what_came_from_the_hub_is_named_for_it():
    card = card_for("Qwen/Qwen3-0.6B@main", tasks="openai/gsm8k:main@train", reward="math")
    about = ModelCard(card).data
    assert (about.base_model, about.datasets) == ("Qwen/Qwen3-0.6B", ["openai/gsm8k"])
    assert "`openai/gsm8k:main@train` on the Hugging Face hub" in card


JUDGE = {"name": "judge", "url": "https://me:hunter2@judge.example/v1", "api_key": "hunter2", "model": "m"}


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": JUDGE},
        {"reward": JUDGE, "data": {"system": "Say hunter2."}},
        {"reward": {"name": keyed, "key": ["hunter2"], "pin": 1}, "rollout": {"stop": ["hunter2"]}},
        {"domains": {"a": {"tasks": "https://me:hunter2@data.example/a.jsonl", "reward": JUDGE}}},
        {"tasks": "https://data.example/a.jsonl?key=hunter2"},
        {"tasks": ["/home/hunter2/a.jsonl", "/home/hunter2/b.jsonl"], "teacher": "/home/hunter2/teacher"},
        {"tasks": [{"prompt": "hunter2"}]},
        {"loss": {"objective": "/home/hunter2/loss.py:mine", "args": {"key": "hunter2"}}},
        {"model": "/home/hunter2/runs/sft/model"},
        {"data": {"system": "Read /home/hunter2/notes."}},
        {"data": {"system": "Use postgres://me:hunter2@db."}},
        {"data": {"template": "{prompt} The password is hunter2."}},
        {"data": {"system": "Say from-the-hunter2-variable."}},
        {"chat": {"template_kwargs": {"notes": "a\n/home/hunter2/notes"}}},
    ],
)
def test_nothing_private_is_in_a_card(settings, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-hunter2-variable")
    assert "hunter2" not in card_for(**settings)


def test_an_ordinary_prompt_is_shown():
    system = "Reason in <think></think>, and/or answer 1/2 in <answer></answer> or \\boxed{}. /no_think"
    card = card_for(data={"system": system})
    assert system in card and WITHHELD not in card


def test_a_users_text_stays_text():
    text = "a`\n```\n---\n# b <img src=x> ![c](d) | **e** \x1b[2J\n````"
    own = {"data": {"system": text, "columns": {text: "a"}}, "rollout": {"stop": [text]}, "reward_weights": {text: 2}}
    card = card_for(f"/models/{text}", tasks=f"/data/{text}.csv", **own)
    page = MarkdownIt().enable("table").render(ModelCard(card).text)
    assert set(re.findall(r"<(\w+)", page)) == {"h1", "h2", "p", "ul", "li", "code", "pre"}
    assert (page.count("<h1>"), page.count("&lt;img src=x&gt;"), "\x1b" in card) == (1, 6, False)
