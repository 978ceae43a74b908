"""Runs that a release wrote open, show, resume and export. `tests/stored/write.py` made them."""

import json
import shutil
import tarfile
import tomllib

import pytest
import tomli_w
from transformers import AutoModelForCausalLM

import burnish
from burnish.viewer.overview import overview
from burnish.viewer.reading import Confined
from tests.stored import ARCHIVE
from tests.stored.write import ALL_STEPS, ROOT, RUNS, STORED_STEPS, summary
from tests.support.marks import slow_except
from tests.support.runs import command, files

LEAKS = {"leaking": 2, "merged": 1}  # of the tasks that they evaluate on, so many were trained on


@pytest.fixture
def project(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    assert not ROOT.exists()  # So every run finds its inputs as a moved project does.
    return tmp_path


def prompts(row, taught):
    """What is sampled may differ in a later release, whose last digits do. What was shown may not."""
    return [[task, [call if taught else call[0] for call in calls]] for task, calls in row["episodes"]]


@pytest.mark.parametrize("name", slow_except(RUNS, "rl", "sft", "diffusion", "control"))
def test_a_run_opens_and_goes_on_with_the_prompts_and_the_split_that_it_began_with(project, name):
    expected, folder = json.loads((project / "expected.json").read_text())[name], project / "runs" / name
    run = burnish.Run(folder)
    assert (run.status, summary(run)["steps"]) == ("finished", expected["steps"][:STORED_STEPS])

    assert command("view", folder, "--html", project / "report.html") == 0
    assert name in (project / "report.html").read_text()
    assert command("export", folder, project / "exported") == 0
    if run.config.kind == "language":
        exported, last = (AutoModelForCausalLM.from_pretrained(each) for each in (project / "exported", run.model))
        assert all(weight.equal(last.state_dict()[key]) for key, weight in exported.state_dict().items())

    assert command("resume", folder, "--steps", ALL_STEPS) == 0
    about = json.loads((folder / "run.json").read_text())
    assert (about["format"], about["tasks_format"], about["changes"]) == (2, 1, [])
    resumed, taught = summary(run), RUNS[name].get("method") in ("sft", "dpo")
    for part in ("steps", "evals"):
        for ours, theirs in zip(resumed[part], expected[part], strict=True):
            assert prompts(ours, taught) == prompts(theirs, taught)
    ours, theirs = ({**each["steps"][STORED_STEPS], "episodes": 0} for each in (resumed, expected))
    assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)
    assert {row.get("trained_on") for row in run.evals()} <= {LEAKS.get(name)}


@pytest.mark.parametrize("name", ["rl", "leaking"])
def test_a_run_is_evaluated_on_its_own_split_and_a_split_that_leaked_is_not_called_held_out(project, name, capsys):
    run = burnish.Run(project / "runs" / name)
    scores = burnish.evaluate(run, quiet=False)
    assert (scores["reward"], scores.get("trained_on")) == (run.evals()[-1]["reward"], LEAKS.get(name))
    assert ("It is a training score" in capsys.readouterr().out) == (name in LEAKS)


@pytest.mark.slow
def test_an_old_lora_run_keeps_its_base_once_it_is_resumed(project):
    run = burnish.Run(project / "runs/ppo-lora")
    assert command("export", run.folder, project / "first", "--adapter") == 0
    exported = files(project / "first")
    assert exported.pop("README.md") and exported == files(run.folder / "adapter")  # The model card is added.
    assert command("resume", run.folder, "--steps", ALL_STEPS) == 0
    merged = files(run.model)
    for folder in (run.config.model, run.model):
        shutil.rmtree(folder)
    assert files(run.model)["model.safetensors"] == merged["model.safetensors"]


def test_a_report_hides_the_text_that_an_old_run_gave_its_functions(project):
    config = tomllib.loads((file := project / "runs/rl/config.toml").read_text())
    file.write_text(tomli_w.dumps(config | {"reward": [{"name": config["reward"], "db": "postgres://me:FAKE@host"}]}))
    assert command("view", project / "runs/rl", "--html", project / "report.html") == 0
    shown = json.dumps(overview(Confined(project / "runs/rl"), ""))
    assert "FAKE" not in shown + (project / "report.html").read_text() and "parts.py:varied" in shown
