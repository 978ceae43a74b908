"""Runs that are ended from outside: by kill -9, by a signal that asks, and by a full disk."""

import errno
import itertools
import os
import resource
import shutil
import signal
import threading
import time

import pytest

import burnish
from burnish.store.checkpoints import Checkpoints
from burnish.store.durable import PARTIAL
from tests.support.runs import (
    before_each_change,
    command,
    in_process,
    outcome,
    saved_steps,
    small_run,
    train_until,
    varied,
)

TENSOR_FILE = "rank0-00001.safetensors"


@pytest.fixture(scope="module")
def settings(model):
    return small_run(model, steps=2, checkpoint={"every": 1, "keep": 1}, eval={"hold_out": 1, "every": 0})


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return outcome(burnish.train(**settings, out=tmp_path_factory.mktemp("unbroken")).folder)


@pytest.fixture(scope="module")
def halfway(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("halfway")
    train_until(1, **settings, out=out)
    return out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def copy_every_state(settings, out, copies):
    """A kill leaves the folder just as it stands, so each copy is what one would have left.

    States that differ only inside something half written count as one.
    """
    seen = set()

    def copy(*_):
        names = [path.relative_to(out) for path in out.rglob("*")]
        whole = [name for name in names if ".partial" not in str(name) and (out / name).is_file()]
        state = (
            frozenset((name, (out / name).read_bytes()) for name in whole),
            frozenset(name for name in names if name.suffix == ".partial" and (out / name).is_dir()),
        )
        if out.exists() and state not in seen:
            seen.add(state)
            shutil.copytree(out, copies / f"{len(seen):03}")

    before_each_change(out, copy)
    burnish.train(**settings, out=out, resume=True)


@pytest.mark.slow
def test_whatever_a_kill_leaves_resumes_to_the_same_end(settings, unbroken, out, log, tmp_path, monkeypatch):
    assert in_process(log, copy_every_state, settings, out, tmp_path / "states").status == 0
    states = sorted((tmp_path / "states").iterdir())
    assert len(states) > 20
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed
    saved = 0
    for state in states:
        newest = Checkpoints(state / "checkpoints").newest_whole()
        assert newest >= saved, state
        saved = newest
        burnish.train(**settings, out=state, resume=True)
        assert outcome(state) == unbroken, state


@pytest.mark.slow
def test_a_kill_while_a_run_is_extended_never_mislabels_the_model(settings, unbroken, out, log, tmp_path):
    first = outcome(burnish.train(**settings | {"steps": 1}, out=out).folder)
    assert in_process(log, copy_every_state, settings, out, tmp_path / "states").status == 0
    weights = {1: first["model"]["model.safetensors"], 2: unbroken["model"]["model.safetensors"]}
    for state in (tmp_path / "states").iterdir():
        step = saved_steps(state)[-1]
        assert command("export", state, state / "newest") == 0
        assert (state / "newest/model.safetensors").read_bytes() == weights[step], state
        if command("export", state, state / "first", "--step", 1) == 0:
            assert (state / "first/model.safetensors").read_bytes() == weights[1], state


def train_and_die(settings, out, event, ending, nth):
    """Killed at a change to the folder. If that is a sync, the end of what was written has not arrived."""
    count = itertools.count(1)

    def die(what, path):
        if what == event and str(path).endswith(ending) and next(count) == nth:
            if what == "sync":
                os.truncate(path, path.stat().st_size - 20)
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_change(out, die)
    burnish.train(**settings, out=out)


@pytest.mark.parametrize(
    "moment",
    [
        pytest.param(("sync", TENSOR_FILE, 1), id="first save"),
        pytest.param(("sync", f"000002{PARTIAL}/tensors/{TENSOR_FILE}", 1), id="second save"),
        pytest.param(("shutil.rmtree", f"000001.old{PARTIAL}", 1), id="prune"),
        pytest.param(("sync", "metrics.jsonl", 2), id="metrics"),
        pytest.param(("sync", "evals.jsonl", 2), id="evaluation"),
        pytest.param(("sync", "model.safetensors", 1), id="model"),
    ],
)
def test_kill_9_in_the_middle_of_a_write(settings, unbroken, out, log, moment):
    assert in_process(log, train_and_die, settings, out, *moment).status == -signal.SIGKILL
    run = burnish.Run(out)
    assert run.status == "interrupted"
    assert all(run.episodes(row["step"]) for row in run.metrics())
    assert not run.model.exists()
    assert command("resume", out) == 0
    assert outcome(out) == unbroken


def resume_with_signal(out, number, moment):
    """Send a signal from a reward that then never returns, or at a change to the folder."""

    def send(*_):
        os.kill(os.getpid(), number)

    def hang(reply, task):
        send()
        threading.Event().wait()

    once = itertools.count()
    if moment == "reward":
        globals()["signalling"] = lambda *args: varied(*args) if next(once) else hang(*args)
        return command("resume", out, "--reward", "tests.integration.test_kill:signalling")
    before_each_change(out, lambda _, path: str(path).endswith(moment) and not next(once) and send())
    return command("resume", out, "--checkpoint.every", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "moment", "step"),
    [
        (signal.SIGINT, "reward", 1),
        (signal.SIGTERM, "reward", 1),
        (signal.SIGINT, f"step-000002.jsonl{PARTIAL}", 2),
        (signal.SIGTERM, f"step-000002.jsonl{PARTIAL}", 2),
    ],
)
def test_a_signal_saves_and_exits(halfway, unbroken, out, log, number, moment, step):
    shutil.copytree(halfway, out)
    ended = in_process(log, resume_with_signal, out, number, moment)
    assert ended.status == 128 + number
    assert ended.output.endswith(f"Saved at step {step}. To go on: burnish resume {out}\n")
    assert "Traceback" not in ended.output
    assert (burnish.Run(out).status, saved_steps(out)) == ("interrupted", [step])
    assert command("resume", out, "--reward", "tests.support.runs:varied") == 0
    assert outcome(out) == unbroken


def test_a_signal_during_the_last_save_lets_the_run_finish(halfway, unbroken, out, log):
    shutil.copytree(halfway, out)
    assert in_process(log, resume_with_signal, out, signal.SIGTERM, TENSOR_FILE).status == 143
    assert outcome(out) == unbroken


def resume_with_two_ctrl_c(out):
    def on_change(_, path):
        if path.name == f"step-000002.jsonl{PARTIAL}" and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))
        elif path.name == TENSOR_FILE:  # a disk that has stalled
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(3600)

    sent = []
    before_each_change(out, on_change)
    status = command("resume", out, "--checkpoint.every", 0)
    print("threads:", threading.active_count())
    return status


def test_a_second_ctrl_c_does_not_wait_for_the_save(halfway, unbroken, out, log):
    shutil.copytree(halfway, out)
    ended = in_process(log, resume_with_two_ctrl_c, out)
    assert ended.status == 130
    assert "Traceback" not in ended.output
    assert ended.output.endswith(f"Saved at step 1. To go on: burnish resume {out}\nthreads: 1\n")
    assert command("resume", out) == 0
    assert outcome(out) == unbroken


def fill_the_disk_at_each_write(halfway, copies):
    """Resume one copy after another. From a later write of the save each time, every write to it fails."""

    def refuse(event, path):
        nonlocal left
        if event in ("open", "os.mkdir", "os.rename", "sync") and "checkpoints" in path.parts:
            left -= 1
            if left < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = lambda _: None  # for speed
    before_each_change(copies, refuse)
    for allowed in itertools.count():
        left = float("inf")
        copy = shutil.copytree(halfway, copies / f"{allowed:03}")
        left = allowed
        if command("resume", copy) == 0:
            return


@pytest.mark.slow
def test_a_full_disk_at_any_write_of_a_save_loses_no_checkpoint(halfway, log, tmp_path):
    ended = in_process(log, fill_the_disk_at_each_write, halfway, tmp_path / "copies")
    assert ended.status == 0, ended.output
    *failed, _ = sorted((tmp_path / "copies").iterdir())
    assert len(failed) > 10
    assert ended.output.count("could not be written: No space left on device") == len(failed)
    for copy in failed:
        assert Checkpoints(copy / "checkpoints").damage(1) is None
        assert not list(copy.rglob("*.partial"))


def resume_with_a_file_limit(out, size, where):
    """The limit holds from the first change to `where`, since other files of a run may be larger."""
    before_each_change(out / where, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
    return command("resume", out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finished", "size", "where"), [(False, 1500, "episodes"), (False, 50_000, "checkpoints"), (True, 50_000, "model")]
)
def test_a_write_that_the_system_cuts_short_is_a_plain_error(halfway, unbroken, out, log, finished, size, where):
    shutil.copytree(halfway, out)
    assert not finished or command("resume", out) == 0
    ended = in_process(log, resume_with_a_file_limit, out, size, where)
    assert ended.status == 2
    assert f"error: {out / where}" in ended.output
    assert "File too large" in ended.output
    assert "Traceback" not in ended.output
    assert burnish.Run(out).model.exists() == finished
    assert command("resume", out) == 0
    assert outcome(out) == unbroken
