"""A mistake gets one short message with its cause and its fix, before any weights are read."""

import json
from pathlib import Path

import pytest
import tomli_w

import burnish
from burnish.cli.main import main
from burnish.config.layers import merge, nest
from tests.support.tiny import save_tiny_model

FILES = {
    "tasks.jsonl": '{"prompt": "one"}\n{"prompt": "two"}\n',
    "empty.jsonl": "\n \n",
    "broken.jsonl": '{"prompt": "one"}\n\n{"prompt": "two"\n',
    "bare.jsonl": '{"prompt": "one"}\n[1, 2]\n',
    "no_prompt.jsonl": '{"prompt": "one"}\n{"promt": "two"}\n',
    "blank_prompt.jsonl": '{"prompt": " "}\n',
    "number_prompt.jsonl": '{"prompt": 7}\n',
    "messages.jsonl": '{"prompt": "one"}\n{"prompt": [{"role": "user", "content": "two"}]}\n',
    "no_content.jsonl": '{"prompt": [{"role": "user", "message": "two"}]}\n',
    "half_emoji.jsonl": '{"prompt": "one"}\n{"prompt": [{"role": "user", "content": "\\ud83d"}]}\n',
    "long.jsonl": '{"prompt": "short"}\n' + json.dumps({"prompt": "x" * 300}),
    "grade.py": "def correct(reply, task): return 1\ndef lonely(reply): return 1\nLIMIT = 3\n",
    "crashes.py": "import json\n1 / 0\n",
    "empty.toml": "",
    "broken.toml": "steps = 3\nmodel = unquoted\n",
    "pasted.toml": "steps =\u00a03\n",
    "used/notes.txt": "mine",
}
MISTAKES = {  # the settings that are wrong, then the cause and the fix
    "misspelt setting": ({"stpes": 3}, "no setting stpes", "Did you mean steps?"),
    "misspelt in a section": ({"rollout.max_token": 3}, "rollout.max_token.", "Did you mean rollout.max_tokens?"),
    "misspelt section": ({"rolout.groups": 3}, "no setting rolout", "Did you mean rollout"),
    "outside its section": ({"lr": 0.1}, "no setting lr", "Did you mean optim.lr or critic.lr?"),
    "a name that is spelt like the wrong one": ({"rollout_batch_size": 8}, "no setting", "mean rollout.groups?"),
    "another library's name": ({"learning_rate": 0.1}, "no setting learning_rate", "Did you mean optim.lr?"),
    "value for a section": ({"optim": 3}, "optim is a section", "optim.lr"),
    "missing file": ({"tasks": "task.jsonl"}, "task.jsonl does not exist", "Did you mean tasks.jsonl?"),
    "missing eval file": ({"eval.tasks": "no/such.jsonl"}, "such.jsonl does not exist", "Check the path"),
    "folder with no tasks": ({"tasks": "used"}, "used has no task files", "Put one there"),
    "no answers": ({"reward": "math"}, "line 1: this row has no answer", "data.columns.answer"),
    "no tests": ({"reward": "code"}, "line 1: this row has no tests", 'Give it "tests"'),
    "no checks": ({"reward": "ifeval"}, "line 1: this row names no check", "func_name"),
    "misspelt reward": ({"reward": "maths"}, 'no function called "maths"', "Did you mean math?"),
    "judge with no model": ({"reward": "judge"}, "The judge has no model", "Set its model"),
    "one at a time": ({"group_reward": "math"}, "one reply at a time", "Set it as reward"),
    "unknown column": ({"data.columns.prompt": "promt"}, "line 1: data.columns.prompt", "Did you mean prompt?"),
    "unknown field": ({"data.template": "{promt}"}, "line 1: data.template has {promt}", "Did you mean prompt?"),
    "fixed template": ({"data.template": "Solve it"}, "names no column", "Put {prompt} in it"),
    "misspelt in a domain": ({"domains.a.shar": 1}, "no setting domains.a.shar", "Did you mean domains.a.share?"),
    "negative share": ({"domains.a.share": -1}, "domains.a.share is", "greater than or equal to 0"),
    "row in no domain": ({"domains.a.share": 1}, "line 1: its domain or tag or data_source is missing", "Give it one"),
    "unread tasks": ({"domains.a.tasks": "tasks.jsonl"}, "each domain has its own", "domains.NAME.tasks"),
    "empty file": ({"tasks": "empty.jsonl"}, "empty.jsonl is empty", "at least one task"),
    "broken line": ({"tasks": "broken.jsonl"}, "broken.jsonl, line 3", "one JSON object on each line"),
    "not an object": ({"tasks": "bare.jsonl"}, "bare.jsonl, line 2", "Make each task an object"),
    "no prompt": ({"tasks": "no_prompt.jsonl"}, "line 2: this row has no prompt", 'Rename "promt"'),
    "blank prompt": ({"tasks": "blank_prompt.jsonl"}, "line 1: this row has no prompt", 'Give it a "prompt"'),
    "number for a prompt": ({"tasks": "number_prompt.jsonl"}, "line 1: the prompt is 7", "Make it text"),
    "message with no content": ({"tasks": "no_content.jsonl"}, "line 1", '"content"'),
    "half a character": ({"tasks": "half_emoji.jsonl"}, "line 2: the prompt holds half of a character", "Remove"),
    "temperature 0": ({"rollout.temperature": 0}, "rollout.temperature is 0", "Raise it"),
    "top_k 1": ({"rollout.top_k": 1}, "rollout.top_k is 1", "Raise it"),
    "top_p alone": ({"rollout.top_p": 0.9}, "top_p needs a cap", "Set rollout.top_k"),
    "group of one": ({"rollout.group_size": 1}, "rollout.group_size is 1", "2 or more"),
    "rate nan": ({"optim.lr": float("nan")}, "optim.lr is", "should be a finite number"),
    "rate inf": ({"optim.lr": float("inf")}, "optim.lr is", "should be a finite number"),
    "rate negative": ({"optim.lr": -1}, "optim.lr is", "greater than or equal to 0"),
    "text for a number": ({"steps": "many"}, "steps is 'many'", "integer"),
    "unknown method": ({"method": "grop"}, "none called grop", "Did you mean grpo?"),
    "unknown device": ({"device": "gpu"}, "device is 'gpu'", "cpu, cuda or cuda:N"),
    "no such function": ({"reward": "grade.py:corect"}, "has no function corect", "Did you mean correct?"),
    "no such reward file": ({"reward": "grad.py:correct"}, "grad.py does not exist", "Check the path"),
    "no such module": ({"reward": "no_such_module:f"}, "No module named 'no_such_module'", "Check the name"),
    "no function named": ({"reward": "grade.py"}, "no function called", "file.py:function"),
    "not a function": ({"reward": "grade.py:LIMIT"}, "is not a function", "file.py:function"),
    "reward file crashes": ({"reward": "crashes.py:f"}, "(line 2): ZeroDivisionError", "Python can run it"),
    "wrong parameters": ({"reward": "grade.py:lonely"}, "lonely takes (reply)", "(reply, task)"),
    "no reward": ({"reward": "none"}, "Nothing scores", "Set reward"),
    "reward and env": ({"env": "grade.py:correct"}, "reward and env are both set", "only one"),
    "unknown hub model": ({"model": "nobody/nothing"}, "nobody/nothing is not a folder", "Check its spelling"),
    "unknown model folder": ({"model": "./nothing"}, "nothing does not exist", "Set model"),
    "not a model": ({"model": "used"}, "has no config.json", "save_pretrained"),
    "no template": ({"model": "base", "tasks": "messages.jsonl"}, "line 2: The model has no chat template", "plain"),
    "long prompt": ({"tasks": "long.jsonl"}, "line 2: the prompt is 304 tokens long", "Shorten it"),
    "long eval prompt": ({"eval.tasks": "long.jsonl"}, "line 2: the prompt is 304 tokens long", "Shorten it"),
    "all held out": ({"eval.hold_out": 2}, "only 2 tasks", "Hold out fewer"),
    "best with no evaluation": ({"checkpoint.best": True}, "needs an evaluation", "Set eval.tasks"),
    "used folder": ({"out": "used"}, "holds files that are not a run", "new or empty"),
    "file for a folder": ({"out": "grade.py"}, "is a file", "new or empty folder"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "used").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    save_tiny_model(folder / "base", template=None)
    return folder


@pytest.fixture
def good(home, model, tmp_path, monkeypatch):
    """Settings that would train, in a place where weights cannot be loaded and the hub is not asked."""
    monkeypatch.chdir(home)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("burnish.models.files.ModelFiles.load_network", lambda *_: pytest.fail("weights were loaded"))
    return {"model": model, "tasks": "tasks.jsonl", "reward": "grade.py:correct", "out": str(tmp_path / "run")}


def refusal(capsys, *words):
    assert main(words) == 2
    message = capsys.readouterr().err
    assert message.startswith("error: ")
    assert "Traceback" not in message
    assert message.count("\n") <= 2
    assert len(message) < 450
    return message


@pytest.mark.parametrize("way", ["flags", "toml", "python"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_with_its_fix(mistake, way, good, tmp_path, capsys):
    wrong, cause, fix = MISTAKES[mistake]
    settings = merge(*(nest(name, value) for name, value in (good | wrong).items()), displace=False)
    if way == "flags":
        message = refusal(capsys, "train", *(f"--{name}={value}" for name, value in (good | wrong).items()))
    elif way == "toml":
        (tmp_path / "run.toml").write_text(tomli_w.dumps(settings))
        message = refusal(capsys, "train", str(tmp_path / "run.toml"))
    else:
        with pytest.raises(burnish.BurnishError) as caught:
            burnish.train(**settings)
        message = str(caught.value)
    assert cause in message
    assert fix in message
    assert not Path(good["out"]).exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("trian", "Did you mean train?"),
        ("train", "model is not set"),
        ("train arithmetc", "Did you mean arithmetic?"),
        ("train missing.toml", "missing.toml does not exist"),
        ("train empty.toml", "empty.toml is empty"),
        ("train broken.toml", "line 2"),
        ("train pasted.toml", r"'steps =\xa03'"),
        ("train arithmetic extra", "Unexpected argument extra"),
        ("train arithmetic -steps 3", "Write --steps"),
        ("train arithmetic --steps", "--steps needs a value"),
        ("train arithmetic --optim.betas 0.9", "needs more values"),
        ("train arithmetic --reward-weights.style x", "reward_weights.style is 'x'"),
        ("train arithmetic --resume", "Set `out`"),
        ("eval nothing", "or a run folder"),
        ("eval arithmetic --eval.sample 2", "Did you mean eval.samples?"),
        ("resume", "Name the run"),
        ("resume nothing", "does not exist"),
        ("resume used", "has no run.json"),
        ("resume used --out other", "--out"),
        ("export nothing there", "does not exist"),
    ],
)
def test_a_wrong_command_line_is_explained(command, words, good, capsys):
    assert words in refusal(capsys, *command.split())


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"tasks": []}, "tasks is empty"),
        ({"tasks": {"prompt": ["one"]}}, "a list of tasks"),
        ({"tasks": ["one", {"text": "two"}]}, r"tasks\[1\]: this row has no prompt"),
        ({"tasks": ["tasks.jsonl", "a prompt"]}, "is a file, among tasks"),
        ({"reward": {"name": "math", "timout": 1}}, "no argument timout. Did you mean timeout?"),
        ({"reward": {"name": "math", "timeout": 0}}, "math.timeout: it should be greater than 0"),
        ({"reward": {"timeout": 1}}, "has arguments, but no name"),
        ({"reward": ["length", "length"]}, "two parts called length"),
        ({"tasks": lambda: 1 / 0}, "raised ZeroDivisionError"),
        ({"tasks": lambda: None}, "did not return tasks"),
        ({"reward": [len, 3]}, "should be a function"),
        ({"steps": True}, "should be a number"),
        ({"on_step": 3}, "Give it a function"),
        ({"on_step": lambda: None}, r"Make it take \(metrics\)"),
        ({"rollout.groups": 2}, r"groups goes inside the section rollout"),
    ],
)
def test_a_wrong_python_object_is_explained(wrong, words, good):
    with pytest.raises(burnish.BurnishError, match=words):
        burnish.train(**good | wrong)


def test_the_folder_of_a_run_is_refused_and_left_alone(settings, capsys):
    run = burnish.train(**settings | {"steps": 1})
    before = run.metrics()
    message = refusal(capsys, "train", "arithmetic", "--model", settings["model"], "--out", settings["out"])
    assert "already holds a run" in message
    assert "resume = true" in message
    assert "burnish resume" in refusal(capsys, "train", settings["out"])
    assert "Run that script again with resume=True" in refusal(capsys, "resume", settings["out"])
    assert run.metrics() == before
