"""Conversations of two turns, played on a stock chat template."""

import asyncio
import functools
import re

from burnish.chat.context import EpisodeContext, RolloutContext
from burnish.chat.history import Hints
from burnish.chat.messages import Turn
from burnish.chat.renderer import Renderer
from burnish.chat.settings import ChatSettings
from burnish.core.records import Call, Episode
from burnish.core.settings import RolloutSettings
from tests.support.stock_templates import stock

LAST = "7"  # ends what the model says, and stands nowhere after that
WORD = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": WORD}}]
ASKED = [{"role": "user", "content": "hello?"}]
MORE = {"role": "user", "content": "And then?"}
THOUGHT = {"reasoning_content": "Let me see."}


def calls(*words):
    functions = [{"name": "look", "arguments": {"word": word}} for word in words]
    return [{"id": f"callnumb{'ab'[n]}", "type": "function", "function": each} for n, each in enumerate(functions)]


TEXT, CALL = {"content": f"hello {LAST}"}, {"content": "", "tool_calls": calls(f"hello {LAST}")}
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
