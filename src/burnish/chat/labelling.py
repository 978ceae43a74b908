"""This module turns a written conversation into the calls in which a model would have sampled its replies.

A reply's context is the prompt that the template writes for it, so a template that rewrites history only makes the
token tree branch. The reply is what the template writes after that prompt, through the first token that stops sampling.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from burnish.chat.history import MARK
from burnish.chat.messages import END_THINK, THINK, Refused, normalised, not_yet_opened, read_reply, without_reasoning
from burnish.chat.renderer import Frame, Renderer
from burnish.chat.special_tokens import BREAK, first_difference
from burnish.core.images import Placed, unkeyed
from burnish.core.messages import pictures_in
from burnish.core.records import Call, Message, Sampling, shared_length, text_of

_NO_THOUGHT = re.compile(rf"\s*(?:{THINK})?\s*{END_THINK}\s*")


class Labeller:
    """A Labeller splits a demonstration into context and reply ids, for supervised training."""

    def __init__(self, renderer: Renderer, end_id: int | None) -> None:
        """Take `end_id` as the stop token to append wherever the template does not end a reply with one."""
        self.renderer = renderer
        self._stops = [renderer.detokenise([id_]) for id_ in sorted(renderer.stop_ids)]
        if not self._stops:
            raise Refused("The model has no stop token, so it cannot learn to end a reply. Set its eos_token.")
        self._stop = re.compile("|".join(map(re.escape, self._stops)))
        self._end = self._stops[0] if end_id is None else renderer.detokenise([end_id])

    def call(self, messages: Sequence[Message], frame: Frame, begun: str = "") -> Call:
        """Return the call in which the last message is sampled. The text that it has `begun` with is context."""
        renderer, messages = self.renderer, normalised(messages)
        prompt = renderer.render(messages[:-1], frame)
        reply = self._reply(prompt, messages, frame)
        if pictures_in(messages[-1:]):
            raise Refused("An assistant's message holds a picture, which a model cannot write. Give it to the user's.")
        keys = renderer.encode(prompt, pictures_in(messages))
        if opening := renderer.escaped(not_yet_opened(prompt, begun), "assistant"):
            keys += renderer.special_tokens.encode(opening, continuing=True)
            said = renderer.escaped(not_yet_opened(prompt, text_of(messages[-1])), "assistant")
            reply = _after(opening, said, reply)
        context, media = unkeyed(keys)
        return written_call(context, renderer.special_tokens.encode(reply, continuing=True), media)

    def continuation(self, prompt: str, reply: str) -> Call:
        """Return the call in which `reply` continues `prompt` as plain text, without any chat template."""
        special_tokens = self.renderer.special_tokens
        context = self.renderer.start_ids + special_tokens.encode(special_tokens.escaped(prompt))
        return written_call(context, special_tokens.encode(special_tokens.escaped(reply) + self._end, continuing=True))

    def plain_text(self, text: str) -> Call:
        """Return the call that has all but the first token of a text as its reply. Special tokens are read as such."""
        renderer = self.renderer
        ending = "" if text.rstrip().endswith(tuple(self._stops)) else self._end
        ids = renderer.special_tokens.encode(text + ending)
        ids = ids if ids[:1] == renderer.start_ids else renderer.start_ids + ids
        if not ids[1:]:
            raise Refused("The text is a single token, so nothing in it can be predicted. Remove the row.")
        return written_call(ids[:1], ids[1:])

    def scored_ids(self, messages: Sequence[Message], frame: Frame) -> list[int]:
        """Return a whole conversation as a reward model reads it, both in its training and as a reward."""
        text = self.renderer.render(messages, frame, header=False)
        return self.renderer.encode(text if self.renderer.has_template else text + self._end)

    def _reply(self, prompt: str, messages: list[Message], frame: Frame) -> str:
        said, whole = messages[-1], self.renderer.render(messages, frame, header=False)
        if whole.startswith(prompt):
            reply = self._ended(whole[len(prompt) :], messages, frame)
            rest = said | {"content": not_yet_opened(prompt, text_of(said))}
            if _left_out(said, reply) is None or _left_out(rest, reply) is None:
                return reply
        reply = self._ended(self._rebuilt(prompt, messages, frame), messages, frame)
        if (lost := _left_out(said, reply)) is not None:
            raise Refused(
                f"The model's chat template leaves {lost} out of an assistant's turn, so it cannot be learnt. "
                "Remove it from the row, or give it a message of its own."
            )
        return reply

    def _rebuilt(self, prompt: str, messages: list[Message], frame: Frame) -> str:
        """Rebuild the reply for a template whose finished turn differs from its prompt, or drops the reasoning."""
        *before, said = messages
        reasoning, text = _parts(said)
        bare = without_reasoning(said) | {"content": text}
        marked = [*before[:-1], before[-1] | {"content": MARK, "tool_calls": None}]
        texts = self.renderer.render(marked, frame), self.renderer.render([*marked, bare], frame, header=False)
        header, turn = (each.rpartition(MARK)[2] for each in texts)
        cut = first_difference(header, turn)
        extra, answer = header[cut:], turn[cut:]
        thinking, layout = prompt.rstrip().endswith(THINK), self.renderer.template.layout
        if not all(MARK in each for each in texts) or self.renderer.template.read(extra, "").text.strip():
            raise Refused(
                f"The model's chat template begins a reply with {header[-60:]!r}, but writes a finished one as "
                f"{turn[:80]!r}. Set chat.template to a template in which the two agree."
            )
        if (extra or thinking) and (empty := _NO_THOUGHT.match(answer)):
            answer = answer[empty.end() :]
        reasoning = self.renderer.escaped(reasoning, "assistant")
        if thinking:
            return f"{reasoning}\n{END_THINK}\n\n{answer}" if prompt[-1] == "\n" else reasoning + END_THINK + answer
        if reasoning and (layout.markers or prompt.rstrip().endswith(END_THINK)):
            raise Refused(
                "An assistant's turn has reasoning, for which the model's chat template leaves no place. Turn it on in "
                "chat.template_kwargs, as with enable_thinking = true, or remove the reasoning from the row."
            )
        return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}" if reasoning else answer

    def _ended(self, reply: str, messages: list[Message], frame: Frame) -> str:
        if stop := self._stop.search(reply):
            return reply[: stop.end()]
        if not self.renderer.has_template:
            return reply + self._end
        if stop := self._stop.match(self._what_follows(messages, frame)):  # the next turn's header ends this one
            return reply + stop[0]
        return reply.rstrip() + self._end  # The saved model stops at this token, wherever it is deployed.

    def _what_follows(self, messages: list[Message], frame: Frame) -> str:
        calls = messages[-1].get("tool_calls") or ()
        results = [{"role": "tool", "content": ".", "tool_call_id": call.get("id")} for call in calls]
        said = messages[-1] | {"content": MARK}
        later = self.renderer.render([*messages[:-1], said, *(results or [{"role": "user", "content": "."}])], frame)
        turn = self.renderer.render([*messages[:-1], said], frame, header=False)
        return later.rpartition(MARK)[2].removeprefix(turn.rpartition(MARK)[2])


def written_call(context: list[int], reply: list[int], media: tuple[Placed, ...] = ()) -> Call:
    if not context:
        raise Refused("The prompt is empty, so the model has nothing to continue. Give it some text.")
    return Call(context, Sampling(len(reply)), reply, stop_reason="token", media=media)


def within(call: Call, limit: float) -> Call | None:
    """Return the call with its reply cut so that the total is at most `limit` tokens, or None if no reply is left."""
    room = limit - len(call.context_ids)
    if room >= len(call.sampled_ids):
        return call
    return replace(call, sampled_ids=call.sampled_ids[: int(room)], stop_reason="length") if room > 0 else None


def with_prompts(calls: Sequence[Call]) -> Iterator[Call]:
    """Yield each call, preceded by calls that train on its new context, except for the first token and pictures."""
    earlier: list[list[int]] = []
    for call in calls:
        ids, keys = call.context_ids, call.context_keys
        start = max([1, *(shared_length(keys, other) for other in earlier)])
        for end, after in [*((placed.start, placed.end) for placed in call.media), (len(ids), len(ids))]:
            if start < end:
                yield written_call(ids[:start], ids[start:end], tuple(p for p in call.media if p.end <= start))
            start = max(start, after)
        earlier.append(keys + call.sampled_ids)
        yield call


def _after(opening: str, said: str, reply: str) -> str:
    """Return what follows the opening of a reply, as the template wrote that. It may have trimmed or added some."""
    start = max(reply.find(said.strip()), 0)
    _, found, rest = reply[start:].partition(opening.strip()) if opening.strip() else ("", " ", reply[start:])
    if not found:
        fix = "Move that beginning into the completion"
        raise Refused(f"The model's chat template rewrites the beginning of the reply that the prompt holds. {fix}.")
    return rest.removeprefix(opening[len(opening.rstrip()) :])


def only_answer(said: Message) -> Message:
    """Return an assistant's message without its reasoning."""
    return without_reasoning(said) | {"content": _parts(said)[1]}


def _parts(said: Message) -> tuple[str, str]:
    """Return a message's reasoning and its text. Many data sets put both in the content."""
    if "reasoning_content" in said:
        return str(said["reasoning_content"]), text_of(said)
    reply = read_reply(text_of(said))
    return reply.reasoning, reply.text


def _left_out(said: Message, reply: str) -> str | None:
    """Name the first part of a message that the rendered reply lacks, ignoring white space, or return None."""
    reasoning, text = _parts(said)
    wanted = [("its reasoning", reasoning), ("its text", text)]
    wanted += [("a tool call", call["function"]["name"]) for call in said.get("tool_calls", ()) if "function" in call]
    written = "".join(reply.replace(BREAK, "").split())
    return next((what for what, part in wanted if "".join(part.split()) not in written), None)
