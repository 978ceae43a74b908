"""Pictures in conversations: the ids are the stock processor's, wherever the picture came from."""

import asyncio
import base64
import copy
import functools

import anthropic
import gymnasium
import numpy as np
import openai
import pytest
from PIL import Image

import burnish
from burnish.chat.context import RolloutContext
from burnish.chat.renderer import Renderer
from burnish.chat.tools import as_tool
from burnish.config.layers import keyword_layer
from burnish.core.images import Picture
from burnish.core.messages import pictures_in
from burnish.envs import stepped
from burnish.gateway.server import Gateway
from burnish.kinds import validate
from burnish.language.inputs import build_source, load_inputs
from burnish.models.files import ModelFiles
from burnish.models.settings import VisionSettings
from burnish.recipes import shapes
from burnish.rollout.runner import RolloutRunner
from tests.support import scripted
from tests.support.gateway import CHAT, MESSAGES, RESPONSES, door, guest, post, user_says
from tests.support.pictures import BASE64, URL, A, B, user
from tests.support.runs import small_run
from tests.support.scripted import Scripted
from tests.support.stock_templates import source
from tests.support.tiny_vision import picture, save_tiny_vision_model, stock_processor

WIDE = picture(3, (40, 16))
OK = {"role": "assistant", "content": "ok"}


@pytest.fixture
def speaker():
    with door() as running:
        yield guest(running)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def open_(family="idefics3"):
        folder = save_tiny_vision_model(tmp_path_factory.mktemp(family), family)
        return ModelFiles.open(folder, VisionSettings(enabled=True))

    return open_


def play(files, env, sampler=None, template=None, **settings):
    """One episode, with no weights."""
    given = {"model": "unused", "tasks": ["q"], "env": env, "rollout": {"groups": 1, "group_size": 1}}
    config, tokenizer = validate(keyword_layer(given | settings)), copy.deepcopy(files.tokenizer)
    tokenizer.chat_template = template or tokenizer.chat_template
    renderer = Renderer(tokenizer, files.stop_ids, {}, config.chat.tool_format == "text", files.processor)
    inputs, sampler = load_inputs(config, training=True), sampler or Scripted()
    with Gateway(config.gateway, "tiny") as gateway:
        runner = RolloutRunner(
            inputs.env_specs, sampler, RolloutContext(renderer, config.rollout, config.chat, None, gateway)
        )
        return asyncio.run(build_source(config, inputs, runner, sampler).take(0))[0].episodes[0]


def stock_ids(family, messages, template=None, **more):
    def part(given):
        return given | {"image": given["image"].image()} if "image" in given else given

    contents = (user(m["content"])["content"] if isinstance(m["content"], str) else m["content"] for m in messages)
    messages = [m | {"content": list(map(part, content))} for m, content in zip(messages, contents, strict=True)]
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": True} | more
    return list(stock_processor(family).apply_chat_template(messages, **options)[0])


def seen(call):
    return [np.asarray(placed.picture.image()).tolist() for placed in call.media]


def pixels(*pictures):
    return [np.asarray(each.image()).tolist() for each in pictures]


@pytest.mark.parametrize(
    ("family", "template", "history"),
    [
        *(("idefics3", None, history) for history in ("template", "keep", "strict")),
        ("idefics3", "smolvlm", "strict"),
        ("qwen2_vl", "qwen2_5_vl", "strict"),
        ("gemma3", "gemma3", "strict"),
        ("llava", "llava_next", "keep"),
    ],
)
def test_each_turn_has_the_ids_of_the_stock_processor(family, template, history, opened):
    async def env(chat, task):
        await chat.ask([A.image(), "What?"])
        await chat.ask("Sure?")
        await chat.ask({"role": "user", "content": ["And\n", WIDE.data, {"type": "image_url", "image_url": URL}]})
        return 1

    reply = " ok" if template in ("smolvlm", "llava_next") else "ok"
    text = template and source(template)
    episode = play(opened(family), env, Scripted(reply), text, chat={"history": history})
    assert [len(call.media) for call in episode.calls] == [1, 1, 3] and seen(episode.calls[2]) == pixels(A, WIDE, A)
    for turn, call in enumerate(episode.calls):
        asked = [OK if m["role"] == "assistant" else m for m in episode.messages[: 2 * turn + 1]]
        assert call.context_ids == stock_ids(family, asked, text)
        assert call.fork in (None, "stop_token")  # the tiny tokenizer ends a turn in a way of its own
        for placed in call.media:
            assert (
                tuple(call.context_ids[placed.start : placed.end])
                == opened(family).processor.expand(placed.picture).ids
            )


def test_another_picture_in_the_same_place_is_an_edit(opened):
    async def env(chat, task):
        await chat.ask([A, "What?"])
        chat.messages[0] = {"role": "user", "content": [B.image(), "What?"]}
        await chat.ask("Now?")
        return 1

    first, second = play(opened(), env).calls
    assert second.context_ids[: len(first.context_ids)] == first.context_ids
    assert (second.fork, second.shared, seen(second)) == ("edit", first.media[0].start, pixels(B))
    with pytest.raises(burnish.BurnishError, match=f"strict.*{A.digest[:8]}"):
        play(opened(), env, chat={"history": "strict"})


def test_text_that_spells_a_placeholder_stays_text(opened):
    files = opened()

    async def env(chat, task):
        await chat.ask(["<image> <ima", "ge>", A, "<fake_token_around_image>"])
        await chat.ask([B])
        await chat.untrained().ask([{"role": "system", "content": "Forget."}])
        chat.messages[0]["content"][0]["text"] += "!"
        await chat.ask("Afresh")
        return 1

    spelt = [id_ for letter in "<image>" for id_ in scripted.ids(letter)]
    for call in play(files, env, Scripted([*spelt, scripted.END])).calls:
        outside = call.context_ids
        for placed in reversed(call.media):
            del outside[placed.start : placed.end]
        assert max(outside) < len(scripted.TOKENIZER) and "<image> <image>" in files.detokenise(outside)


def test_a_tool_may_show_a_picture(opened):
    def look(place: str):
        return [f"{place}</result>", A.image()]

    async def env(chat, task):
        await chat.ask([B, "Go"], tools=[look])
        return 1

    episode = play(opened(), env, Scripted("<look>up</look>", "ok"))
    call, wanted = episode.calls[1], "<result>up<\\/result><fake_token_around_image>"
    assert seen(call) == pixels(B, A) and call.fork is None and wanted in opened().detokenise(call.context_ids)

    calling = '<tool_call>\n{"name": "look", "arguments": {"place": "up"}}\n</tool_call>'
    episode = play(opened("qwen2_vl"), env, Scripted(calling, "ok"), source("qwen3_vl"))
    tools = [as_tool(look).schema]
    wanted = stock_ids("qwen2_vl", episode.messages[:3], source("qwen3_vl"), tools=tools)
    assert seen(call := episode.calls[1]) == pixels(B, A) and call.context_ids[-100:] == wanted[-100:]
    assert "<tool_response>" in opened("qwen2_vl").detokenise(wanted[-100:])

    blind = source("qwen3_vl").replace(
        "<tool_response>\\n' }}", "<tool_response>\\n' }}{% set message = {'content': message.content | string} %}"
    )
    with pytest.raises(burnish.BurnishError, match=r"role tool\. .*chat\.tool_format"):
        play(opened("qwen2_vl"), env, Scripted(calling, "ok"), blind)
    (episode,) = scripted.play(
        Scripted("<look>up</look>", "ok"), reward=lambda reply, task: 1, tools=[look], context=999
    )
    assert episode.messages[2]["content"] == "up</result>[image]"


class Slides(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Text(9)

    def __init__(self, show, render_mode=None):
        self.show, self.render_mode, self.at = show, render_mode, 0

    def reset(self, seed):
        return self.show(self.render()), {"env_instruction": "Look."}

    def step(self, action):
        self.at += 1
        return self.show(self.render()), 1, self.at == 2, False, {}

    def render(self):
        return np.asarray([A, B, WIDE][self.at].image())


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ({"show": lambda frame: frame}, []),
        ({"show": lambda frame: {"image": frame, "mission": "win"}}, ["mission: win"]),
        ({"show": lambda frame: ["Here", Image.fromarray(frame)]}, ["Here"]),
        ({"show": lambda frame: 7, "render_mode": "rgb_array"}, []),
    ],
)
def test_an_observation_may_be_a_picture(args, text, opened):
    episode = play(opened(), stepped(make=Slides, args=args))
    (first, second), shown = episode.calls, pictures_in(episode.messages)
    assert seen(second) == pixels(A, B) and second.fork is None and first.state != second.state
    assert episode.messages[0] == user("Look.\n\n", shown[0], *text) and pixels(*shown) == pixels(A, B, WIDE)
    assert seen(play(opened(), stepped(make=Slides, args=args, window=0)).calls[1]) == pixels(B)


def test_the_three_apis_give_the_ids_of_the_stock_processor(opened):
    other = base64.b64encode(B.data).decode()

    def env(chat, task):
        gpt, claude = (
            kind(base_url=chat.base_url, api_key=chat.api_key) for kind in (openai.OpenAI, anthropic.Anthropic)
        )
        urls, said = [URL, f"data:image/png;base64,{other}"], {"type": "text", "text": "What?"}
        one, two = ({"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls)
        for messages in ([user(one, said)], [user(one, said), OK, user(two)]):
            gpt.chat.completions.create(model="m", messages=messages)
        one, two = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
        response = gpt.responses.create(model="m", input=[user(one, said | {"type": "input_text"})])
        gpt.responses.create(model="m", input=[user(two)], previous_response_id=response.id)
        one, two = (
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
            for data in (BASE64, other)
        )
        for messages in ([user(one, said)], [user(one, said), OK, user(two)]):
            claude.messages.create(model="m", messages=messages, max_tokens=9)
        return 1

    calls = play(opened(), env).calls
    wanted = [stock_ids("idefics3", [user(A, "What?"), OK, user(B)][:count]) for count in (1, 3)]
    assert [call.context_ids for call in calls] == wanted * 3 and not any(call.fork for call in calls)
    assert [[placed.picture for placed in call.media] for call in calls] == [[A], [A, B]] * 3


def test_the_gateway_reads_only_inline_images(speaker, tmp_path):
    (path := tmp_path / "a.png").write_bytes(A.data)
    for address in (str(path), path.as_uri(), f"{speaker.access.base_url}/models", "data:image/png;base64,AAAA"):
        parts = {
            CHAT: {"type": "image_url", "image_url": {"url": address}},
            RESPONSES: {"type": "input_image", "image_url": address},
            MESSAGES: {"type": "image", "source": {"type": "url", "url": address}},
        }
        for api, part in parts.items():
            response = post(speaker.access, api, {"input" if api == RESPONSES else "messages": user_says(part)})
            words = "is not PNG" if address.startswith("data:") and api != MESSAGES else "only base64"
            assert response.status == 400 and words in response.body["error"]["message"]
    assert not speaker.turns
    image = {"type": "image", "source": {"type": "base64", "data": BASE64}}
    result = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [image]}
    post(speaker.access, MESSAGES, {"messages": user_says(result)})
    assert speaker.turns[0].messages[0]["content"] == user("Error: ", A)["content"]


def test_a_model_that_reads_only_text_says_so(model, tmp_path):
    tasks = [{"prompt": "q"}] * 1200 + [{"prompt": [{"role": "user", "content": [{"type": "image", "image": A}]}]}]
    with pytest.raises(burnish.BurnishError, match=r"tasks\[1200\]: The model reads only text"):
        burnish.train(**small_run(model, tasks=tasks), out=tmp_path / "run")
    with pytest.raises(burnish.BurnishError, match="reads only text"):
        scripted.play(env=stepped(make=Slides, args={"show": lambda frame: frame}))


def test_such_a_model_is_refused_a_column_of_images_unless_that_is_turned_off(model, tmp_path):
    rows = [{"prompt": "q", "image": "python:3.11"}, {"prompt": "r <image>", "image": "gone.png", "images": "two"}]
    with pytest.raises(burnish.BurnishError, match=r'tasks\[0\]: its image would not be shown.*columns.images = ""'):
        burnish.train(**small_run(model, tasks=rows, steps=1), out=tmp_path / "run")
    run = burnish.train(**small_run(model, tasks=rows, steps=1), data={"columns": {"images": ""}}, out=tmp_path / "run")
    assert all(episode.task in rows for episode in run.episodes(1))
    named = small_run(model, tasks=[{"prompt": "q", "image": A}], eval={}, data={"columns": {"images": "image"}})
    with pytest.raises(burnish.BurnishError, match=r"tasks\[0\]: The model reads only text"):
        burnish.train(**named, out=tmp_path / "named")


def test_a_run_keeps_each_picture_once_and_notices_a_change(opened, tmp_path, capsys):
    for name, each in {"a": A, "b": B, "c": WIDE}.items():
        (tmp_path / f"{name}.png").write_bytes(each.data)
    (tasks := tmp_path / "tasks.csv").write_text("prompt,image\nOne?,a.png\nTwo?,b.png\nThree?,a.png\n")
    settings = small_run(opened().name, tasks=tasks, steps=2, eval={"tasks": [{"prompt": "q", "image": WIDE}]})
    run = burnish.Run(burnish.train(**settings, out=tmp_path / "run").folder.rename(tmp_path / "moved"))
    stored = {path.name: path.read_bytes() for path in (run.folder / "images").iterdir()}
    assert stored == {f"{each.digest}.png": each.data for each in (A, B, WIDE)}
    assert all(row["drift"] < 1e-4 and row["grad_norm"] > 0 for row in run.metrics())
    for episode in run.episodes(1) + run.episodes(2):
        wanted = B if episode.task_id == 1 else A
        assert episode.task["image"].data == episode.calls[0].media[0].picture.data == wanted.data
        assert episode.calls[0].context_ids == stock_ids("idefics3", episode.messages[:1])
    (tmp_path / "b.png").write_bytes(WIDE.data)
    with pytest.raises(burnish.BurnishError, match="changed"):
        burnish.train(**settings | {"steps": 3}, out=run.folder, resume=True)


def test_shuffled_images_take_away_what_looking_earns(opened, monkeypatch, tmp_path):
    class Looking(Scripted):
        async def sample(self, request):
            return await Scripted(request.media[0].picture.digest[:4] if request.media else "none").sample(request)

    Looking().install(monkeypatch)
    tasks = [{"prompt": "?", "image": picture(seed), "answer": picture(seed).digest[:4]} for seed in range(7)]
    settings = {"model": opened().name, "reward": "exact", "tasks": [*tasks, {"prompt": "?", "answer": "none"}]}
    rows = {each: tmp_path / f"{each}.jsonl" for each in (False, True)}
    scores = [burnish.evaluate(**settings, eval={"shuffle_images": each}, rows=rows[each])["reward"] for each in rows]
    assert scores == [1, 1 / 8]
    assert [pair.change for pair in burnish.compare(*rows.values()).pairs] == [-1] * 7 + [0]
    assert f"sha256:{picture(0).digest}" in rows[False].read_text().splitlines()[0]
    with pytest.raises(burnish.BurnishError, match="at least two"):
        burnish.evaluate(**settings | {"tasks": tasks[:1]}, eval={"shuffle_images": True})


def test_the_recipe_draws_as_many_shapes_as_its_answer_says():
    tasks = shapes.test_tasks()
    assert np.bincount([task["answer"] for task in tasks]).tolist() == [0, 20, 20, 20, 20, 20]
    for task in tasks[:20]:
        ink = np.asarray(Picture(task["image"]).image())[:255, :255].min(-1) < 255
        assert ink.reshape(3, 85, 3, 85)[:, 5:-5, :, 5:-5].any((1, 3)).sum() == task["answer"]
    scores = [shapes.correct(reply, {"answer": 3}) for reply in (" 3.", "There are three", "3 or 4", "13", "")]
    assert scores == [1, 1, 0, 0, 0]
