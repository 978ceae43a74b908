"""The real TensorBoard, and the real W&B in its offline mode."""

import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import burnish
from burnish.report import trackers
from tests.support.runs import command, small_run


def test_tensorboard_has_each_step_once_after_a_resume_that_repeats_some(model, tmp_path):
    settings = small_run(model, steps=2, sinks={"tensorboard": True}, checkpoint={"every": 1}, out=tmp_path)
    run = burnish.train(**settings)
    (tmp_path / "checkpoints" / "step-000002" / "state.json").write_text("")
    assert command("resume", tmp_path, "--steps", 3) == 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, rows in (("reward", run.metrics()), ("eval/reward", run.evals())):
        assert [event.step for event in events.Scalars(tag)] == [row["step"] for row in rows]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([row["reward"] for row in rows])


@pytest.mark.slow
def test_wandb_gets_the_figures_and_the_settings(model, tmp_path, monkeypatch, caplog):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    run = burnish.train(**small_run(model, steps=2, sinks={"wandb": "a-team/sums"}, out=tmp_path / "run"))
    sys.modules["wandb"].teardown()
    assert "W&B" not in caplog.text
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    written = file.read_bytes()
    assert (run.folder / "wandb" / "id").read_text() in file.name
    for words in ("sums", "a-team", "eval/reward", "group_size", *(json.dumps(row["loss"]) for row in run.metrics())):
        assert words.encode() in written


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "raises", "hangs"])
def test_a_failing_sink_never_stops_a_run(fault, settings, monkeypatch, caplog):
    released = trackers.threading.Event()
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.1 if fault == "hangs" else 60)
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "tensorboard", None)
    else:
        monkeypatch.setattr(trackers.TensorBoard, "write", lambda *_: released.wait() if fault == "hangs" else 1 / 0)
    run = burnish.train(**settings, sinks={"tensorboard": True})
    released.set()
    assert (run.status, len(run.metrics())) == ("finished", 3)
    assert {"missing": "[tensorboard]", "raises": "division by zero", "hangs": "has not answered"}[fault] in caplog.text
