"""What an episode has been asked, and the context that a new turn gets from that.

No gradient rests on any of this: a call records the ids that it really saw. A fork costs only the tokens to read again.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from burnish.chat.abridged import Outline
from burnish.chat.codec import MARKS, Codec, Frame, Reading
from burnish.chat.controls import BREAK
from burnish.chat.messages import digest, identity, without_reasoning
from burnish.chat.reply import END_THINK
from burnish.chat.splice import (
    Unspliceable,
    bridge,
    filled_form,
    follow_the_reply,
    plain_bridge,
    quotes_earlier_turns,
    without_stop,
)
from burnish.chat.transcript import Transcript
from burnish.chat.turn import Refused
from burnish.core.errors import BurnishError
from burnish.core.messages import pictures_in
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


@dataclass(eq=False)
class Asked:
    transcript: Transcript
    frame: Frame
    codec: Codec
    outline: Outline | None = None  # of the messages, once they have been abridged

    @property
    def messages(self) -> list[Message]:
        return self.transcript.messages

    @cached_property
    def prompt(self) -> str:
        """All of the messages, as the template writes them. A turn that extends the last one seldom needs this."""
        return self.codec.render_normalised(self.messages, self.frame)

    @property
    def last_reply(self) -> int | None:
        places = reversed(range(len(self.messages)))
        return next((at for at in places if self.messages[at]["role"] == "assistant"), None)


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
    unchanged: int | None = None  # how many of its `own` messages `previous` was asked too, if that is known


@dataclass(frozen=True)
class Context:
    ids: list[int]  # `keyed` by its pictures
    parent: Exchange | None = None
    fork: str | None = None
    notes: tuple[str, ...] = ()  # to be counted
    error: NotExtended | None = None  # if a reply is sampled from it
    shared: int | None = None  # how many of the ids are the parent's, if that is known


@dataclass(frozen=True)
class Rendered:
    """A conversation, whole or abridged, that goes on after the reply of an earlier exchange."""

    messages: list[Message]
    at: int  # the place of that reply
    frame: Frame
    before: str  # the prompt of the messages before it
    prompt: str  # of all


@dataclass(frozen=True)
class Shortcut:
    """How a turn extends an earlier one, as found from an abridgement of its messages."""

    parent: Exchange
    abridged: Rendered
    bridge: str


class History:
    def __init__(self, codec: Codec, mode: str) -> None:
        self._codec, self._mode = codec, mode
        self._unsaid = set(codec.controls.special.values()) - {END_THINK}
        self._by_messages: defaultdict[str, list[Exchange]] = defaultdict(list)
        self._latest: tuple[Call | None, list[int]] = None, []  # a call, and its whole context

    def add(self, exchange: Exchange, context_keys: list[int]) -> None:
        self._by_messages[exchange.asked.transcript.identity()].append(exchange)
        self._latest = exchange.call, context_keys

    def shortcut(self, asked: Asked, hints: Hints) -> Shortcut | None:
        """Return how a turn extends an earlier one, unless it takes the whole conversation to tell."""
        at = asked.last_reply
        parent, cause = self._parent(asked, at, hints)
        if at is None or parent is None or cause or not self._codec.abridger.usable(asked.frame.options):
            return None
        outline, kind, shape = self._outline(asked, at, parent)
        shortcut = self._abridged(asked, at, parent, outline) if self._codec.abridger.trusts(shape) else None
        asked.outline = outline.after(kind, asked.messages[at:])
        return shortcut

    def context(self, asked: Asked, hints: Hints, shortcut: Shortcut | None = None) -> Context:
        if shortcut is not None:
            return self._extended(shortcut.abridged, shortcut.parent, shortcut.bridge)
        at = asked.last_reply
        parent, cause = self._parent(asked, at, hints)
        continues = not cause
        if at is not None and (parent or hints.previous):
            in_order = follow_the_reply(self._codec, asked.frame, asked.messages, at)
            cause = cause or (None if in_order else "template")
        if at is not None and parent is not None and continues:
            whole, text = Rendered(asked.messages, at, asked.frame, parent.asked.prompt, asked.prompt), None
            try:
                if not (cause := cause or self._rewritten(whole, parent)):
                    text = bridge(self._codec, asked.frame, asked.messages, at, parent.call)
            except Unspliceable:
                if self._mode != "template":
                    raise
                cause = "template"
            self._check_abridgement(asked, at, parent, text)
            if text is not None:
                return self._extended(whole, parent, text)
        before, alike = parent or hints.previous, self._by_messages[asked.transcript.identity()]
        repeated = parent is None and any(each.asked.frame.digest == asked.frame.digest for each in alike)
        if repeated or (before is None and hints.sampled_ids is None):
            cause = None
        error = (
            NotExtended(self._difference(before, asked, cause)) if cause and before and self._mode == "strict" else None
        )
        return Context(self._codec.encode(asked.prompt, pictures_in(asked.messages)), parent, cause, error=error)

    def _outline(self, asked: Asked, at: int, parent: Exchange) -> tuple[Outline, Hashable, Hashable]:
        """Return the outline of the turns before the last, the kind of that one, and the shape of their abridgement."""
        abridger = self._codec.abridger
        outline, kind = (
            parent.asked.outline or abridger.outline(asked.messages[:at]),
            abridger.kind(asked.messages[at:]),
        )
        return outline, kind, (self._mode, asked.frame.digest, abridger.shape(outline, kind))

    def _abridged(self, asked: Asked, at: int, parent: Exchange, outline: Outline) -> Shortcut | None:
        """Return None if the abridgement does not extend the parent, for which only the whole can give the cause."""
        codec, frame, turn = self._codec, asked.frame, asked.messages[at:]
        try:
            before = outline.prompt = outline.prompt or codec.render_normalised(outline.messages, frame)
            filled = filled_form(codec, frame, outline, turn)
            if filled and (text := plain_bridge(codec, "", filled, parent.call, parent.reading)):
                return Shortcut(parent, Rendered(turn, 0, frame, "", filled), text)
            messages = outline.messages + turn
            prompt = before + filled if filled else codec.render_normalised(messages, frame)
            rendered = Rendered(messages, len(messages) - len(turn), frame, before, prompt)
            text = plain_bridge(codec, before, prompt, parent.call, parent.reading)
            if text is None and not self._rewritten(rendered, parent):
                text = bridge(codec, frame, messages, rendered.at, parent.call)
        except Refused:
            return None
        return None if text is None else Shortcut(parent, rendered, text)

    def _check_abridgement(self, asked: Asked, at: int, parent: Exchange, text: str | None) -> None:
        """Compare the bridge of the whole conversation, or its lack of one, with what an abridgement gives."""
        abridger = self._codec.abridger
        if abridger.usable(asked.frame.options):
            outline, _, shape = self._outline(asked, at, parent)
            if not abridger.trusts(shape) and (shortcut := self._abridged(asked, at, parent, outline)):
                quotes = quotes_earlier_turns(self._codec, asked.frame, outline, asked.messages[at:])
                abridger.checked(shape, agreed=shortcut.bridge == text and not quotes)

    def _parent(self, asked: Asked, at: int | None, hints: Hints) -> tuple[Exchange | None, str | None]:
        """The exchange that gave the last reply; and if that cannot be extended, why."""
        if at is None:
            return None, "restart"
        echo = asked.messages[at]
        found = [each for each in self._by_messages[asked.transcript.identity(at)] if _echoes(echo, each.message)]
        if not found:
            return None, "reasoning" if _only_reasoning_went(asked.messages, hints.previous) else "edit"
        found = [each for each in found if each.message == echo] or found
        found = [each for each in found if hints.own and each is hints.previous] or found
        found = [each for each in found if each.call.sampled_ids == hints.sampled_ids] or found
        same_frame = [each for each in found if each.asked.frame.digest == asked.frame.digest]
        if not same_frame:
            return found[-1], "frame"
        if same_frame[1:] and len({digest(each.call.context_ids, each.call.sampled_ids) for each in same_frame}) > 1:
            return same_frame[-1], "ambiguous"
        # Many clients have no field for reasoning, so leaving it out is an edit only for one that was given it.
        dropped = same_frame[-1].message != echo and (hints.own or self._mode != "keep")
        return same_frame[-1], "reasoning" if dropped else None

    def _rewritten(self, asked: Rendered, parent: Exchange) -> str | None:
        """Whether the template, as deployed, would show the model other than what it saw and wrote.

        White space and the spelling of a call's arguments do not count, since no parser gives those back.
        """
        if self._mode == "keep":
            return None
        said, now, at = parent.reading.said, self._words(asked.prompt), asked.at
        before, written = self._words(asked.before), self._words(parent.reading.written)
        if not said.calls:
            kept = asked.prompt.startswith(asked.before) and now.startswith(before + written)
        else:
            # With no results, so that nothing in those can pass for the reply.
            emptied = [*asked.messages[: at + 1], *(message | {"content": "."} for message in asked.messages[at + 1 :])]
            reply = self._words(self._codec.render(emptied, asked.frame)).removeprefix(before)
            opened = END_THINK in reply.rpartition(self._words(said.calls[0][0]))[0]
            kept = asked.prompt.startswith(asked.before) and opened == (END_THINK in written)
            kept &= self._words(said.reasoning) in reply and self._words(said.text) in reply
        thoughts = (self._words(str(message.get("reasoning_content", ""))) for message in asked.messages)
        return None if kept else "template" if all(thought in now for thought in thoughts) else "reasoning"

    def _words(self, text: str) -> str:
        text = self._codec.controls.pattern.sub(lambda m: "" if m[0] in self._unsaid else m[0], text.replace(BREAK, ""))
        return re.sub(r"\s+", "", text)

    def _extended(self, asked: Rendered, parent: Exchange, text: str) -> Context:
        """Return the parent's context, then the ids that it sampled, and then those of the bridge `text`."""
        codec, call = self._codec, parent.call
        before = self._latest[1] if call is self._latest[0] else call.context_keys
        new = without_stop(codec, call) + codec.encode(text, pictures_in(asked.messages), continuing=True)
        notes = ("unclosed_reasoning",) * parent.reading.said.unclosed
        notes += ("restored_reasoning",) * (parent.message != asked.messages[asked.at])
        kept = shared_length(new, call.sampled_ids)
        fork = "stop_token" if kept < len(call.sampled_ids) and codec.has_template else None
        return Context(before + codec.interned(new), parent, fork, notes, shared=len(before) + kept)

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
    if echo == reply and "tool_calls" not in reply:  # Only a call's arguments hold numbers, which == may confuse.
        return True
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
