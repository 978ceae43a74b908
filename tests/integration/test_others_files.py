"""burnish deletes only what it wrote, and a killed export can be done again."""

import itertools
import os
import shutil

import pytest

import burnish
from burnish import BurnishError
from burnish.store.durable import PARTIAL
from burnish.store.model_folder import exporting_to, updating_model
from tests.support.runs import before_each_change, command, files, in_process, saved_steps, small_run

MODEL = {"config.json": b"{}", "model.safetensors": b"weights", "part/config.json": b"{}", "tokenizer.json": b"[]"}


@pytest.fixture(scope="module")
def settings(model):
    return small_run(model, steps=1, lora={"rank": 2}, eval={}, checkpoint={"every": 1, "keep": 1})


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    return burnish.train(**settings, out=tmp_path_factory.mktemp("finished")).model.parent


def put(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return contents


def mine(folder, *names):
    return put(folder, {name: f"my {name}".encode() for name in names})


@pytest.mark.slow
def test_a_users_files_in_a_run_survive_a_resume_and_an_extension(settings, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    names = ["model/README.md", "model/model-q4.gguf", "model/onnx/model.safetensors", "adapter/README.md"]
    names += ["download.partial", "model.partial/a", "model.old.partial/a", "run.json.partial", "episodes/a.partial"]
    names += ["checkpoints/step-000001/notes", "checkpoints/step-000001/tensors/notes", "checkpoints/step-1/notes"]
    own = mine(out, *names, "checkpoints/step-000009/notes")
    edited = mine(out, "model/generation_config.json")
    (out / "model/tokenizer.json").unlink()
    assert command("resume", out) == 0
    assert files(out).items() >= (own | edited).items()
    assert files(out / "model")["tokenizer.json"] == files(finished / "model")["tokenizer.json"]

    put(out, {"model/model-00001-of-00002.safetensors": b"as an earlier release may have split the weights"})
    assert command("resume", out, "--steps", 3) == 0
    assert files(out).items() >= own.items()
    assert saved_steps(out) == [3]
    assert set(files(out / "checkpoints/step-000001")) == {"notes", "tensors/notes"}
    unbroken = burnish.train(**settings | {"steps": 3}, out=tmp_path / "unbroken").model.parent
    for part in ("model", "adapter"):
        written = {name: content for name, content in files(out / part).items() if f"{part}/{name}" not in own}
        assert written == files(unbroken / part)


def test_a_damaged_checkpoint_takes_the_place_of_no_other(finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    own = mine(out, "checkpoints/step-000002.damaged/notes")
    mine(out, "checkpoints/step-000002/state.json")
    assert command("resume", out) == 0
    assert files(out).items() >= own.items()
    assert (out / "checkpoints/step-000002.damaged-2/state.json").exists()


def test_what_lies_beside_an_export_or_a_report_is_left_alone(finished, tmp_path, capsys):
    own = mine(tmp_path, "d.partial/a", "d.old.partial/a", "best.jsonl.partial", "r.html.partial", "used/.partial/a")
    assert command("export", finished, tmp_path / "d") == 0
    assert command("export", finished, tmp_path / "used") == 2
    assert "already in use" in capsys.readouterr().err
    command("export", finished, tmp_path / "best.jsonl", "--min-reward", 0)
    assert command("view", finished, "--html", tmp_path / "r.html") == 0
    assert files(tmp_path).items() >= own.items()


def copy_every_state(folder, copies, updating):
    """A kill leaves the folder just as it stands, so each copy is what one would have left."""
    count = itertools.count()
    before_each_change(folder, lambda *_: shutil.copytree(folder, copies / f"{next(count):03}"))
    with updating_model(folder, only_missing=False) if updating else exporting_to(folder) as stage:
        put(stage, MODEL)


def states_left(tmp_path, updating):
    assert in_process(tmp_path / "log", copy_every_state, tmp_path / "dest", tmp_path / "states", updating).status == 0
    return sorted((tmp_path / "states").iterdir())


def shown(folder):
    return {name: content for name, content in files(folder).items() if PARTIAL not in name}


def test_an_export_that_is_killed_at_any_moment_can_be_done_again(tmp_path):
    (tmp_path / "dest").mkdir()
    states = states_left(tmp_path, updating=False)
    assert {len(shown(state)) for state in states} == set(range(len(MODEL) + 1))
    for state in states:
        assert "config.json" not in shown(state) or shown(state) == MODEL
        with exporting_to(state) as stage:
            put(stage, {"config.json": b"another"})
        assert os.listdir(state) == ["config.json"]  # noqa: PTH208


def test_a_file_that_a_user_put_among_those_of_a_killed_export_is_kept(tmp_path):
    (tmp_path / "dest").mkdir()
    state = next(state for state in states_left(tmp_path, updating=False) if len(shown(state)) == 3)
    own = mine(state, "tokenizer.json", "part/notes")
    with pytest.raises(BurnishError, match="already in use"), exporting_to(state):
        pass
    assert files(state) == own


def test_a_kill_while_a_model_is_replaced_loses_no_file_of_the_user_and_mixes_no_two_models(tmp_path):
    own, old = mine(tmp_path / "dest", "README.md", "part/notes"), put(tmp_path / "dest", dict.fromkeys(MODEL, b"old"))
    for state in states_left(tmp_path, updating=True):
        assert files(state).items() >= own.items()
        assert "config.json" not in shown(state) or shown(state) in (own | old, own | MODEL)
        with updating_model(state, only_missing=False) as stage:
            put(stage, MODEL)
        assert files(state) == own | MODEL
