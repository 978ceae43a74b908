"""`burnish export --push`, against a stand-in hub on loopback."""

import functools
import json
import shutil

import pytest
from huggingface_hub import HfApi, constants

import burnish
from burnish.store.hub import Repository
from tests.support.hub import TOKEN, repository, stand_in_hub
from tests.support.runs import command, files, small_run


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with stand_in_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        # The library reads these variables once, when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        assert HfApi().endpoint == hub.url
        monkeypatch.chdir(tmp_path)
        yield hub


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    settings = small_run(model, steps=2, lora={"rank": 2}, checkpoint={"every": 1})
    return burnish.train(**settings, out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def run_on_hub(model, tmp_path, monkeypatch):
    """Return a run whose base is on the hub. The stand-in serves no files, so only a push leaves the hub's cache."""

    def online(self, method, *args):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            return method(self, *args)

    for name in ("__init__", "push"):
        monkeypatch.setattr(Repository, name, functools.partialmethod(online, getattr(Repository, name)))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(model, tmp_path / "models--org--base/snapshots" / ("a" * 40))
    return burnish.train(**small_run(f"org/base@{'a' * 40}", steps=1, eval={}, lora={"rank": 2}), out="run")


def test_a_push_is_the_export_in_one_private_commit(hub, run, tmp_path, capsys):
    assert command("export", run.folder, "--step", 1, "m", "--push", "me/model") == 0
    pushed = hub.repositories["me/model"]
    assert (pushed.private, pushed.commits) == (True, ["Upload step 1 from burnish"])
    assert pushed.files == files(tmp_path / "m")
    assert {"README.md", "model.safetensors", "chat_template.jinja"} < pushed.files.keys()
    assert f"Pushed step 1 to {hub.url}/me/model, which is private" in capsys.readouterr().out

    first = pushed.files["model.safetensors"]
    assert command("export", run.folder, "--push", "me/model") == 0
    assert pushed.files["model.safetensors"] != first and b"for 2 steps" in pushed.files["README.md"]
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.parametrize("flags", [[], ["--adapter"]])
def test_no_local_path_and_no_file_of_the_users_is_uploaded(hub, run, tmp_path, request, flags):
    copy = request.getfixturevalue("run_on_hub") if flags else burnish.Run(shutil.copytree(run.folder, "run"))
    for folder in (copy.model, copy.folder / "adapter"):
        (folder / "notes.txt").write_text("mine")
    assert command("export", copy.folder, "--push", "me/model", *flags) == 0
    pushed = hub.repositories["me/model"].files
    assert "notes.txt" not in pushed
    assert [name for name, content in pushed.items() if bytes(tmp_path.parent) in content] == []
    assert not flags or json.loads(pushed["adapter_config.json"])["base_model_name_or_path"] == "org/base"


def test_an_adapter_of_a_local_base_is_not_pushed(hub, run, tmp_path, capsys):
    assert command("export", run.folder, "m", "--adapter", "--push", "me/model") == 2
    assert "base is a local model" in capsys.readouterr().err
    assert (hub.repositories, files(tmp_path)) == ({}, {})


def test_an_adapter_of_a_base_that_another_was_merged_into_is_not_pushed(hub, run_on_hub, capsys):
    burnish.train(**small_run(run_on_hub, steps=1, eval={}, lora={"rank": 3}), out="next")
    assert command("export", "next", "--adapter", "--push", "me/model") == 2
    assert "has another adapter merged into it" in capsys.readouterr().err and not hub.repositories


@pytest.mark.parametrize(("private", "refused", "allowed"), [(False, [], ["--public"]), (True, ["--public"], [])])
def test_an_existing_repository_must_be_as_visible_as_was_asked(hub, run, tmp_path, capsys, private, refused, allowed):
    there = hub.repositories["me/model"] = repository(private, **{"notes.md": b"mine"})
    assert command("export", run.folder, "m", "--push", "me/model", *refused) == 2
    assert f"exists and is {'private' if private else 'public'}" in capsys.readouterr().err
    assert (there.commits, files(tmp_path)) == ([], {})
    assert command("export", run.folder, "m", "--push", "me/model", *allowed) == 0
    assert (there.private, there.files) == (private, files(tmp_path / "m") | {"notes.md": b"mine"})


def test_a_new_repository_is_public_only_if_asked(hub, run):
    assert command("export", run.folder, "--push", "me/model", "--public") == 0
    assert hub.repositories["me/model"].private is False


def test_a_model_is_not_mixed_with_the_files_of_another(hub, run_on_hub, capsys):
    assert command("export", run_on_hub.folder, "--push", "me/model", "--adapter") == 0
    assert command("export", run_on_hub.folder, "--push", "me/model") == 2
    assert "holds adapter_config.json of another model" in capsys.readouterr().err
    assert len(hub.repositories["me/model"].commits) == 1


def test_a_gguf_file_brings_its_card_unless_that_of_other_weights_is_there(hub, run, tmp_path):
    assert command("export", run.folder, "a.gguf", "--push", "me/alone") == 0
    alone = hub.repositories["me/alone"].files
    assert alone.keys() == {"a.gguf", "README.md"} and alone["a.gguf"] == (tmp_path / "a.gguf").read_bytes()
    beside = hub.repositories["me/beside"] = repository(True, **{"README.md": b"mine", "model.safetensors": b""})
    assert command("export", run.folder, "b.gguf", "--push", "me/beside") == 0
    assert (beside.files["README.md"], beside.files["b.gguf"][:4]) == (b"mine", b"GGUF")


def test_a_refusal_by_the_hub_keeps_the_export(hub, run, tmp_path, capsys):
    hub.read_only = True
    assert command("export", run.folder, "m", "--push", "other/model") == 2
    error = capsys.readouterr().err
    assert "don't have the rights" in error and "leave out DEST" in error and TOKEN not in error
    assert "model.safetensors" in files(tmp_path / "m")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m", "--push", "model"], "as OWNER/NAME"),
        (["m", "--push", "a/b/c"], "as OWNER/NAME"),
        (["m", "--push", "me/model"], "hf auth login"),
        (["m", "--public"], "--public is for --push"),
        (["m.jsonl", "--push", "me/model"], "gets episodes"),
        (["m.gguf", "--adapter"], "holds the whole model"),
        ([], "Name DEST"),
    ],
)
def test_a_push_that_cannot_be_made_writes_nothing(hub, run, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.delenv("HF_TOKEN")
    assert command("export", run.folder, *words) == 2
    assert message in capsys.readouterr().err
    assert (hub.repositories, files(tmp_path)) == ({}, {})
