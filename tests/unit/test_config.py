"""Keywords, TOML and flags fill one config, and every setting in it does something."""

import tomllib
from pathlib import Path

import pydantic
import pytest

import burnish
from burnish.cli.flags import parse_flags
from burnish.cli.main import main
from burnish.config.layers import keyword_layer, merge, read_layer
from burnish.config.stored import to_toml
from burnish.core.errors import BurnishError
from burnish.kinds import validate
from burnish.language.config import LanguageConfig

BASE = {"model": "org/name", "tasks": "tasks.jsonl", "reward": "grading:correct"}
KEYWORDS = BASE | {
    "steps": 1000,
    "reward_weights": {"half-way": 0.5},
    "rollout": {"max_tokens": 64, "stop": ["é", "[END]"]},
    "optim": {"lr": 2e-5, "betas": (0.8, 0.9), "max_grad_norm": None},
    "learner": {"recompute": True},
    "chat": {"template_kwargs": {"enable_thinking": False, "style": "brief"}},
}
TOML = """\
model = "org/name"
tasks = "tasks.jsonl"
reward = "grading:correct"
steps = 1_000
reward_weights = { half-way = 0.5 }
learner.recompute = true
[rollout]
max_tokens = 64  # for each reply
stop = ["é", "[END]"]
[optim]
lr = 2e-5
betas = [0.8, 0.9]
max_grad_norm = "none"
[chat.template_kwargs]
enable_thinking = false
style = "brief"
"""
FLAGS = (
    "--model org/name --tasks=tasks.jsonl --reward grading:correct --steps 1000 --reward-weights.half-way 0.5 "
    "--rollout.max-tokens 64 --rollout.stop é --rollout.stop [END] --optim.lr 2e-5 --optim.betas 0.8,0.9 "
    "--optim.max_grad_norm none --learner.recompute --chat.template-kwargs.enable_thinking False "
    "--chat.template-kwargs.style brief"
)


def from_flags(flags, below=BASE):
    return validate(merge(below, parse_flags(flags.split())[1]))


def test_keywords_typed_sections_and_flags_fill_the_same_config():
    config = validate(keyword_layer(KEYWORDS))
    typed = {name: type(getattr(config, name))(**KEYWORDS[name]) for name in ("rollout", "optim", "learner", "chat")}
    assert config == validate(keyword_layer(KEYWORDS | typed)) == from_flags(FLAGS, below={})
    assert (config.rollout.max_tokens, config.rollout.groups, config.optim.max_grad_norm) == (64, 8, None)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.rollout.groups = 1


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_toml_fills_the_same_config_however_it_was_saved(encoding, ending, tmp_path):
    (tmp_path / "my run.TOML").write_text(TOML, encoding=encoding, newline=ending)
    assert validate(read_layer(tmp_path / "my run.TOML")) == validate(keyword_layer(KEYWORDS))


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--seed -3", "seed", -3),
        ("--steps 1 --steps 2", "steps", 2),
        ("--quiet arithmetic", "quiet", True),
        ("--quiet no", "quiet", False),
        ("--quiet=false", "quiet", False),
        ("--out none", "out", None),
        ("--optim.betas [0.5,0.6]", "optim.betas", (0.5, 0.6)),
        ("--optim.betas (0.5,0.6)", "optim.betas", (0.5, 0.6)),
        ("--rollout.stop a,b", "rollout.stop", ("a,b",)),
        ("--rollout.stop=--", "rollout.stop", ("--",)),
        ('--rollout.stop ["\\n","b"]', "rollout.stop", ("\n", "b")),
        ("--rollout.stop a --rollout.stop none", "rollout.stop", ()),
        ('--reward-weights {"a":2} --reward-weights.b 0', "reward_weights", {"a": 2, "b": 0}),
    ],
)
def test_ways_to_write_a_flag(flags, name, value):
    found = from_flags(flags)
    for part in name.split("."):
        found = getattr(found, part)
    assert found == value


def test_every_setting_has_a_description():
    assert [name for name, field in LanguageConfig.leaves() if not field.description] == []


@pytest.mark.parametrize(
    "settings", [BASE, KEYWORDS, BASE | {"eval": {"hold_out": 3}, "checkpoint": {"minutes": None}}]
)
def test_a_stored_config_reads_back_the_same(settings):
    config = validate(settings)
    assert validate(tomllib.loads(to_toml(config))) == config


def test_a_typed_section_overrides_only_what_it_was_given():
    config = validate(merge(read_layer("arithmetic"), keyword_layer({"rollout": burnish.RolloutSettings(groups=8)})))
    assert (config.rollout.groups, config.rollout.max_tokens) == (8, read_layer("arithmetic")["rollout"]["max_tokens"])


def test_a_setting_displaces_its_rival_from_a_recipe_unless_it_is_turned_off():
    recipe = read_layer("arithmetic")
    swapped = from_flags("--env game:play --eval.hold-out 5", recipe)
    assert (swapped.reward, swapped.env, swapped.eval.tasks, swapped.eval.hold_out) == (None, "game:play", None, 5)
    assert from_flags("--env none --eval.hold-out none", recipe) == validate(recipe)


def test_paths_in_a_toml_file_are_found_beside_it(tmp_path):
    for name in ("tasks.jsonl", "grade.py"):
        (tmp_path / name).touch()
    (tmp_path / "run.toml").write_text('model = "m"\ntasks = "tasks.jsonl"\nreward = "grade.py:f"\nout = "runs/a"')
    config = validate(read_layer(tmp_path / "run.toml"))
    assert (config.tasks, config.reward) == (f"{tmp_path}/tasks.jsonl", f"{tmp_path}/grade.py:f")
    assert config.out == str(Path.cwd() / "runs/a")


def test_flags_override_the_tasks_and_settings_of_a_recipe(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.jsonl").write_text('{"prompt": "1 + 1?", "answer": 2}\n')
    Path("held.jsonl").write_text('{"prompt": "2 + 2?", "answer": 4}\n')
    flags = "--tasks mine.jsonl --eval.tasks held.jsonl --steps 1 --rollout.groups 1 --rollout.max-tokens 2"
    assert main(["train", "arithmetic", "--model", model, *flags.split()]) == 0
    (folder,) = Path("runs").glob("arithmetic-*")
    run = burnish.Run(folder)
    assert {episode.task["prompt"] for episode in run.episodes(1)} == {"1 + 1?"}
    assert [episode.task["prompt"] for episode in run.episodes(1, evaluation=True)] == ["2 + 2?"]
    assert (run.config.steps, run.config.optim.lr) == (1, read_layer("arithmetic")["optim"]["lr"])
    assert main(["train", str(folder / "config.toml"), "--resume", "yes", "--steps", "2"]) == 0
    assert len(run.metrics()) == 2


def test_evaluation_settings_with_nothing_to_evaluate_are_refused():
    validate(BASE).check_for_training()
    with pytest.raises(BurnishError, match=r"eval\.every is set, but nothing is evaluated"):
        from_flags("--eval.every 5").check_for_training()


def test_a_run_from_before_those_refusals_may_go_on():
    refused = {"eval": {"every": 5}, "loss": {"kl": {"coef": 1, "estimator": "k1"}}}
    validate(BASE | refused | {"tasks_format": 1}).check_for_training()
