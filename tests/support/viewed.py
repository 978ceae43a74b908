"""What the viewer's tests share: a run with known contents, a server, and a browser."""

import asyncio
import contextlib
import io
import shutil
import threading
from types import SimpleNamespace

import tomli_w
from aiohttp import web
from PIL import Image
from playwright.sync_api import sync_playwright
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from burnish.core.images import Picture, Placed
from burnish.core.records import Call, Episode, Group, Sampling
from burnish.store.episodes import encode_groups, write_vocabulary
from burnish.store.folder import RunFolder
from burnish.store.writer import RunWriter
from burnish.viewer.reading import Confined
from burnish.viewer.server import Routes, listen

MARKUP = "</script><script>window.ran=1</script><!--<script><img src=x onerror='window.ran=1'><b id=made>&amp;"
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
BYTES = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
BYTES.pre_tokenizer, BYTES.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
TASKS = ("Name a fruit.", "Name a Café.", "Name a river.")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(context, reply, **more):
    ids = BYTES.encode(reply).ids
    logp = [-2.0 * (at == 1) for at in range(len(ids))]
    return Call(BYTES.encode(context).ids, Sampling(200), ids, logp, [0] * len(ids), stop_reason="token", **more)


def groups_of(step):
    """Two of the three tasks, four episodes each. Member m earns m + step / 10."""

    def member(draw, number):
        prompt, reply = TASKS[draw % 3], f"s{step} m{number}" + "!" * number
        learnt = {"advantage": [number - 1.5], "drift": [0.1] + [0.0] * (len(reply) - 1), "masked": [2]}
        messages, calls = [said("user", prompt), said("assistant", reply)], [call(prompt, reply, learnt=learnt)]
        outcome = "truncated" if number == 3 else "finished"
        return Episode({"prompt": prompt}, draw % 3, draw, messages, calls, reward=number + step / 10, outcome=outcome)

    return [Group(draw % 3, [member(draw, number) for number in range(4)]) for draw in (2 * step, 2 * step + 1)]


def awkward_groups():
    """Markup wherever text can stand, with a picture, a tool and a branch; and an episode that failed."""
    Image.new("RGB", (24, 16), "red").save(file := io.BytesIO(), "PNG")
    picture = Picture(file.getvalue())
    prompt = said("user", [{"type": "image", "image": picture}, {"type": "text", "text": f"prompt {MARKUP}"}])
    used = {"type": "function", "function": {"name": MARKUP, "arguments": {"query": "looked up"}}}
    messages = [prompt, said("assistant", "", tool_calls=[used]), said("tool", f"result {MARKUP}", name=MARKUP)]
    messages.append(said("assistant", f"reply {MARKUP}", reasoning_content=f"thought {MARKUP}"))
    first = call("see####this", "é tool", media=(Placed(3, 7, picture),))
    calls = [first, call(f"result {MARKUP}", f"reply {MARKUP}", parent=first, shared=11, fork="edit")]
    whole = Episode({"prompt": [prompt], "seed": 2**60 + 1}, 0, 0, messages, calls, {MARKUP: 1.0}, 1.0, domain=MARKUP)
    whole.branches, whole.logs = [[prompt, said("assistant", "another way")]], {MARKUP: float("nan")}
    failed = Episode({"prompt": [prompt]}, 0, 0, [prompt], domain=MARKUP)
    failed.fail(MARKUP, f"error {MARKUP}")
    failed.traceback = f"traceback {MARKUP}"
    return [Group(0, [whole, failed])]


def figures(step):
    times = {"seconds": 4.0, "seconds/sampling": 3.0, "seconds/learning": 1.0}
    counts = {"episodes": 8, "sampled_tokens": 52, "failed": 0, "constant_groups": 0.0}
    return {"step": step, "reward": 1.5 + step / 10, f"log/{MARKUP}": 1.0, **counts, **times}


@contextlib.contextmanager
def writing(path, steps=10, changed=(), **settings):
    """A run that is still going on. `changed` replaces figures of every step, and may be a function of the step."""
    with RunWriter(RunFolder(path)) as writer:
        layer = {"method": "grpo", "steps": 20, "model": MARKUP, "optim": {"lr": 1e-5}} | settings
        writer.begin(tomli_w.dumps(layer), fingerprints={})
        write_vocabulary(path, SimpleNamespace(backend_tokenizer=BYTES, get_vocab=BYTES.get_vocab))
        for step in range(1, steps + 1):
            writer.log(
                figures(step) | dict(changed(step) if callable(changed) else changed), encode_groups(groups_of(step))
            )
        for step, reward in ((0, 0.2), (steps, 0.7)):
            scores = {"step": step, "reward": reward, "low": reward - 0.1, "high": reward + 0.1, "tasks": 50}
            writer.log(scores, encode_groups(awkward_groups()), evaluation=True)
        yield writer


def written(path, *args, **settings):
    with writing(path, *args, **settings) as writer:
        writer.note(status="finished")
    return path


@contextlib.contextmanager
def serving(*runs, host="127.0.0.1"):
    """It listens on loopback, whatever `host` it is told that it has. Gives the address that would be printed."""
    routes = Routes(list(map(Confined, runs)), host)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(routes.application())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    with listen("127.0.0.1", 0) as listener, contextlib.closing(loop):
        loop_does = lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()  # noqa: E731
        thread.start()
        loop_does(runner.setup())
        loop_does(web.SockSite(runner, listener).start())
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/?token={routes.token}"
        finally:
            loop_does(runner.cleanup())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*QUIET.split(), "--disable-sync"])
        with contextlib.closing(browser):
            yield browser
