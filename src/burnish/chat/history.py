"""What an episode has been asked, and the context that a new turn gets from that.

No gradient rests on any of this: a call records the ids that it really saw. A fork costs only the tokens to read again.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from burnish.chat.codec import MARKS, Codec, Frame, Reading
from burnish.chat.controls import BREAK
from burnish.chat.messages import digest, identity, without_reasoning
from burnish.chat.reply import END_THINK
from burnish.chat.splice import Unspliceable, follow_the_reply, splice
from burnish.core.errors import BurnishError
from burnish.core.parts import pictures_in
from burnish.core.records import Call, Message, shared_length

CAUSES = {
    "edit": "an earlier message was changed",
    "restart": "it holds none of the replies so far",
    "frame": "the tools or the template's variables were changed",
    "reasoning": "a reply's reasoning was dropped",
    "template": "the chat template rewrites an earlier turn",
    "ambiguous": "two replies with other tokens have this text",
}


class NotExtended(BurnishError):
    """The history branched, and chat.history is strict."""


@dataclass(frozen=True)
class Asked:
    messages: list[Message]  # normalised
    frame: Frame
    prompt: str  # as the template writes them

    @property
    def last_reply(self) -> int | None:
        return max((at for at, message in enumerate(self.messages) if message["role"] == "assistant"), default=None)


@dataclass(eq=False)
class Exchange:
    asked: Asked
    call: Call
    reading: Reading
    message: Message
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def conversation(self) -> list[Message]:
        return [*self.asked.messages, self.message]


@dataclass(frozen=True)
class Hints:
    """What is known of a turn besides its messages."""

    previous: Exchange | None = None  # the last one of whoever asks
    own: bool = False  # the messages are those that it was given, so `previous` is no guess, and a loss is an edit
    sampled_ids: list[int] | None = None  # of the last reply among them


@dataclass(frozen=True)
class Context:
    ids: list[int]  # `keyed` by its pictures
    parent: Exchange | None = None
    fork: str | None = None
    notes: tuple[str, ...] = ()  # to be counted
    error: NotExtended | None = None  # if a reply is sampled from it


class History:
    def __init__(self, codec: Codec, mode: str) -> None:
        self._codec, self._mode = codec, mode
        self._unsaid = set(codec.controls.special.values()) - {END_THINK}
        self._by_messages: defaultdict[str, list[Exchange]] = defaultdict(list)

    def add(self, exchange: Exchange) -> None:
        self._by_messages[identity(exchange.asked.messages)].append(exchange)

    def context(self, asked: Asked, hints: Hints) -> Context:
        at = asked.last_reply
        parent, cause = self._parent(asked, at, hints)
        if at is not None and (parent or hints.previous):
            in_order = follow_the_reply(self._codec, asked.frame, asked.messages, at)
            cause = cause or (None if in_order else "template")
        if at is not None and parent is not None and not (cause := cause or self._rewritten(asked, at, parent)):
            try:
                return self._extended(asked, at, parent)
            except Unspliceable:
                if self._mode != "template":
                    raise
                cause = "template"
        before = parent or hints.previous
        repeated = parent is None and any(each.asked == asked for each in self._by_messages[identity(asked.messages)])
        if repeated or (before is None and hints.sampled_ids is None):
            cause = None
        error = (
            NotExtended(self._difference(before, asked, cause)) if cause and before and self._mode == "strict" else None
        )
        return Context(self._codec.encode(asked.prompt, pictures_in(asked.messages)), parent, cause, error=error)

    def _parent(self, asked: Asked, at: int | None, hints: Hints) -> tuple[Exchange | None, str | None]:
        """The exchange that gave the last reply; and if that cannot be extended, why."""
        if at is None:
            return None, "restart"
        echo = asked.messages[at]
        found = [each for each in self._by_messages[identity(asked.messages[:at])] if _echoes(echo, each.message)]
        if not found:
            return None, "reasoning" if _only_reasoning_went(asked.messages, hints.previous) else "edit"
        found = [each for each in found if each.message == echo] or found
        found = [each for each in found if hints.own and each is hints.previous] or found
        found = [each for each in found if each.call.sampled_ids == hints.sampled_ids] or found
        frame = digest(vars(asked.frame))
        same_frame = [each for each in found if digest(vars(each.asked.frame)) == frame]
        if not same_frame:
            return found[-1], "frame"
        if len({digest(each.call.context_ids, each.call.sampled_ids) for each in same_frame}) > 1:
            return same_frame[-1], "ambiguous"
        # Many clients have no field for reasoning, so leaving it out is an edit only for one that was given it.
        dropped = same_frame[-1].message != echo and (hints.own or self._mode != "keep")
        return same_frame[-1], "reasoning" if dropped else None

    def _rewritten(self, asked: Asked, at: int, parent: Exchange) -> str | None:
        """Whether the template, as deployed, would show the model other than what it saw and wrote.

        White space and the spelling of a call's arguments do not count, since no parser gives those back.
        """
        if self._mode == "keep":
            return None
        said, now = parent.reading.said, self._words(asked.prompt)
        before, written = self._words(parent.asked.prompt), self._words(parent.reading.written)
        if not said.calls:
            kept = asked.prompt.startswith(parent.asked.prompt) and now.startswith(before + written)
        else:
            # With no results, so that nothing in those can pass for the reply.
            emptied = [*asked.messages[: at + 1], *(message | {"content": "."} for message in asked.messages[at + 1 :])]
            reply = self._words(self._codec.render(emptied, asked.frame)).removeprefix(before)
            opened = END_THINK in reply.rpartition(self._words(said.calls[0][0]))[0]
            kept = asked.prompt.startswith(parent.asked.prompt) and opened == (END_THINK in written)
            kept &= self._words(said.reasoning) in reply and self._words(said.text) in reply
        thoughts = (self._words(str(message.get("reasoning_content", ""))) for message in asked.messages)
        return None if kept else "template" if all(thought in now for thought in thoughts) else "reasoning"

    def _words(self, text: str) -> str:
        text = self._codec.controls.pattern.sub(lambda m: "" if m[0] in self._unsaid else m[0], text.replace(BREAK, ""))
        return re.sub(r"\s+", "", text)

    def _extended(self, asked: Asked, at: int, parent: Exchange) -> Context:
        call = parent.call
        ids = splice(self._codec, asked.frame, asked.messages, at, call)
        before = call.context_keys + call.sampled_ids
        notes = ("unclosed_reasoning",) * parent.reading.said.unclosed
        notes += ("restored_reasoning",) * (parent.message != asked.messages[at])
        swapped = shared_length(ids, before) < len(before) and self._codec.has_template
        return Context(ids, parent, "stop_token" if swapped else None, notes)

    def _difference(self, before: Exchange, asked: Asked, cause: str) -> str:
        texts = before.asked.prompt + before.reading.written, asked.prompt
        was, now = (MARKS.sub(lambda mark: f"[image {mark[1][:8]}]", text).replace(BREAK, "") for text in texts)
        place = shared_length(was, now)
        fix = 'Set it to "template" to let the history branch' + ', or to "keep"' * (cause in ("template", "reasoning"))
        return (
            f"chat.history is strict, but this turn does not extend the last: {CAUSES[cause]}. After "
            f"{was[max(place - 40, 0) : place]!r}, the model had seen {was[place : place + 60]!r}, and would now see "
            f"{now[place : place + 60]!r}. {fix}."
        )


def _echoes(echo: Message, reply: Message) -> bool:
    return identity([echo]) in (identity([reply]), identity([without_reasoning(reply)]))


def _only_reasoning_went(messages: Sequence[Message], previous: Exchange | None) -> bool:
    before = [] if previous is None else previous.conversation
    now = list(messages[: len(before)])
    return now != before and len(now) == len(before) and all(map(_echoes, now, before))


def branches(exchanges: Sequence[Exchange], shown: Sequence[Message]) -> list[list[Message]]:
    """The conversations that no later one, and not the one that is shown, begins with."""
    kept = [list(shown)]
    for conversation in (exchange.conversation for exchange in reversed(exchanges)):
        if not any(other[: len(conversation)] == conversation for other in kept):
            kept.append(conversation)
    return kept[:0:-1]
