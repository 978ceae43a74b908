"""A turn costs what it adds, and the model still sees what it would if every turn were rendered whole."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from burnish.chat import transcript
from burnish.chat.chat import Chat
from burnish.chat.context import EpisodeContext, RolloutContext
from burnish.chat.messages import Refused, identity, normalised
from burnish.chat.renderer import Renderer
from burnish.chat.settings import ChatSettings
from burnish.chat.template import Writer
from burnish.chat.transcript import Abridger, Transcript
from burnish.core.records import Call, Episode, Sampling
from burnish.core.settings import RolloutSettings
from burnish.core.targets import sampled_targets
from burnish.core.tree import build_tree, covering, input_ids, pack, tree_sizes
from tests.support.scripted import TOKENIZER, Scripted, play
from tests.support.splicing import TOOLS, Played, loaded

FAMILIES = ["smollm2", "qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gemma4", "glm4moe", "cohere2", "mistral_v3"]
SCENARIOS = ["reply", "reply with reasoning", "truncated reply", "call", "call with reasoning"]


def chatting(turns, say=lambda turn: f"turn {turn}"):
    async def env(chat, task):
        for turn in range(turns):
            await chat.ask(say(turn))
        return 1

    return env


def test_ten_times_the_turns_render_normalise_and_pack_about_ten_times_as_much(monkeypatch):
    work, apply, normalise = Counter(), Writer._apply, transcript.normalised

    def counted(name, function, place):
        def wrapper(*args):
            work[name] += len(args[place])
            return function(*args)

        return wrapper

    monkeypatch.setattr(Writer, "_apply", counted("rendered", apply, 1))
    monkeypatch.setattr(transcript, "normalised", counted("normalised", normalise, 0))

    def work_of(turns):
        work.clear()
        episodes = play(env=chatting(turns), rollout={"group_size": 4}, context=None)
        assert not any(call.fork for episode in episodes for call in episode.calls)
        return dict(work, packed=sum(map(len, covering(sampled_targets(episodes).calls)[0])))

    few, many = work_of(8), work_of(80)
    assert len(few) == 3
    assert all(many[name] <= 12 * few[name] for name in few), (few, many)


def played(tokenizer, stop_ids, mode, scripts):
    """The calls of some episodes that share a codec. A script has each turn's reply, and whether a user follows it."""
    rollout_context = RolloutContext(
        Renderer(tokenizer, stop_ids, {}), RolloutSettings(max_tokens=999), ChatSettings(history=mode), None
    )

    async def episode(script):
        async def sample(request):
            said = script[len(record.calls)][0]
            reason = "token" if said[-1] in stop_ids else "length"
            return Call(request.context_ids, request.sampling, list(said), stop_reason=reason)

        record = Episode({}, 0)
        chat, new = Chat(EpisodeContext(rollout_context, record, sample, 0), 0, 0), "hello?"
        for turn, (_, user_follows) in enumerate(script):
            calls = (await chat.ask(new, tools=TOOLS)).tool_calls
            new = [{"role": "tool", "tool_call_id": call["id"], "content": f'"found" {turn}'} for call in calls]
            new += [{"role": "user", "content": f"And {turn}? "}] * (user_follows or not calls)
        return [(call.context_ids, call.fork, call.shared) for call in record.calls], record.counts

    results = []
    for script in scripts:
        try:
            results.append(asyncio.run(episode(script)))
        except Refused as refusal:
            results.append(str(refusal))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["template", "keep"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_stock_template_gives_the_contexts_that_whole_renderings_give(name, mode, monkeypatch):
    tokenizer, stop_ids = loaded(name)
    replies = {}
    for scenario in SCENARIOS:
        with contextlib.suppress(Refused):
            replies[scenario] = Played(tokenizer, stop_ids, scenario, "keep").first.sampled_ids
    rng = random.Random(name)
    # Reasoning far back in a chain of calls is dropped by some templates only when a user speaks again.
    chain = [(replies["call with reasoning"], False), *[(replies["call"], False)] * 4, *[(replies["reply"], True)] * 2]
    mixed = [(rng.choice(list(replies.values())), rng.random() < 0.1) for _ in range(7)]
    scripts = 2 * [chain, mixed, [(replies["reply"], True)] * 5]
    abridged = played(tokenizer, stop_ids, mode, scripts)
    monkeypatch.setattr(Abridger, "usable", lambda *_: False)
    assert abridged[:3] == abridged[3:] == played(tokenizer, stop_ids, mode, scripts[:3])


TURN = "<|{{ m.role }}|>%s{{ m.content }}<|end|>"
EACH = "{%% for m in %s %%}%s{%% endfor %%}{%% if add_generation_prompt %%}<|assistant|>%s{%% endif %%}"
QUOTE = "{{ messages[loop.index0 - 2].content if m.role == 'user' and loop.index > 2 }}"
FAR_SIGHTED = {
    "numbers each turn": EACH % ("messages", TURN % "{{ loop.index }}", ""),
    "marks every seventh": EACH % ("messages", TURN % "{{ '!' if loop.index % 7 == 0 }}", ""),
    "marks the fortieth": EACH % ("messages", TURN % "{{ '!' if loop.index == 41 }}", ""),
    "marks by a variable": EACH % ("messages", TURN % "{{ '!' if loop.index == place }}", ""),
    "keeps the last eight": EACH % ("messages[-8:]", TURN % "", ""),
    "adds up lengths": EACH % ("messages", TURN % "", "{{ '!' if messages|join|length > 1500 }}"),
    "quotes the last question": EACH % ("messages", TURN % QUOTE, ""),
    "escapes": EACH % ("messages", "<|{{ m.role }}|>{{ m.content|replace('/', '//') }}<|end|>", ""),
    "replaces a word": EACH % ("messages", "<|{{ m.role }}|>{{ m.content|replace('quiet', 'loud') }}<|end|>", ""),
    "trims": EACH % ("messages", "<|{{ m.role }}|>{{ m.content|trim }}<|end|>", ""),
    "looks at a first letter": EACH % ("messages", TURN % "{{ '!' if m.content.strip()[0] == '/' }}", ""),
    "remembers a command": EACH % ("messages", TURN % "{{ '!' if '/quiet' in messages[:loop.index]|join }}", ""),
}


@pytest.mark.parametrize("name", FAR_SIGHTED)
def test_a_template_that_counts_or_looks_far_back_is_shown_as_it_is_deployed(name):
    template, options = FAR_SIGHTED[name], {"place": 41} if "variable" in name else {}
    sampler = Scripted("I will do so")
    env = chatting(24, lambda turn: " /quiet\n" if turn == 19 else "go on, and on")
    settings = {"template": template, "chat": {"template_kwargs": options}, "rollout": {"group_size": 2}}
    episodes = play(sampler, env=env, context=None, **settings)
    for episode in episodes:
        for turn, call in enumerate(episode.calls):
            deployed = TOKENIZER.apply_chat_template(
                episode.messages[: 2 * turn + 1],
                chat_template=template,
                tokenize=False,
                add_generation_prompt=True,
                **options,
            )
            assert TOKENIZER.decode(call.context_ids) == deployed


def test_an_edit_far_back_is_seen_and_the_turns_after_it_extend_again():
    async def env(chat, task):
        for turn in range(30):
            if turn == 20:
                chat.messages[5]["content"] = "mended"
            await chat.ask("go")
        return 1

    sampler = Scripted()
    (episode,) = play(sampler, env=env, context=None)
    assert [call.fork for call in episode.calls] == [None] * 20 + ["edit"] + [None] * 9
    assert ["mended" in prompt for prompt in sampler.prompts] == [False] * 20 + [True] * 10


def test_a_transcript_is_what_normalising_and_hashing_all_of_it_gives():
    arguments = {"n": 1, "é\n": '"'}
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "name": "f", "arguments": arguments}]}
    messages = [{"role": "user", "content": [{"type": "text", "text": "☃"}]}, call]
    first = Transcript().updated(messages)
    messages.append({"role": "tool", "tool_call_id": "a", "content": "found"})
    second = first.updated(messages)
    assert (second.messages, second.messages[2]["name"]) == (normalised(messages), "f")
    assert [second.identity(n) for n in range(4)] == [identity(normalised(messages[:n])) for n in range(4)]
    assert second.unchanged(messages) == 3
    arguments["n"] = True
    assert second.unchanged(messages) == 1
    assert second.updated(messages).identity() == identity(normalised(messages)) != second.identity()


@pytest.mark.parametrize("seed", range(20))
def test_packing_by_conversation_gives_the_tree_of_one_sequence_for_each_call(seed):
    rng, calls = random.Random(seed), []
    for _ in range(12):
        parent = rng.choice([None, *calls, *calls[-1:] * 8])
        before = parent.context_ids + parent.sampled_ids if parent else []
        context = before[: len(before) - rng.choice([0, 0, 1, 2, 5])] + rng.choices(range(3), k=rng.randint(1, 3))
        calls.append(Call(context, Sampling(3), said := rng.choices(range(3), k=rng.randint(1, 3)), [0.0] * len(said)))
        calls[-1].trained = rng.random() < 0.8
        if parent:
            calls[-1].follow(parent)
    targets = sampled_targets([Episode({}, 0, calls=calls)])
    sequences = list(map(input_ids, targets.calls))
    tree, expected = pack(targets).tree, build_tree(sequences)
    for ours, theirs in zip(*([each.ids, each.depth, each.end, *each.paths] for each in (tree, expected)), strict=True):
        assert ours.tolist() == theirs.tolist()
    sizes = tree_sizes(targets.calls)
    assert (sizes["unique_tokens"], sizes["total_tokens"]) == (len(expected.ids), sum(map(len, sequences)))
