"""Methods as a user meets them: presets, their settings, and whole runs."""

import re
import tomllib
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import burnish
from burnish.cli.main import main
from burnish.config.stored import to_toml
from burnish.core.records import Group
from burnish.kinds import validate
from burnish.language.presets import METHODS, PAPERS
from burnish.models.files import ModelFiles
from tests.support import REPOSITORY
from tests.support.marks import slow_except
from tests.support.methods import FROM_REWARDS, configure, credit
from tests.support.tiny import save_tiny_model, tiny_tokenizer

TIMINGS = ("seconds", "memory")


def untimed(run):
    return [{name: value for name, value in row.items() if not name.startswith(TIMINGS)} for row in run.metrics()]


@pytest.mark.parametrize("method", slow_except(FROM_REWARDS, "grpo", "ppo"))
def test_every_preset_raises_the_reward(settings, method):
    settings["reward"] = lambda reply, task: sum(char.isascii() and char.isalpha() for char in reply)
    rollout = {"groups": 2, "group_size": 24, "max_tokens": 4}
    run = burnish.train(**settings | {"method": method, "steps": 12, "rollout": rollout, "quiet": True})
    metrics = run.metrics()
    assert fmean(row["reward"] for row in metrics[-3:]) > 1.5 * fmean(row["reward"] for row in metrics[:2])
    for row in metrics:
        assert row.keys() >= {"entropy", "kl/sampler", "clipped", "ess", "constant_groups", "truncated"}
        assert row["sampled_tokens"] == row["trained_tokens"] + row["dropped_tokens"]


@pytest.mark.parametrize("method", FROM_REWARDS)
def test_the_stored_config_shows_what_a_preset_expands_to(method):
    config = configure(method)
    text = to_toml(config)
    stored = tomllib.loads(text)
    assert PAPERS[method] in text
    assert stored["loss"]["objective"] == METHODS[method]["loss"]["objective"]
    assert stored["loss"]["anchor"] == ("sampler" if method == "dppo" else "start")
    assert ("tau_pos" in stored["loss"], "critic" in stored) == (method == "sapo", method == "ppo")
    assert not stored["advantage"]["overlong_filter"]
    assert validate(stored) == config


def test_a_part_of_a_preset_that_was_turned_off_stays_off():
    config = configure("dapo", advantage={"overlong_buffer": "none"}, rollout={"dynamic": False})
    assert validate(tomllib.loads(to_toml(config))) == config != configure("dapo")


def test_another_method_replaces_the_expansion_in_a_stored_config_and_keeps_the_users_own(settings, tmp_path):
    first = burnish.train(**settings | {"method": "dapo", "steps": 1, "loss": {"entropy_coef": 0.01}})
    again = {name: settings[name] for name in ("tasks", "reward")} | {"out": tmp_path / "again", "method": "sapo"}
    config, expected = (
        burnish.train(first.folder / "config.toml", **again).config,
        configure("sapo", loss={"entropy_coef": 0.01}),
    )
    assert (config.loss, config.advantage, config.rollout.dynamic) == (expected.loss, expected.advantage, False)


@pytest.mark.parametrize(
    ("method", "given", "expected"),
    [
        ("dapo", {}, {"eps_low": 0.2, "eps_high": 0.28}),
        ("dapo", {"objective": "cispo"}, {"eps_low": 1, "eps_high": 4}),
        ("gspo", {"eps_high": 0.1}, {"eps_low": 3e-4, "eps_high": 0.1}),
        ("gspo", {"objective": "clip"}, {"eps_low": 0.2, "aggregation": "sequence_mean"}),
        ("dr_grpo", {}, {"length_constant": 256}),
        ("dppo", {}, {"dppo_mask": "tv", "dppo_mask_low": 0.2, "kl_tau": 1e-3}),
        ("dppo", {"objective": "dppo_kl"}, {"dppo_mask": "kl", "dppo_mask_low": 0.05}),
        ("dppo", {"dppo_mask": "none"}, {"kl_tau": 0}),
        ("dppo", {"correction": {"mode": "truncate"}}, {"anchor": "start"}),
        ("cispo", {"dppo_mask_high": 0.3}, {"objective": "cispo", "dppo_mask": "tv", "dppo_mask_low": 0.2}),
        (
            "grpo",
            {"objective": "ipo", "delta_low": 0.3},
            {"dppo_mask": "ipo", "dppo_mask_low": 0.3, "anchor": "sampler"},
        ),
    ],
)
def test_parts_combine(method, given, expected):
    assert configure(method, loss=given).loss.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--method dr-grpo", ["dr-grpo", "Did you mean dr_grpo?"]),
        ("--loss.objective cipso", ["Did you mean cispo?"]),
        ("--loss.ipo-mask-low 0.1", ["dppo_mask_low", "sign", 'dppo_mask = "ipo"']),
        ("--loss.tau-pos 2", ["loss.tau_pos", "never reads", "loss.objective is sapo"]),
        ("--method sapo --loss.eps-high 0.3", ["loss.eps_high", "never reads"]),
        ("--method cispo --loss.dual-clip 3", ["loss.dual_clip", "never reads"]),
        ("--method rloo --loss.kl-mask-threshold 1 --loss.denominator kept", ["token_mean or sequence_mean"]),
        ("--loss.objective ipo --loss.dppo-mask tv", ["Set only one"]),
        ("--loss.denominator kept", ["a mask is on"]),
        ("--loss.kl.estimator k2", ["loss.kl.coef is above 0"]),
        ("--loss.kl.coef 1 --loss.kl.where reward --loss.kl.ratio-weighted", ["ratio_weighted", "never reads"]),
        ("--loss.anchor sampler --loss.correction.mode truncate", ["count twice"]),
        ("--loss.correction.mode mask --loss.correction.low 3", ["low <= 1 <= high"]),
        ("--loss.eps-low 1", ["no lower bound"]),
        ("--loss.teacher-tau 1", ["needs a teacher"]),
        ("--advantage.lam 0.9", ["advantage.estimator is gae"]),
        ("--critic.clip 1", ["advantage.estimator is gae"]),
        ("--method ppo --advantage.scale batch", ["advantage.scale", "never reads"]),
        ("--method ppo --critic.lr 1e-4", ["critic.head_lr"]),
        ("--rollout.max-rounds 3", ["rollout.dynamic is on"]),
        ("--method rloo --rollout.group-size 1", ["2 or more"]),
        ("--method ppo --rollout.group-size 1 --rollout.dynamic", ["2 or more"]),
        ("--method reinforce --rollout.group-size 1 --rollout.groups 1", ["one episode"]),
        ("--method dapo --advantage.overlong-buffer 99", ["rollout.max_tokens"]),
        ("--loss.objective missing.py:f", ["loss.objective", "missing.py"]),
        ("--loss.objective math:cos --loss.args.power 2", ["loss.objective", "power"]),
        ("--loss.args.power 2", ["function of your own"]),
    ],
)
def test_contradictions_and_unread_settings_are_refused(flags, words, capsys, tmp_path):
    assert main(["train", "arithmetic", "--model", str(tmp_path / "never-opened"), *flags.split()]) == 2
    error = capsys.readouterr().err
    assert all(word in error for word in words), error


OWN = """
import torch

def shrunk(tokens, factor):
    return factor * tokens.ratio * tokens.advantage

def centred(rewards, shift=0.0):
    return rewards - rewards.mean() + shift
"""


def test_functions_of_ones_own_from_a_file_take_arguments_and_resume(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    own = {
        "loss": {"objective": "own.py:shrunk", "args": {"factor": 0.5}},
        "advantage": {"estimator": "own.py:centred"},
    }
    run = burnish.train(**settings | own | {"steps": 1})
    plain = burnish.train(**settings | {"steps": 1, "out": "plain", "advantage": {"scale": "none"}})
    assert run.metrics()[0].keys() == plain.metrics()[0].keys()
    assert run.metrics()[0]["grad_norm"] == pytest.approx(plain.metrics()[0]["grad_norm"] / 2, rel=1e-4)
    monkeypatch.chdir(tmp_path / "plain")
    assert len(burnish.train(out=run.folder, reward=settings["reward"], resume=True, steps=2).metrics()) == 2


def test_a_python_objective_is_never_imported_on_resume(settings):
    own = {"loss": {"objective": lambda tokens: tokens.logp * tokens.advantage}}
    burnish.train(**settings | own | {"steps": 1})
    with pytest.raises(burnish.BurnishError, match=r"loss\.objective came from a Python script"):
        burnish.train(**settings, resume=True)
    assert len(burnish.train(**settings | own, resume=True).metrics()) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        {"method": "ppo", "optim": {"lr": 1e-2, "epochs": 2, "minibatches": 3}},
        {"method": "ppo", "critic": "own", "loss": {"kl": {"coef": 0.1, "where": "reward"}}},
        {"method": "dapo", "advantage": {"mean": "running", "scale": "running"}, "loss": {"kl": {"coef": 0.1}}},
    ],
)
def test_resume_is_exact_with_a_critic_a_reference_and_running_statistics(settings, method, tmp_path):
    settings |= method | (
        {"critic": {"model": save_tiny_model(tmp_path / "critic", "qwen3")}} if "critic" in method else {}
    )
    unbroken = burnish.train(**settings | {"out": tmp_path / "unbroken"})
    burnish.train(**settings | {"steps": 1})
    resumed = burnish.train(**settings, resume=True)
    assert untimed(resumed) == untimed(unbroken)
    assert (resumed.model / "model.safetensors").read_bytes() == (unbroken.model / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_reference_is_loaded_only_when_asked_for_and_dropout_is_off(settings, tmp_path, monkeypatch):
    settings["model"] = save_tiny_model(tmp_path / "model", "gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    loads, load = [], ModelFiles.load_network
    monkeypatch.setattr(ModelFiles, "load_network", lambda *arguments: loads.append(1) or load(*arguments))
    free = burnish.train(**settings | {"out": tmp_path / "free", "steps": 6}).metrics()
    assert len(loads) == 1 and "kl/reference" not in free[0]
    weak, strong = (
        burnish.train(**settings | {"out": tmp_path / str(coef), "steps": 6, "loss": {"kl": {"coef": coef}}}).metrics()
        for coef in (1e-6, 10)
    )
    assert weak[0]["kl/reference"] < 1e-7 and weak[0]["drift"] < 1e-5
    assert 0 < strong[-1]["kl/reference"] < weak[-1]["kl/reference"] / 2


@pytest.mark.slow
def test_a_teacher_pulls_the_policy_towards_it_and_must_share_its_vocabulary(settings, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", "qwen3")
    settings |= {"teacher": teacher, "loss": {"teacher_tau": 1, "adv_tau": 0}}
    metrics = burnish.train(**settings | {"steps": 15, "rollout": {"groups": 4, "max_tokens": 2}}).metrics()
    assert np.median([row["loss"] for row in metrics[-3:]]) < 0.7 * metrics[0]["loss"]
    file = Path(teacher, "tokenizer.json")
    a, b = tiny_tokenizer().convert_tokens_to_ids(["a", "b"])
    file.write_text(file.read_text().replace(f'"a": {a}', f'"a": {b}').replace(f'"b": {b}', f'"b": {a}'))
    with pytest.raises(burnish.BurnishError, match=r"teacher.*'a'.*tokenizer"):
        burnish.train(**settings | {"out": tmp_path / "swapped"})


def test_the_books_balance_when_groups_and_episodes_are_dropped(settings):
    def reward(reply, task):
        return task["answer"] % 2 and len(reply.encode())

    run = burnish.train(**settings | {"method": "dapo", "reward": reward, "advantage": {"overlong_filter": True}})
    for row in run.metrics():
        episodes = run.episodes(row["step"])
        assert row["trained_tokens"] == sum(episode.sampled_tokens for episode in episodes if not episode.dropped)
        assert row["sampled_tokens"] == row["trained_tokens"] + row["dropped_tokens"]
        assert all(episode.dropped == "constant" for episode in episodes if episode.task["answer"] % 2 == 0)
    assert {name for row in run.metrics() for name in row} >= {"dropped_tokens/constant", "dropped_tokens/overlong"}


# With a discount of a half, the returns are (0.25, 0.5, 1) and (-0.25, -0.5, 1), and the totals are 1 and 0.
SCRIPT = [[("start", 0), ("left", 0), ("goal", 1)], [("start", 0), ("left", -1), ("pit", 1)]]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("step_reinforce", np.array([0.25, 0.5, 1, -0.25, -0.5, 1]) - 1 / 3),
        ("gigpo", np.repeat([0.5, -0.5], 3) + np.array([0.25, 0.5, 0, -0.25, -0.5, 0])),
    ],
)
def test_step_methods_on_scripted_episodes_of_three_steps(settings, method, expected):
    plays = iter(SCRIPT)

    async def play(chat, task):
        steps = next(plays)
        for state, reward in steps:
            (await chat.ask(state)).score(reward, state=state)
        return sum(reward for _, reward in steps)

    advantage, rollout = {"gamma": 0.5, "normalize": "mean"}, {"groups": 1, "group_size": 2, "max_tokens": 3}
    given = {"reward": None, "env": play, "method": method, "advantage": advantage, "rollout": rollout, "steps": 1}
    run = burnish.train(**settings | given)
    targets = credit(run.config, [Group(0, run.episodes(1))])
    np.testing.assert_allclose(targets.advantage, expected[targets.call])
    assert run.metrics()[0]["loss"] == pytest.approx(-targets.advantage.mean(), abs=1e-6)
    assert run.metrics()[0]["grad_norm"] > 0


def test_a_companion_that_could_not_read_an_episode_is_refused(settings, tmp_path):
    short = save_tiny_model(tmp_path / "short", "gpt2", max_position_embeddings=20)
    with pytest.raises(burnish.BurnishError, match=r"critic has a context of 20.*max_episode_tokens"):
        burnish.train(**settings, method="ppo", critic={"model": short})
    cut = save_tiny_model(tmp_path / "cut", vocab_size=200)
    with pytest.raises(burnish.BurnishError, match="cut has no embedding for 66 of its tokenizer's tokens"):
        burnish.train(**settings, teacher=cut, loss={"teacher_tau": 1})


def test_a_kl_penalty_in_the_reward_of_a_filtered_episode_is_its_real_one(settings):
    loss, rollout = {"kl": {"coef": 0.01, "where": "reward"}}, {"groups": 1, "group_size": 8, "max_tokens": 80}
    given = {"reward": lambda reply, task: 1, "rollout": rollout, "steps": 1, "loss": loss}
    (row,) = burnish.train(**settings | given, advantage={"overlong_filter": True, "scale": "none"}).metrics()
    assert 0 < row["truncated"] < 1 and row["advantage"] < 1e-5


@pytest.mark.parametrize("method", ["dppo", "ppo", "rloo"])
def test_a_constant_reward_is_named_under_any_method(settings, capsys, method):
    burnish.train(**settings | {"reward": lambda reply, task: 1}, method=method)
    assert re.search("finding: No learning signal.*reward is constant", capsys.readouterr().out)


def test_a_run_that_dynamic_sampling_stopped_can_go_on_with_more_rounds(settings):
    settings |= {"method": "dapo", "critic": {"clip": None}}  # a setting that is off may be given, though unread
    burnish.train(**settings | {"steps": 1})
    assert burnish.train(**settings | {"rollout": {"max_rounds": 20}}, resume=True).status == "finished"


def test_a_changed_starting_model_is_refused(settings, tmp_path):
    settings |= {"model": save_tiny_model(tmp_path / "base"), "loss": {"kl": {"coef": 0.1}}}
    burnish.train(**settings | {"steps": 1})
    save_tiny_model(tmp_path / "base", seed=1)
    with pytest.raises(burnish.BurnishError, match=r"weights of the reference, .*, have changed"):
        burnish.train(**settings | {"steps": 2}, resume=True)
    save_tiny_model(tmp_path / "base", template="{{ messages[0]['content'] }}")
    with pytest.raises(burnish.BurnishError, match="chat template"):
        burnish.train(**settings, resume=True)


def test_the_manuals_own_functions_train(settings):
    code = re.search(r"```python\n(.*?)```", REPOSITORY.joinpath("docs/methods.md").read_text(), re.S)
    exec(code[1], names := {})
    assert all(row["grad_norm"] > 0 for row in burnish.train(**settings, **names["own"]).metrics())
    assert names["above_median"](np.array([1.0, 1, 0, 0])).tolist() == [1, 1, -1, -1]
