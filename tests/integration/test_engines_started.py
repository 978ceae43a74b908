"""Engines that are started for the user, the checks, and training against an engine."""

import asyncio
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import LlamaConfig

import burnish
from burnish.cli.check_engine import plain_logp
from burnish.cli.main import main
from burnish.core.errors import BurnishError
from burnish.core.targets import Scores
from burnish.samplers import setup
from burnish.samplers.launch import Launcher
from burnish.samplers.server import EngineNeeds
from burnish.samplers.settings import SamplerSettings
from burnish.samplers.sglang import Sglang as SglangRoutes
from burnish.samplers.vllm import Vllm as VllmRoutes
from tests.support.engine_rigs import NETWORKS, assert_exact, configured, once, rigged, until
from tests.support.engines import Sglang, Vllm
from tests.support.wiring import samplers_of


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.samplers.launch.cache_folder", lambda: tmp_path / "cache")


def interpreter(folder, script):
    path = folder / "python"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_started_engine_is_replaced_when_it_dies(model, tmp_path):
    """The process only notes how it was started. A stand-in in this one, which has torch already, serves for it."""
    note, starts = tmp_path / "note", []
    note.touch()
    python = interpreter(tmp_path, f'echo "$$ $VLLM_API_KEY $VLLM_SERVER_DEV_MODE $*" >> "{note}"; exec sleep 600')

    async def serve():
        await until(lambda: len(note.read_text().splitlines()) > len(starts))
        pid, key, development, *words = note.read_text().splitlines()[-1].split()
        after = dict(itertools.pairwise(words))
        raw, masks = after["--logprobs-mode"] != "processed_logprobs", "--return-sampling-mask" in words
        engine = stack.enter_context(Vllm(after["serve"], raw=raw, masks=masks, key=key, port=int(after["--port"])))
        engine.development = development == "1" and words[-1] == "--more"
        starts.append((int(pid), engine))

    def kill():
        os.kill(starts[-1][0], signal.SIGKILL)
        starts[-1][1].stop()

    async def play():
        await asyncio.gather(serve(), rig.load(0))
        await rig.load(1)
        kill()
        _, *calls = await asyncio.gather(serve(), *(rig.ask(seed=seed, temperature=0.5, top_k=9) for seed in range(3)))
        kill()
        with pytest.raises(BurnishError, match=r"(?s)cluster\.restarts allows.*engine\.log"):
            await rig.ask(top_k=9)
        return calls

    with contextlib.ExitStack() as stack:
        sampler = {"kind": "vllm", "python": python, "args": "--more"}
        config = configured(model, sampler=sampler, cluster={"restarts": 1}, rollout={"top_k": 9})
        rig = rigged(config, tmp_path / "shelf", stack)
        for call in rig.run(play()):
            assert_exact(call)
    assert [engine.model for _, engine in starts] == [str(tmp_path / "shelf" / name) for name in "01"]


def test_instances_have_the_users_environment_and_caches_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("USERS_OWN", "kept")
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
    told = "$USERS_OWN $SGLANG_RETURN_ORIGINAL_LOGPROB $DO_NOT_TRACK $SGLANG_CACHE_DIR $$ $*"
    settings = SamplerSettings(kind="sglang", python=interpreter(tmp_path, f'echo "{told}"; exec sleep 600'))
    launchers = [
        Launcher(SglangRoutes(), settings, EngineNeeds("float32", 64, False, False, False), "m") for _ in range(2)
    ]
    for launcher in launchers:
        launcher.start(None)
    wait_for(lambda: all(launcher.log.read_text() for launcher in launchers))
    first, second = (launcher.log.read_text().split() for launcher in launchers)
    for launcher in launchers:
        launcher.close()
    assert first[:3] == ["kept", "0", "1"] and first[3] != second[3] and first[first.index("--host") + 1] == "127.0.0.1"
    wait_for(lambda: is_gone(int(first[4])) and is_gone(int(second[4])))


@pytest.mark.slow
def test_an_engine_and_its_workers_end_when_we_are_killed(tmp_path):
    python = interpreter(tmp_path, f'sleep 600 & echo $$ $! > "{tmp_path}/pids"; wait')
    script = f"""
import time
from burnish.samplers import launch, server, settings, vllm
needs = server.EngineNeeds("float32", 64, False, False, False)
launcher = launch.Launcher(vllm.Vllm(), settings.SamplerSettings(kind="vllm", python={python!r}), needs, "m")
launcher.start(None)
time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}) as parent:
        try:
            wait_for(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        finally:
            parent.kill()
    wait_for(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


# In place of each engine's entry point: what its source does with the arguments that concern keys, and no more.
ENTRY_POINTS = {
    "vllm/entrypoints/cli/main.py": """
import asyncio, importlib, os, sys
module, name = sys.argv[sys.argv.index("--middleware") + 1].rsplit(".", 1)
async def routes(scope, receive, send): await send({"status": "served"})
async def send(message): print(message.get("status", message.get("type")), end=" ")
guarded, key = getattr(importlib.import_module(module), name)(routes), os.environ["VLLM_API_KEY"].encode()
for kind, given in [("http", b"Bearer " + key), ("http", None), ("http", b"Bearer " + key[:-1]), ("websocket", None)]:
    headers = [(b"authorization", given)] if given else []
    asyncio.run(guarded({"type": kind, "path": "/collective_rpc", "headers": headers}, None, send))
asyncio.run(guarded({"type": "lifespan"}, None, send))
print("done", flush=True), __import__("time").sleep(600)
""",
    "sglang/launch_server.py": """
import os, sys, time
if __name__ == "__main__":
    print(sys.argv[sys.argv.index("--api-key") + 1], os.environ["SGLANG_ADMIN_API_KEY"], "done", flush=True)
    time.sleep(600)
""",
}


@pytest.mark.parametrize("routes", [VllmRoutes, SglangRoutes])
def test_a_started_engine_asks_for_a_key_that_other_users_cannot_read(tmp_path, monkeypatch, routes):
    for name, source in ENTRY_POINTS.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(source)
        (tmp_path / name.partition("/")[0] / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    server = routes()
    launcher = Launcher(server, SamplerSettings(kind="vllm"), EngineNeeds("float32", 64, False, False, False), "m")
    with contextlib.closing(launcher):
        launcher.start(None)
        wait_for(lambda: "done" in launcher.log.read_text() or not launcher.alive)
        commands = [" ".join(each.cmdline()) for each in psutil.Process(launcher._child.pid).children(recursive=True)]
    refused = "401 http.response.body "
    due = f"served {refused * 2}websocket.close served" if routes is VllmRoutes else f"{server.key} {server.key}"
    assert launcher.log.read_text().startswith(f"{due} done")
    assert commands and not any(server.key in command for command in commands)
    assert launcher.log.parent.stat().st_mode & 0o077 == 0


def share_for_llama_8b(monkeypatch, server, context, free):
    """On a GPU of 80 GiB. Its weights take 15 GiB, and the cache of its whole context 16."""
    config = LlamaConfig(num_key_value_heads=8, num_hidden_layers=32, hidden_size=4096, num_attention_heads=32)
    files = SimpleNamespace(name="Llama", config=config, count_parameters=lambda: 8_030_261_248)
    monkeypatch.setattr(setup, "free_memory", lambda _: free * 2**30)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (free * 2**30, 80 * 2**30))
    return setup.memory_share(server, files, EngineNeeds("bfloat16", context, False, False, True), False, "cuda")


def test_an_engine_gets_room_for_its_whole_context_or_is_refused_with_one_that_fits(monkeypatch):
    share = partial(share_for_llama_8b, monkeypatch)
    assert share(VllmRoutes(), 8192, free=60) == 0.3
    assert 31 < 80 * share(VllmRoutes(), 131_072, free=60) < 35
    assert 31 < 60 * share(SglangRoutes(), 131_072, free=60) < 35
    with pytest.raises(BurnishError, match=r"131,072 tokens.*rollout\.max_episode_tokens to 32768 or less"):
        share(VllmRoutes(), 131_072, free=23)
    assert 19 < 80 * share(VllmRoutes(), 32_768, free=23) <= 23
    with pytest.raises(BurnishError, match="smaller model"):
        share(VllmRoutes(), 512, free=10)


@pytest.mark.parametrize(("args", "shares"), [("", ["0.42"]), ("--gpu_memory_utilization=0.6", ["0.3"])])
def test_the_share_is_chosen_once_and_only_if_the_user_gave_none(tmp_path, args, shares):
    settings = SamplerSettings(kind="vllm", python=interpreter(tmp_path, 'echo "$*"; exec sleep 600'), args=args)
    launcher = Launcher(VllmRoutes(), settings, EngineNeeds("float32", 64, False, False, True), "m", 0, [0.42].pop)
    with contextlib.closing(launcher):
        for _ in range(2):
            launcher.start(None)
            wait_for(launcher.log.read_text)
            assert re.findall(r"--gpu-memory-utilization (\S+)", launcher.log.read_text()) == shares
            assert launcher.log.read_text().strip().endswith(args)


def test_a_failed_start_shows_the_log(model, tmp_path):
    python = interpreter(tmp_path, "echo No module named vllm; exit 3")
    with contextlib.ExitStack() as stack, pytest.raises(BurnishError, match=r"(?s)did not start.*named vllm.*status 3"):
        once(rigged(configured(model, sampler={"kind": "vllm", "python": python}), tmp_path / "shelf", stack))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ({"url": "http://127.0.0.1:1"}, "url is for an engine"),
        ({"transfer": "broadcast"}, "transfer is for an engine"),
        ({"kind": "vllm", "max_batch": 8}, "max_batch is for the embedded sampler"),
        ({"kind": "vllm", "url": "http://127.0.0.1:1", "args": "-x"}, "args is for starting an engine"),
        ({"kind": "vllm", "url": ["http://127.0.0.1:1", "http://127.0.0.1:1/"]}, "twice"),
        ({"kind": "vllm", "url": "127.0.0.1:1"}, "begin with http"),
        ({"kind": "vllm", "api_key_env": "KEY"}, "key of its own"),
        ({"kind": "vllm", "url": "http://127.0.0.1:1", "api_key_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY, which is not set"),
        ({"kind": "sglang", "fp8": "block", "transfer": "broadcast"}, "by disk only"),
        ({"kind": "vllm", "transfer": "broadcast"}, "only over NCCL"),
        ({"kind": "vllm", "args": "--name 'open"}, "No closing quotation"),
        ({"kind": "vllm", "args": "--host=0.0.0.0"}, "--host, which burnish chooses"),
        ({"kind": "sglang", "args": "--admin-api-key k"}, "--admin-api-key, which burnish chooses"),
        ({"kind": "vllm", "python": "/no/such/python"}, "not a program"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, tmp_path, sampler, message):
    with contextlib.ExitStack() as stack, pytest.raises(BurnishError, match=message):
        rigged(configured(model, sampler=sampler), tmp_path, stack)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "raw", "temperature", "message"),
    [
        (Vllm, False, 0.97, None),
        (Vllm, True, 1.0, None),
        (Vllm, True, 0.97, "--logprobs-mode processed_logprobs"),
        (Sglang, True, 0.5, "SGLANG_RETURN_ORIGINAL_LOGPROB"),
    ],
)
def test_the_check_at_the_start_names_the_flag(model, tmp_path, kind, raw, temperature, message):
    async def score(role, targets):
        return Scores(plain_logp(NETWORKS[0], targets))

    async def start():
        await rig.load(0)
        await samplers_of(config, rig.files).check_engines(rig.sampler, score)
        await rig.load(1)
        with pytest.raises(BurnishError, match="is allowed"):
            await samplers_of(config, rig.files).check_engines(rig.sampler, score)

    with kind(model, raw=raw, old=True) as engine, contextlib.ExitStack() as stack:
        config = configured(model, sampler={"kind": kind.kind, "url": engine.url}, rollout={"temperature": temperature})
        rig = rigged(config, tmp_path, stack)
        with pytest.raises(BurnishError, match=message) if message else contextlib.nullcontext():
            rig.run(start())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "deaf", "failed"),
    [
        (Vllm, None, None),
        (Sglang, None, None),
        (Vllm, "/abort_requests", "abort"),
        (Vllm, "/collective_rpc", "weight change"),
        (Vllm, "/reset_prefix_cache", "weight change"),
    ],
)
def test_check_engine(model, tmp_path, capsys, monkeypatch, kind, deaf, failed):
    monkeypatch.setattr("burnish.cli.check_engine.LONG_REPLY", 80)
    with kind(model, old=True) as engine:
        engine.deaf, before = (deaf,), {name: x.clone() for name, x in engine.network.state_dict().items()}
        flags = ["--sampler.kind", kind.kind, "--sampler.url", engine.url, "--precision", "fp32"]
        status = main(["check-engine", model, *flags, "--out", str(tmp_path / "out")])
    shown = capsys.readouterr()
    assert status == (2 if failed else 0)
    assert f"The check of {failed} failed" in shown.err if failed else shown.out.count("ok  ") == 5
    assert all(tensor.equal(before[name]) for name, tensor in engine.network.state_dict().items())
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_training_against_an_engine(settings, kind):
    settings["rollout"] |= {"temperature": 0.8, "top_k": 40}
    with kind(settings["model"], masks=True, key="k") as engine, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEY", "k")
        run = burnish.train(**settings, sampler={"kind": kind.kind, "url": engine.url, "api_key_env": "KEY"})
    assert all(step["grad_norm"] > 0 and step["drift"] < 1e-4 for step in run.metrics())
    assert [set(run.episodes(step)[0].calls[0].versions) for step in (1, 2, 3)] == [{0}, {1}, {2}]


def test_a_run_does_not_start_on_an_engine_with_the_wrong_log_probabilities(settings):
    settings["rollout"] |= {"temperature": 0.5}
    with Vllm(settings["model"], raw=True) as engine, pytest.raises(BurnishError, match="processed_logprobs"):
        burnish.train(**settings, sampler={"kind": "vllm", "url": engine.url})
