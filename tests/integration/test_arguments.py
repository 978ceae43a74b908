"""A function's arguments survive a resume exactly, and their text stays out of the run's folder."""

import enum
import shutil
import stat
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from pydantic import SecretStr

import burnish
from burnish import BurnishError, envs, rewards, tools
from burnish.config.arguments import PASSED_ON, SECRET_FIELD, read_back
from burnish.config.layers import merge
from burnish.config.stored import changed_settings, missing_values, require_supplied, to_toml
from burnish.kinds import validate
from burnish.store.private import private_folder
from tests.support.runs import command, files, small_run, varied

BASE = {"model": "m", "tasks": "tasks.jsonl", "reward": "exact"}
OWN = "tests.integration.test_arguments:noting"
SECRETS = {
    "api_key": "FAKE0",
    "github_token": "FAKE1",
    "headers": {"Authorization": "Bearer FAKE2"},
    "db": "postgres://me:FAKE3@localhost/db",
    "by_key": {"FAKE4": 1},
}
seen = []


def noting(reply, task, **arguments):
    seen.append(repr(arguments))
    return varied(reply, task)


class Colour(enum.StrEnum):
    RED = "red"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def stored(**settings):
    """Return the text of a config, and the config that is read back from it."""
    text = to_toml(validate(BASE | settings))
    return text, validate(read_back(tomllib.loads(text), stored=True))


@pytest.mark.parametrize(
    "value",
    [
        *(
            None,
            "none",
            "",
            "1",
            "\ud800é\n",
            b"\xff",
            True,
            2**70,
            1e-320,
            float("inf"),
            [1, [2.0]],
            [],
            (1, 2),
            [None],
        ),
        *({1: "a", (2, 3): None}, {"name": "x"}, {}, {3}, set(), "<secret>"),
    ],
    ids=ascii,
)
def test_a_plain_value_comes_back_as_it_was(value):
    given = {"reward": [{"name": OWN, "value": value}, "exact"]}
    _, config = stored(**given)
    assert repr(config.reward[0]["value"]) == repr(value)
    assert not missing_values(config) and not changed_settings(config, validate(BASE | given))


@pytest.mark.parametrize("value", [Path("a"), Colour.RED, np.float64(1), [object()], (float("nan"),)], ids=type)
def test_any_other_value_must_be_given_again(value):
    _, config = stored(reward={"name": OWN, "value": value})
    with pytest.raises(BurnishError, match="reward came from a Python script"):
        require_supplied(config)


@pytest.mark.parametrize(
    "settings",
    [
        {"tools": [{"name": OWN, **SECRETS}, {"name": "mcp", "command": ["serve", "--token", "FAKE5"]}]},
        {"reward": None, "env": {"name": "stepped", "make": "a.py:B", "args": SECRETS}},
        {"reward": {"name": "judge", "request": SECRETS}},
        {"domains": {"a": {"reward": {"name": OWN, **SECRETS}}}},
        {"loss": {"objective": OWN, "args": SECRETS}, "advantage": {"estimator": OWN, "args": SECRETS}},
    ],
)
def test_no_text_for_someone_elses_code_is_in_the_config(settings):
    text, config = stored(**settings)
    assert "FAKE" not in text
    assert config == validate(BASE | settings)


def test_a_control_environments_arguments_are_private_and_exact():
    config = validate({"kind": "control", "env": {"name": "Lake-v1", "token": "FAKE", "desc": None, "size": (1, 2)}})
    assert "FAKE" not in (text := to_toml(config))
    assert validate(read_back(tomllib.loads(text), stored=True)) == config


def test_every_secret_or_untyped_table_of_a_built_in_is_known():
    for built_in in (each for kind in (rewards, envs, tools) for each in kind.BUILT_IN.values()):
        for name, field in type(built_in).model_fields.items():
            assert (field.annotation == SecretStr | None) == (name == SECRET_FIELD)
            assert field.annotation != dict[str, Any] or name in PASSED_ON


@pytest.mark.parametrize("as_object", [False, True])
def test_a_built_ins_key_is_stored_nowhere_and_is_asked_for(tmp_path, monkeypatch, as_object):
    own = {"url": "http://127.0.0.1:1", "model": "m", "api_key": "FAKE", "api_key_env": "JUDGE_KEY"}
    reward = rewards.judge(**own) if as_object else {"name": "judge", **own}
    text, config = stored(reward=reward)
    assert "FAKE" not in text + str(files(tmp_path)) and own["url"] in text
    with pytest.raises(BurnishError, match=r"--reward\.api_key VALUE"):
        require_supplied(config)
    monkeypatch.setenv("JUDGE_KEY", "FAKE")
    require_supplied(stored(reward=reward)[1])


def test_a_function_is_compared_by_its_name_and_arguments_and_not_by_its_place():
    before = stored(group_reward=noting)[1]
    for now, changed in [(OWN, False), ("a.py:other", True), ({"name": noting, "k": 1}, True), (None, True)]:
        assert bool(changed_settings(before, validate(BASE | {"group_reward": now}))) == changed


def test_a_state_folder_that_cannot_be_written_leaks_nothing(tmp_path):
    (tmp_path / "state").write_text("a file")
    text, config = stored(reward=[{"name": OWN, "word": "FAKE"}])
    assert "FAKE" not in text
    with pytest.raises(BurnishError, match=r"reward\[0\]\.word.*Give all of reward again"):
        require_supplied(config)


def test_the_none_of_format_1_is_not_guessed_at():
    layer = BASE | {"reward": {"name": OWN, "limit": "none", "word": "kept"}, "env": "none"}
    assert list(missing_values(validate(read_back(layer)))) == []
    with pytest.raises(BurnishError, match=r"does not hold reward\.limit:"):
        require_supplied(validate(read_back(layer, stored=True)))


@pytest.mark.slow
def test_a_run_goes_on_with_its_arguments_and_someone_else_must_give_them(model, tmp_path, capsys, caplog):
    arguments, out = {"secret": "FAKE9", "limit": None, "pair": (1, 2), "count": 3, **SECRETS}, tmp_path / "run"
    seen.clear()
    burnish.train(**small_run(model, steps=1, reward={"name": OWN, **arguments}), out=out)
    assert command("resume", out, "--steps", 2) == command("eval", out) == 0
    assert command("view", out, "--html", out / "report.html") == 0
    assert set(seen) == {repr(arguments)}
    assert "FAKE" not in str(files(out)) + str(capsys.readouterr())
    kept = [private_folder(), *private_folder().iterdir()]
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in kept)

    assert command("resume", out, "--steps", 2, "--reward", OWN, "--reward.secret", "FAKE9") == 0
    shutil.rmtree(private_folder())
    before, _ = files(out), capsys.readouterr()
    anew = [
        "train",
        out / "config.toml",
        "--tasks",
        out / "tasks/tasks.jsonl",
        "--eval.hold-out",
        1,
        "--out",
        out / "b",
    ]
    for words in (["resume", out], ["eval", out], anew):
        assert command(*words) == 2
        assert "--reward.secret VALUE" in capsys.readouterr().err
    assert files(out) == before
    seen.clear()
    assert command("resume", out, "--steps", 3, "--reward.secret", "FAKE9") == 0
    assert set(seen) == {repr({"secret": "FAKE9"})} and "FAKE" not in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": {"kind": "vllm", "args": "--hf-token FAKE5"}},
        {"tools": [{"name": "mcp", "url": "http://localhost/s/FAKE5/mcp"}]},
        {"reward": {"name": "judge", "model": "m", "url": "http://localhost/v1?code=FAKE5"}},
    ],
)
def test_text_that_goes_to_someone_elses_program_is_private_too(settings, monkeypatch, tmp_path):
    text = to_toml(config := validate(BASE | settings))
    assert "FAKE5" not in text and validate(read_back(tomllib.loads(text), stored=True)) == config
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(BurnishError, match="does not hold"):
        require_supplied(validate(read_back(tomllib.loads(text), stored=True)))


def test_digits_that_are_given_again_for_private_text_stay_text_and_private(monkeypatch, tmp_path):
    text = to_toml(validate(BASE | {"reward": {"name": OWN, "token": "12345678", "limit": 3}}))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    config = validate(merge(read_back(tomllib.loads(text), stored=True), {"reward": {"token": 12345678, "limit": 4}}))
    assert (config.reward["token"], config.reward["limit"]) == ("12345678", 4) and "12345678" not in to_toml(config)
