"""The splice on every stock template. The oracle is what the template writes for the real conversation."""

import asyncio
import functools
import re
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoTokenizer, LlamaTokenizer

from burnish.chat.context import EpisodeContext, RolloutContext
from burnish.chat.history import Hints
from burnish.chat.messages import Refused, Turn
from burnish.chat.renderer import Renderer
from burnish.chat.settings import ChatSettings
from burnish.core.records import Call, Episode
from burnish.core.settings import RolloutSettings
from tests.stock_templates import NAMES, stock

LAST = "7"  # ends what the model says, and stands nowhere after that
WORD = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": WORD}}]
ASKED = [{"role": "user", "content": "hello?"}]
MORE = {"role": "user", "content": "And then?"}


def calls(*words):
    functions = [{"name": "look", "arguments": {"word": word}} for word in words]
    return [{"id": f"callnumb{'ab'[n]}", "type": "function", "function": each} for n, each in enumerate(functions)]


TEXT, CALL = {"content": f"hello {LAST}"}, {"content": "", "tool_calls": calls(f"hello {LAST}")}
THOUGHT = {"reasoning_content": "Let me see."}
SCENARIOS = {  # the reply, whether a user's message follows it, and whether it is cut off
    "reply": (TEXT, True, False),
    "reply with reasoning": (TEXT | THOUGHT, True, False),
    "truncated reply": (TEXT, True, True),
    "call": (CALL, False, False),
    "call with reasoning": (CALL | THOUGHT, False, False),
    "call, result and user": (CALL, True, False),
    "call cut by a stop string": (CALL, False, True),
    "two calls": ({"content": "", "tool_calls": calls("first", f"hello {LAST}")}, False, False),
}


class Played:
    """Two turns. The model writes the first reply as the template would, but by default in single characters."""

    def __init__(self, tokenizer, stop_ids, scenario, mode, canonical=False, stop=None):
        self.tokenizer, self.stop_ids, self.canonical, self.stop = tokenizer, stop_ids, canonical, stop
        self.renderer = Renderer(tokenizer, stop_ids, {})
        reply, self.user_follows, self.cut = SCENARIOS[scenario]
        self.reply, self.tools = {"role": "assistant"} | reply, TOOLS if "tool_calls" in reply else []
        self.render = functools.partial(self.renderer.template.render, tools=self.tools)
        self.episode = Episode({}, 0)
        asyncio.run(self._play(mode))
        self.first, self.second = self.episode.calls

    def after(self, reply):
        results = [
            {"role": "tool", "tool_call_id": call["id"], "name": "look", "content": "found"}
            for call in reply.get("tool_calls", ())
        ]
        return [*ASKED, reply, *results, *[MORE] * self.user_follows]

    async def _play(self, mode):
        rollout_context = RolloutContext(
            self.renderer, RolloutSettings(max_tokens=999), ChatSettings(history=mode), None
        )
        context = EpisodeContext(rollout_context, self.episode, self._sample, 0)
        answer, exchange = await context.exchange(Turn(ASKED, self.tools), 0, Hints())
        assert [call["function"] for call in answer.reply.tool_calls] == [
            call["function"] for call in self.reply.get("tool_calls", ())
        ]
        for call in answer.message.get("tool_calls", ()):  # so that the only 7 is the reply's
            call["id"] = exchange.message["tool_calls"][answer.message["tool_calls"].index(call)]["id"] = "c" * 9
        self.messages = self.after(answer.message)
        await context.exchange(Turn(self.messages, self.tools), 1, Hints(exchange, own=True))
        self.deployed = self.render(self.messages)

    async def _sample(self, request):
        ids = self.stop_ids[:1] if self.episode.calls else self._said(request.context_ids)
        reason = "token" if ids[-1] in self.stop_ids else "length"
        return Call(request.context_ids, request.sampling, ids, [0.0] * len(ids), [0] * len(ids), stop_reason=reason)

    def _said(self, context):
        units = functools.partial(re.findall, f"{self.renderer.special_tokens.pattern.pattern}|.", flags=re.DOTALL)
        prompt, final = units(self.render(ASKED)), units(self.render([*ASKED, self.reply], header=False))
        start = next((n for n, (a, b) in enumerate(zip(prompt, final, strict=False)) if a != b), len(prompt))
        head, _, ending = "".join(final[start:]).rpartition(LAST)
        if "".join(prompt).rstrip().endswith("<think>") and "</think>" not in head:
            head = "</think>" + head
        stops = self.tokenizer.convert_ids_to_tokens(self.stop_ids)
        closing, *found = re.split(f"({'|'.join(map(re.escape, stops))})", ending)
        following = units(self.render(self.after(self.reply)).rpartition(LAST)[2])
        stop = self.stop or next(unit for unit in [*found, *following, stops[0]] if unit in stops)
        said = units(head + LAST + (closing if not self.cut else closing.rstrip() if self.tools else ""))
        encode = functools.partial(self.renderer.special_tokens.encode, continuing=True)
        ids = encode("".join(said)) if self.canonical else [id_ for unit in said for id_ in encode(unit)]
        return ids if self.cut else [*ids, self.tokenizer.convert_tokens_to_ids(stop)]

    def check_extended(self):
        sampled, context = self.first.context_ids + self.first.sampled_ids, self.second.context_ids
        kept = sampled[:-1] if self.second.fork == "stop_token" else sampled
        assert self.second.fork in (None, "stop_token")
        assert context[: len(kept)] == kept
        assert self.renderer.detokenise(context).rpartition(LAST)[2] == self.deployed.rpartition(LAST)[2]


@functools.cache
def loaded(name):
    return stock(name)


def test_there_are_108_templates():
    assert len(NAMES) == 108


@pytest.mark.parametrize("name", NAMES)
def test_a_stock_template_is_spliced_in_every_scenario_or_refused(name):
    for scenario in SCENARIOS:
        try:
            kept = Played(*loaded(name), scenario, "keep")
        except Refused as refusal:
            # Only where the template itself cannot write the conversation.
            assert scenario in ("two calls", "call, result and user"), scenario
            assert re.search("one tool call at a time|refuses these messages", str(refusal))
            continue
        kept.check_extended()
        shown = Played(*loaded(name), scenario, "template")
        seen = shown.renderer.detokenise(shown.second.context_ids)
        if shown.second.fork in (None, "stop_token"):
            shown.check_extended()
            assert "".join(seen.split()) == "".join(shown.deployed.split()), scenario
        else:
            assert seen == shown.deployed, scenario
            # It forks only where keeping the tokens would have shown the model something else.
            assert kept.renderer.detokenise(kept.second.context_ids) != shown.deployed, scenario


@pytest.mark.parametrize(
    ("name", "scenario", "fork"),
    [
        ("smollm2", "reply", None),
        ("smollm2", "call", None),
        ("qwen2_5", "two calls", None),
        ("qwen3", "reply with reasoning", "reasoning"),
        ("qwen3", "call with reasoning", None),
        ("llama3_1", "call", None),
        ("gemma4", "call with reasoning", None),
        ("glm4moe", "reply with reasoning", "reasoning"),
        ("gptoss", "reply", "stop_token"),
        ("gptoss", "call with reasoning", None),
        ("olmo3_instruct", "reply", "stop_token"),
        ("mistral_medium_3_5", "reply with reasoning", None),
    ],
)
def test_what_the_main_families_fork_on(name, scenario, fork):
    assert Played(*loaded(name), scenario, "template").second.fork == fork


@pytest.mark.parametrize(
    ("name", "scenario", "stop"),
    [
        ("glm4moe", "reply", "<|observation|>"),
        ("llama3_1", "call", "<|eom_id|>"),
        ("qwen2_5", "reply", "<|endoftext|>"),
        ("gemma3", "reply", "<eos>"),
    ],
)
def test_another_stop_token_than_the_template_writes_is_a_branch_of_one_token(name, scenario, stop):
    played = Played(*loaded(name), scenario, "keep", stop=stop)
    played.check_extended()
    assert played.second.fork == "stop_token"


@pytest.mark.parametrize(("name", "scenario"), [("gemma3", "reply"), ("phi3_5", "reply"), ("qwen2_5", "call")])
def test_a_turn_is_closed_even_if_its_closer_is_no_stop_token(name, scenario):
    tokenizer, stop_ids = stock(name)
    tokenizer.add_special_tokens({"eos_token": "<|halt|>"})

    class Halting(Played):
        def _said(self, context):
            self.stop_ids = stop_ids
            said, self.stop_ids = super()._said(context), [tokenizer.eos_token_id]
            return said[:-1] + self.stop_ids

    Halting(tokenizer, [tokenizer.eos_token_id], scenario, "keep").check_extended()


@pytest.fixture(scope="module", params=["llama", "legacy llama", "t5"])
def pieces(request, tmp_path_factory):
    """SentencePiece tokenizers, which put a space before a text: T5's own, and one trained here as Llama's was."""
    if request.param == "t5":
        return AutoTokenizer.from_pretrained("google/flan-t5-small")
    folder = tmp_path_factory.mktemp("pieces")
    sentencepiece.SentencePieceTrainer.train(
        input=Path(__file__).parents[1] / "LICENSE",
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_digits=True,
        minloglevel=2,
    )
    return LlamaTokenizer.from_pretrained(folder, legacy=request.param == "legacy llama")


@pytest.mark.parametrize("name", ["mistral", "phi3_5", "gemma3", "qwen2_5", "llava_next"])
def test_sentencepiece_gets_the_ids_that_it_would_give_the_whole_text(name, pieces):
    tokenizer, stop_ids = stock(name, pieces)
    assert tokenizer.tokenize("a")[0].startswith("▁")
    seven = {id_ for token, id_ in tokenizer.get_vocab().items() if token.endswith(LAST) or token == "<0x37>"}

    def ending(ids):
        return ids[max(place for place, id_ in enumerate(ids) if id_ in seven) + 1 :]

    for scenario in ("reply", "truncated reply"):
        played = Played(tokenizer, stop_ids, scenario, "keep", canonical=True)
        sampled, context = played.first.context_ids + played.first.sampled_ids, played.second.context_ids
        assert context[: len(sampled) - 1] == sampled[:-1]
        assert ending(context) == ending(tokenizer.encode(played.deployed, add_special_tokens=False))


@pytest.mark.parametrize("text", ["a</s>b", "</s></s>", "a＜/s＞b"])
def test_sentencepiece_spells_a_control_token_out_with_no_space_in_it(text, pieces):
    tokenizer, stop_ids = stock("mistral", pieces)
    renderer = Renderer(tokenizer, stop_ids, {})
    ids = renderer.encode(renderer.render([{"role": "user", "content": text}]))
    assert tokenizer.eos_token_id not in ids
    assert text in renderer.detokenise(ids) or tokenizer.unk_token_id in ids  # T5 has no piece for "<"
