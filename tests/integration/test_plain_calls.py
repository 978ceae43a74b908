"""A plain reward or tool gives what a direct call gives, and holds up nothing but other such calls."""

import asyncio
import bdb
import contextlib
import io
import itertools
import multiprocessing
import os
import pdb
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import burnish
from burnish.runtime import threads
from burnish.runtime.threads import Compute, call_user
from tests.support.runs import PATIENCE, in_process, outcome, saved_steps, small_run, varied
from tests.support.scripted import Scripted, play

FOREVER = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c"
LOOK = "<look>a</look>"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(threads, "INTERRUPT_SECONDS", 0.05)


@pytest.fixture
def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield connection


def with_an_alarm():
    """Return 1, or 0 after any error, as many graders do."""
    try:
        previous = signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        signal.signal(signal.SIGALRM, previous)
    except Exception:
        return 0
    return 1


def from_the(database):
    try:
        return database.execute("SELECT 1").fetchone()[0]
    except Exception:
        return 0


def looking(look, **settings):
    """Episodes that each call a tool once, and then answer."""
    settings = {"tools": [look], "reward": lambda reply, task: 1, "context": None} | settings
    return play(Scripted(lambda prompt: "ok" if "<result>" in prompt.partition("hi<|end|>")[2] else LOOK), **settings)


def results(episodes):
    return [message["content"] for episode in episodes for message in episode.messages if message["role"] == "tool"]


def test_every_kind_of_plain_function_runs_on_the_calling_thread_one_at_a_time(settings, database):
    alone, called = threading.Lock(), set()

    def bound(kind):
        assert alone.acquire(blocking=False)
        time.sleep(0.002)
        alone.release()
        called.add((kind, with_an_alarm(), from_the(database)))
        return 1

    def for_trl(completions):
        return [bound("trl")]

    settings |= {
        "reward": [lambda reply, task: bound("reward"), for_trl],
        "group_reward": lambda episodes, task: [bound("group")] * len(episodes),
        "curriculum": lambda progress, count: [progress.draw() for _ in range(count * bound("curriculum"))],
    }
    run = burnish.train(**settings | {"steps": 1}, on_step=lambda _: bound("on_step"))
    assert (run.metrics()[0]["reward"], run.metrics()[0]["failed"]) == (3, 0)
    assert called == {(kind, 1, 1) for kind in ("reward", "trl", "group", "curriculum", "on_step")}

    def look(word: str):
        return with_an_alarm() + from_the(database)

    assert results(looking(look, rollout={"group_size": 3})) == ["2"] * 3


def alarms():
    def ring(*_):
        raise TimeoutError

    def reward(reply, task):
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with contextlib.suppress(TimeoutError):
            time.sleep(3600)
        signal.alarm(3600)  # and forgets it
        return 1

    assert [episode.reward for episode in play(reward=reward, rollout={"group_size": 2})] == [1, 1]
    assert signal.alarm(0) == 0


def test_an_alarm_goes_off_in_its_function_and_never_after_it(tmp_path):
    ended = in_process(tmp_path / "log", alarms)
    assert ended.status == 0, ended.output


def test_debuggers_open_one_at_a_time_and_quitting_one_ends_the_run(monkeypatch):
    typed, shown = io.StringIO("p reply.text\nc\np reply.text\nq\n"), io.StringIO()

    def reward(reply, task):
        if typed.tell() < len(typed.getvalue()):
            pdb.Pdb(stdin=typed, stdout=shown, nosigint=True, readrc=False).set_trace()
        return 1

    with pytest.raises(bdb.BdbQuit):
        play(Scripted("a", "b"), reward=reward, rollout={"group_size": 2})
    assert [line for line in shown.getvalue().splitlines() if "'" in line] == ["(Pdb) 'a'", "(Pdb) 'b'"]


def test_concurrency_asks_for_that_many_threads():
    three, seen = threading.Barrier(3), set()

    def meet():
        seen.add(threading.current_thread())
        return three.wait(PATIENCE) >= 0

    def look(word: str):
        return meet()

    functions = {
        "reward": [lambda reply, task: meet(), lambda completions: [meet()]],
        "group_reward": [lambda episodes, task: [meet()]],
    }
    for setting, function in ((name, each) for name in functions for each in functions[name]):
        episodes = play(**{setting: {"name": function, "concurrency": 3}}, rollout={"groups": 9})
        assert ([episode.reward for episode in episodes], len(seen)) == ([1] * 9, 3)
        seen.clear()
    assert results(looking({"name": look, "concurrency": 3}, rollout={"groups": 6})) == ["true"] * 6


def test_a_function_with_a_parameter_of_that_name_is_still_given_it():
    assert play(reward={"name": lambda reply, task, concurrency: concurrency, "concurrency": 4})[0].reward == 4


async def waits(reply, task):
    return 1


@pytest.mark.parametrize(
    ("function", "count", "words"), [(waits, 2, "waits is async"), (varied, 0, "from 1"), (varied, True, "from 1")]
)
def test_a_concurrency_that_means_nothing_is_refused(function, count, words):
    with pytest.raises(burnish.BurnishError, match=words):
        play(reward={"name": function, "concurrency": count})


def test_a_function_that_needs_the_calling_thread_is_refused_another_although_it_catches_the_error(database):
    def look(word: str):
        return database.execute("SELECT 1").fetchone()

    with pytest.raises(burnish.BurnishError, match=r"^look uses a SQLite connection.* Remove concurrency"):
        looking({"name": look, "concurrency": 2})
    with pytest.raises(burnish.BurnishError, match=r"uses a SQLite connection.* Remove concurrency"):
        play(group_reward={"name": lambda episodes, task: [from_the(database)], "concurrency": 2})
    with pytest.raises(burnish.BurnishError, match=r"sets an alarm.* Remove concurrency"):
        play(reward={"name": lambda reply, task: with_an_alarm(), "concurrency": 2})
    with ThreadPoolExecutor(1) as pool, pytest.raises(burnish.BurnishError, match=r"an alarm.* from the main thread"):
        pool.submit(play, reward=lambda reply, task: with_an_alarm()).result(PATIENCE)


def test_off_the_main_thread_the_calling_thread_is_still_the_callers():
    def cell():
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            return play(reward=lambda reply, task: from_the(database))[0].reward

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cell).result(PATIENCE) == 1


@pytest.mark.slow
def test_sampling_and_the_gateway_go_on_during_a_call(settings):
    async def env(chat, task):
        def ask_the_policy():
            client = openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key, timeout=PATIENCE, max_retries=0)
            said = client.chat.completions.create(model=chat.model, messages=[{"role": "user", "content": "hi"}])
            return said.usage.completion_tokens > 0

        return await call_user(ask_the_policy)

    assert burnish.train(**settings | {"reward": None, "env": env, "steps": 1}).metrics()[0]["reward"] == 1


def test_tensor_work_leaves_the_calling_thread_only_while_it_has_to():
    compute, done, prepared = Compute(), threading.Event(), []

    async def main():
        before = await compute(threading.current_thread)
        call = asyncio.create_task(call_user(done.wait, PATIENCE))
        await asyncio.sleep(0)
        during = await compute(threading.current_thread)
        pinned = asyncio.create_task(compute.on_calling_thread(threading.current_thread))
        await asyncio.sleep(0.2)
        done.set()
        return before, during, await call, await pinned, await compute(threading.current_thread)

    with threads.on_each_tensor_thread(lambda: prepared.append(threading.current_thread())):
        before, during, answered, pinned, after = compute.run(main())
    assert before is pinned is after is threading.current_thread() is not during
    assert answered and prepared == [during] and not during.is_alive()


def test_where_episodes_overlap_an_update_a_call_does_not_wait_for_it():
    compute, called = Compute(), threading.Event()
    compute.overlaps = True

    async def main():
        await call_user(time.sleep, 0)
        update = asyncio.create_task(compute(called.wait, PATIENCE))
        await asyncio.sleep(0.1)
        await call_user(called.set)
        return await update

    assert compute.run(main())


@pytest.mark.slow
def test_a_run_is_the_same_whichever_thread_did_its_tensor_work(model, tmp_path, monkeypatch):
    usual = burnish.train(**small_run(model, steps=2, threads=2), out=tmp_path / "usual")
    monkeypatch.setattr(Compute, "overlaps", property(lambda _: True, lambda *_: None), raising=False)
    seen = set()
    hook = torch.nn.modules.module.register_module_forward_pre_hook
    with hook(lambda *_: seen.add((threading.current_thread().name, torch.get_num_threads()))):
        moved = burnish.train(**small_run(model, steps=2, threads=2), out=tmp_path / "moved")
    assert ("tensor work", 2) in seen and outcome(moved.folder) == outcome(usual.folder)


@pytest.mark.slow
def test_time_in_the_queue_is_on_no_clock():
    def look(word: str):
        time.sleep(0.15)
        return "seen"

    episodes = looking(look, chat={"tool_seconds": 1}, rollout={"group_size": 16, "max_seconds": 1})
    assert results(episodes) == ["seen"] * 16
    assert {(episode.outcome, episode.reply) for episode in episodes} == {("finished", "ok")}
    slowly = {"group_reward": lambda episodes, task: [look("a") == "seen"]}
    assert [episode.reward for episode in play(**slowly, rollout={"groups": 10, "max_seconds": 1})] == [1] * 10


def stubbornly():
    for _ in range(2):
        with contextlib.suppress(BaseException):
            time.sleep(3600)
    time.sleep(3600)


HANGS = {"asleep": lambda: time.sleep(3600), "holding the interpreter": lambda: eval("9**9**9"), "deaf": stubbornly}


@pytest.mark.slow
@pytest.mark.parametrize("how", HANGS)
def test_a_tool_that_hangs_is_ended_and_the_next_call_has_the_calling_thread(how):
    calls = itertools.count()

    def look(word: str):
        return with_an_alarm() if next(calls) else HANGS[how]()

    episodes = looking(look, chat={"tool_seconds": 0.5}, rollout={"group_size": 3})
    assert results(episodes) == ["Error: look ran out of time.", "1", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("table", [{}, {"concurrency": 1}])
@pytest.mark.parametrize("setting", ["reward", "group_reward"])
def test_max_seconds_bounds_a_reward_that_hangs(setting, table):
    calls, released = itertools.count(), threading.Event()

    def grade(given, task):
        next(calls) or released.wait()
        return [1] if setting == "group_reward" else 1

    episodes = play(**{setting: {"name": grade, **table}}, rollout={"groups": 3, "max_seconds": 0.4})
    released.set()
    assert [(episode.failure, episode.reward) for episode in episodes] == [("timeout", None), (None, 1), (None, 1)]


def test_a_stall_names_the_group_reward():
    with pytest.raises(burnish.BurnishError, match="a group of task 0 waits for group_reward"):
        play(group_reward=lambda episodes, task: time.sleep(3600), rollout={"stall_minutes": 0.005})


def test_later_calls_go_on_without_one_that_nothing_can_interrupt(database, monkeypatch, caplog):
    monkeypatch.setattr(threads, "INTERRUPTIONS", 2)
    calls = itertools.count()

    def look(word: str):
        return database.interrupt() or "freed" if next(calls) else database.execute(FOREVER)

    episodes = looking(look, chat={"tool_seconds": 0.5}, rollout={"group_size": 2})
    assert results(episodes) == ["Error: look ran out of time.", "freed"]
    assert "look still runs, and cannot be interrupted" in caplog.text


class TimedOut(BaseException):
    pass


@pytest.mark.parametrize("setting", ["reward", "group_reward"])
def test_an_exception_of_any_class_is_a_failure_and_never_a_zero(setting):
    calls = itertools.count()

    def grade(given, task):
        if not next(calls):
            raise TimedOut
        return [1] if setting == "group_reward" else 1

    functions = {"group_reward": lambda episodes, task: [0], setting: grade}
    episodes = play(**functions, rollout={"groups": 2})
    assert [(episode.failure, episode.reward) for episode in episodes] == [("TimedOut", None), (None, 1)]


@pytest.mark.slow
def test_long_waits_are_named_once_with_their_cure(settings, caplog):
    def slow(reply, task):
        time.sleep(0.1)
        return len(reply)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("burnish.report.findings.LONG_WAIT_SHARE", 0.01)  # for a busy machine, whose steps are long
        burnish.train(
            **settings | {"reward": {"name": slow, "concurrency": 8}, "steps": 1, "out": settings["out"] + "2"}
        )
        assert "concurrency" not in caplog.text
        burnish.train(**settings | {"reward": slow, "steps": 2})
    assert ["waiting for slow" in said for said in caplog.messages if "concurrency" in said] == [True]


def signalled_in_step_2(settings, out, how, numbers):
    threads.INTERRUPT_SECONDS, stepped = 0.1, []

    def send(parent):
        for number in numbers:
            time.sleep(0.5)
            os.kill(parent, number)
        os._exit(0)

    def reward(reply, task):
        if stepped and not os.fork():
            send(os.getppid())
        if stepped:
            HANGS[how]() if how in HANGS else sqlite3.connect(":memory:").execute(FOREVER)
        return varied(reply, task)

    with contextlib.suppress(KeyboardInterrupt):
        burnish.train(**settings | {"reward": reward}, out=out, on_step=stepped.append)
    return 130


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "numbers"),
    [
        ("holding the interpreter", [signal.SIGTERM]),
        ("deaf", [signal.SIGINT]),
        ("in compiled code", [signal.SIGTERM]),
        ("in compiled code", [signal.SIGINT] * 2),
    ],
)
def test_a_signal_saves_and_ends_the_run_whatever_a_reward_does(model, tmp_path, how, numbers):
    settings = small_run(model, eval={}, rollout={"groups": 1, "group_size": 2, "max_tokens": 2})
    ended = in_process(tmp_path / "log", signalled_in_step_2, settings, tmp_path / "run", how, numbers)
    assert (ended.status, saved_steps(tmp_path / "run")) == (128 + numbers[0], [1]), ended.output


def test_a_process_that_a_reward_forks_can_be_terminated_and_the_run_goes_on(settings, request):
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray leaves a handler of its own in a process.
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, previous))

    def reward(reply, task):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(PATIENCE,))
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    run = burnish.train(
        **settings | {"reward": reward, "steps": 1, "rollout": {"groups": 1, "group_size": 2, "max_tokens": 1}}
    )
    assert (run.status, run.metrics()[0]["reward"]) == ("finished", -signal.SIGTERM)
