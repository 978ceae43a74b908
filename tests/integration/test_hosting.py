"""Where `train` may be called from, and how it ends when something inside it fails."""

import asyncio
import gc
import os
import runpy
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import burnish
from burnish.learner.optimiser import Optimiser
from tests.support.runs import PATIENCE, files, in_process, outcome, saved_steps, small_run

SCRIPT = """
import burnish

def reward(reply, task):
    return sum(map(ord, reply)) % 17 / 17

burnish.train(**{settings!r} | {{"reward": reward, "out": "it's a run"}})
"""


@pytest.fixture(scope="module")
def settings(model):
    return small_run(model, steps=2)


@pytest.fixture(scope="module")
def usual(settings, tmp_path_factory):
    return outcome(burnish.train(**settings, out=tmp_path_factory.mktemp("usual")).folder)


def run_script(path):
    os.chdir(path.parent)
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.slow
def test_a_plain_script_trains_and_its_last_two_lines_load_the_model_without_burnish(settings, usual, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(settings=settings))
    trained = in_process(tmp_path / "log", run_script, tmp_path / "script.py")
    assert trained.status == 0
    assert outcome(tmp_path / "it's a run") == usual
    lines = [line.strip() for line in trained.output.splitlines()[-2:]]
    use = "print(generate([{'role': 'user', 'content': 'hello'}], max_new_tokens=2)[0]['generated_text'][-1]['role'])"
    words = [sys.executable, "-c", "\n".join(["import sys; sys.modules['burnish'] = None", *lines, use])]
    loaded = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert loaded.stdout == "assistant\n", loaded.stderr


def test_in_a_notebook_whose_event_loop_is_running(settings, usual, tmp_path):
    async def cell():
        loop = asyncio.get_running_loop()
        burnish.train(**settings, out=tmp_path)
        assert asyncio.get_running_loop() is loop

    asyncio.run(cell())
    assert outcome(tmp_path) == usual


def test_in_another_thread(settings, usual, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(burnish.train, **settings, out=tmp_path).result(PATIENCE)
    assert outcome(tmp_path) == usual


def test_the_caller_gets_its_process_back_as_it_was(settings, usual, tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist(), Path.cwd()

    with torch.no_grad():
        before = state()
        run = burnish.train(**settings | {"threads": 2, "steps": 1, "eval": {}}, out=tmp_path)
        assert state() == before
    assert run.metrics()[0]["grad_norm"] == pytest.approx(usual["metrics"][0]["grad_norm"])


def test_a_run_frees_its_model(settings, tmp_path):
    def parameters():
        gc.collect()
        return sum(type(item) is torch.nn.Parameter for item in gc.get_objects())

    before = parameters()
    burnish.train(**settings, out=tmp_path)
    assert parameters() <= before


def test_on_step_sees_every_step_on_the_callers_thread(settings, tmp_path):
    seen = []

    def on_step(metrics):
        seen.append((dict(metrics), threading.current_thread()))
        metrics.clear()
        return 17  # as file.write would

    run = burnish.train(**settings, out=tmp_path, on_step=on_step)
    expected = [
        row | {"eval_reward": scores["reward"]} for row, scores in zip(run.metrics(), run.evals()[1:], strict=True)
    ]
    assert seen == [(row, threading.current_thread()) for row in expected]
    assert run.status == "finished"


async def stop_later(metrics):
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "on_step", [lambda _: True, lambda _: np.float64(1) > 0, lambda _: torch.ones(()) > 0, stop_later]
)
def test_on_step_ends_the_run_cleanly(model, tmp_path, on_step):
    run = burnish.train(**small_run(model, eval={"hold_out": 1, "every": 0}), out=tmp_path, on_step=on_step)
    assert (run.status, saved_steps(tmp_path), [row["step"] for row in run.evals()]) == ("stopped", [1], [0, 1])
    assert "model.safetensors" in files(run.model)


@pytest.mark.parametrize(("error", "status"), [(KeyError, "failed"), (SystemExit, "interrupted")])
def test_an_error_in_on_step_reaches_the_caller_with_the_run_saved(settings, tmp_path, error, status):
    def on_step(_):
        raise error("mine")

    with pytest.raises(error, match="mine"):
        burnish.train(**settings, out=tmp_path, on_step=on_step)
    assert (burnish.Run(tmp_path).status, saved_steps(tmp_path)) == (status, [1])


def break_after_step_1(settings, out, part):
    def fail(*_):
        if part == "optimiser" or torch.is_grad_enabled() == (part == "learner"):
            raise RuntimeError(f"the {part} broke")

    register = torch.nn.modules.module.register_module_forward_pre_hook
    register = (lambda fail: setattr(Optimiser, "update", fail)) if part == "optimiser" else register
    burnish.train(**settings, out=out, checkpoint={"best": False}, on_step=lambda _: register(fail))


# Once an update has begun, the weights are no longer those of step 1, and must not be saved as such.
@pytest.mark.slow
@pytest.mark.parametrize(("part", "saved"), [("sampler", [1]), ("learner", [1]), ("optimiser", [])])
def test_a_failure_inside_reaches_the_caller(settings, usual, tmp_path, part, saved):
    out = tmp_path / "run"
    ended = in_process(tmp_path / "log", break_after_step_1, settings, out, part)
    assert ended.status == 1
    assert ended.output.endswith(f"RuntimeError: the {part} broke\n")
    assert (burnish.Run(out).status, saved_steps(out)) == ("failed", saved)
    burnish.train(out=out, resume=True)
    assert outcome(out) == usual


def block_the_loop_in_step_2(settings, out):
    blocking = []

    async def play(chat, task):
        if blocking:
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()
        return len(await chat.ask(task["prompt"]))

    burnish.train(**settings | {"reward": None, "env": play}, out=out, on_step=blocking.append)


@pytest.mark.slow
def test_a_signal_saves_even_while_a_users_function_blocks_the_loop(settings, tmp_path):
    ended = in_process(tmp_path / "log", block_the_loop_in_step_2, settings, tmp_path / "run")
    assert (ended.status, saved_steps(tmp_path / "run")) == (143, [1]), ended.output
