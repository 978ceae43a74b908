import json
import multiprocessing
import os
import shutil
import signal
import threading
import tomllib

import psutil
import pytest

import burnish
from burnish.cli.main import main
from burnish.core.errors import BurnishError
from tests.support.runs import command, files, in_process, small_run, varied


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    return burnish.train(**small_run(model, steps=2), out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def test_the_layout_and_the_resolved_config(run):
    assert sorted(path.name for path in run.folder.glob("[!.]*")) == [
        *("checkpoints", "config.toml", "episodes", "evals.jsonl", "metrics.jsonl", "model", "run.json", "tasks"),
        *("trained-on.npz", "vocabulary.json"),
    ]
    assert json.loads((run.folder / "run.json").read_text())["format"] == 2
    stored = tomllib.loads((run.folder / "config.toml").read_text())
    assert stored["learner"]["token_budget"] == run.config.learner.token_budget > 0
    assert stored["sampler"]["cache_tokens"] == run.config.sampler.cache_tokens > 0


def test_the_metrics_agree_with_the_episodes(run):
    assert [row["step"] for row in run.metrics()] == [1, 2]
    for row in run.metrics():
        episodes = run.episodes(row["step"])
        assert {"loss", "grad_norm", "seconds", "drift", "lag"} <= row.keys()
        assert row["reward"] == pytest.approx(sum(episode.reward for episode in episodes) / 6)
        assert row["sampled_tokens"] == sum(len(call.sampled_ids) for episode in episodes for call in episode.calls)
        assert all(episode.task == {"prompt": f"task {episode.task_id}"} for episode in episodes)
    assert [episode.task["prompt"] for episode in run.episodes(0, evaluation=True)] == ["held", "out"]
    with pytest.raises(BurnishError, match="Choose from 1 to 2"):
        run.episodes(3)


def test_a_forked_conversation_reads_back_as_it_was_played(model, out):
    played = []

    async def play(chat, task):
        await chat.ask(task["prompt"])
        await chat.fork().ask("aside \N{LINE SEPARATOR}é", stop=["x"])
        return {"a": varied(await chat.ask("again"), task)}

    def remember(episodes, task):
        played.extend(episodes)
        return [0] * len(episodes)

    def view(episode):
        calls = [(call.context_ids, call.sampled_ids, call.sampler_logp, call.sampling) for call in episode.calls]
        return repr((episode.task, episode.messages, episode.rewards, episode.reward, episode.outcome, calls))

    run = burnish.train(**small_run(model, steps=1, reward=None, eval={}), env=play, group_reward=remember, out=out)
    assert sorted(map(view, run.episodes(1))) == sorted(map(view, played))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", '{"format": 3, "status": "finished"}', "Upgrade burnish"),
        ("run.json", "", "run.json is damaged"),
        ("run.json", '{"format": 1}', "run.json is damaged"),
        ("config.toml", "steps = ", "not valid TOML"),
        ("metrics.jsonl", '{"step": 1}\n{"st\n', "line 2 is damaged"),
        ("metrics.jsonl", "[]\n", "line 1 is damaged"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(run, out, capsys, name, text, message):
    shutil.copytree(run.folder, out)
    (out / name).write_text(text)
    before = files(out)
    assert command("resume", out) == 2
    assert message in capsys.readouterr().err
    assert files(out) == before


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "download.partial", "run.json"])
def test_a_folder_of_other_files_is_refused(model, out, name, resume):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(BurnishError, match="not a run"):
        burnish.train(**small_run(model), out=out, resume=resume)
    assert files(out) == {name: b"mine"}


def test_a_used_folder_is_refused(model, run):
    with pytest.raises(BurnishError, match="already holds a run"):
        burnish.train(**small_run(model), out=run.folder)


def test_a_start_that_failed_leaves_the_folder_free(model, out):
    with pytest.raises(BurnishError):
        burnish.train(**small_run(model, reward=lambda reply, task: 1 / 0), out=out)
    assert burnish.Run(out).status == "failed"
    run = burnish.train(**small_run(model, steps=1, seed=5, eval={}), out=out)
    assert (run.status, run.config.seed, run.evals()) == ("finished", 5, [])
    assert [path.name for path in (out / "tasks").iterdir()] == ["tasks.jsonl"]


@pytest.mark.slow
def test_a_second_writer_is_refused_while_readers_are_not(model, tmp_path, out):
    def intrude(_):
        before = files(out)
        ended = in_process(tmp_path / "log", command, "resume", out)
        assert ended.status == 2
        assert "Another process is writing" in ended.output
        with pytest.raises(BurnishError, match="being written by another process"):
            burnish.train(**small_run(model), out=out)
        assert (burnish.Run(out).status, len(burnish.Run(out).metrics())) == ("running", 1)
        assert files(out) == before

    assert burnish.train(**small_run(model, steps=1), out=out, on_step=intrude).status == "finished"


def die_leaving_a_worker(settings, out):
    def on_step(_):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        worker = context.Process(target=lambda: (started.set(), threading.Event().wait(120)))
        worker.start()
        started.wait()
        print(worker.pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    burnish.train(**settings, out=out, on_step=on_step, quiet=True)


def test_a_worker_that_outlives_a_killed_run_does_not_hold_its_lock(model, tmp_path, out):
    ended = in_process(tmp_path / "log", die_leaving_a_worker, small_run(model), out)
    worker = psutil.Process(int(ended.output.splitlines()[-1]))  # A finding is logged before it.
    try:
        assert burnish.Run(out).status == "interrupted"
    finally:
        worker.kill()


@pytest.mark.slow
def test_resuming_a_start_that_failed_uses_its_stored_tasks(model, out, tmp_path):
    (tmp_path / "mend.py").write_text("def reward(reply, task): return None")
    with pytest.raises(BurnishError, match="could be scored"):
        burnish.train(model=model, tasks=["a"], reward=f"{tmp_path}/mend.py:reward", out=out, steps=1)
    (tmp_path / "mend.py").write_text("def reward(reply, task): return len(reply)")
    assert main(["resume", str(out), "--rollout.max-tokens", "2"]) == 0
    assert burnish.Run(out).episodes(1)[0].task == {"prompt": "a"}
