"""Extending the ids that were sampled by what a template writes after them, whichever template it is.

The template renders the real history with a stand-in for the reply, which holds a marker. Only what follows the marker
is used, so it makes no difference what the template does to the reply or to earlier turns.
"""

import re
import secrets
from collections.abc import Sequence

from burnish.chat.abridged import Outline
from burnish.chat.codec import Codec, Frame, Reading
from burnish.chat.turn import Refused
from burnish.core.records import Call, Message, shared_length

MARK = f"m{secrets.token_hex(6)}"
CLOSING_TOKENS = 16  # the end of a reply that is searched for the syntax which closes it


class Unspliceable(Refused):
    """The template does not write a reply exactly once."""


def bridge(codec: Codec, frame: Frame, messages: Sequence[Message], at: int, call: Call) -> str:
    """Return the text between what the call sampled, which is message number `at`, and the reply to these messages."""
    history, new = [*messages[:at], _stand_in(codec, messages[at])], messages[at + 1 :]
    calls = "tool_calls" in history[-1]
    tail = _after_mark(codec.render([*history, *new], frame))
    final = _units(codec, _after_mark(codec.render(history, frame, header=False)))
    closing = final[: shared_length(final, _units(codec, tail))]
    body = without_stop(codec, call)
    return tail.removeprefix(_written(codec, closing, body, calls, codec.detokenise(call.sampled_ids[len(body) :])))


def plain_bridge(codec: Codec, before: str, prompt: str, call: Call, reading: Reading) -> str | None:
    """Return the bridge with no more rendering, if the template wrote the reply to the letter and then closed it.

    `before` is the prompt of the call, and `prompt` the one that follows it.
    """
    if not prompt.startswith(said := before + reading.written):
        return None
    closer, last = codec.controls.pattern.match(prompt, len(said)), call.sampled_ids[-1]
    if closer is None or reading.stop_string is not None:
        return None
    if last in codec.stop_ids:
        closed = closer[0] == codec.controls.special.get(last)
    else:
        closed = not reading.said.calls and codec.controls.special.keys().isdisjoint(call.sampled_ids[-CLOSING_TOKENS:])
    return prompt[len(said) :] if closed else None


def filled_form(codec: Codec, frame: Frame, outline: Outline, turn: list[Message]) -> str | None:
    """Return what the template writes for a turn of plain texts, after the outline's prompt; or None if it cannot tell.

    The template is rendered once with a probe for each text. If it copies those, later turns only fill in that form.
    """
    if not all(map(codec.abridger.plain, turn)):
        return None
    texts = [codec.escaped(message["content"], message["role"]) for message in turn]
    spaces = [(text[: -len(text.lstrip())], text[len(text.rstrip()) :]) for text in texts]  # which may get trimmed
    if (key := (*spaces, *(message["role"] for message in turn))) not in outline.forms:
        probes = [f"{number}{codec.abridger.probe}" for number in range(len(turn))]
        probed = [each | {"content": probe.join(ends)} for each, probe, ends in zip(turn, probes, spaces, strict=True)]
        prompt = codec.render_normalised(outline.messages + probed, frame)
        pieces = re.split(f"([0-9]{re.escape(codec.abridger.probe)})", prompt.removeprefix(outline.prompt or ""))
        copied = (
            pieces[1::2] == probes and prompt.startswith(outline.prompt or "") and "zq7" not in "".join(pieces[::2])
        )
        outline.forms[key] = pieces[::2] if copied else None
    if (form := outline.forms[key]) is None:
        return None
    return form[0] + "".join(text.strip() + after for text, after in zip(texts, form[1:], strict=True))


def quotes_earlier_turns(codec: Codec, frame: Frame, outline: Outline, turn: list[Message]) -> bool:
    """Return whether a text of an earlier turn is written again after a turn's reply."""
    samples = outline.messages[len(outline.opening) :]
    earlier = [message | {"content": MARK[::-1]} if message["content"] else message for message in samples]
    try:
        text = codec.render([*outline.opening, *earlier, _stand_in(codec, turn[0]), *turn[1:]], frame)
    except Refused:
        return True  # It cannot be told, so it may be.
    return MARK[::-1] in text.partition(MARK)[2]


def without_stop(codec: Codec, call: Call) -> list[int]:
    """Either the bridge begins with the stop token that was sampled, or that one is left as a branch of its own."""
    return call.sampled_ids[:-1] if call.sampled_ids[-1] in codec.stop_ids else call.sampled_ids


def follow_the_reply(codec: Codec, frame: Frame, messages: Sequence[Message], at: int) -> bool:
    """Whether the messages after `at` are written after it. Some templates move a system message to the top.

    Templates trim and escape what they write, so this looks for markers in their place.
    """
    marked = [message | {"content": f"{MARK[::-1]}x{number}x"} for number, message in enumerate(messages[at + 1 :])]
    text = codec.render([*messages[:at], _stand_in(codec, messages[at]), *marked], frame)
    for message in (message for message in marked if message["content"] not in text):
        raise Refused(
            f"The model's chat template leaves out a {message['role']} message that follows a reply. "
            "Give it another role, or set chat.template to a template that writes it."
        )
    return text.count(MARK) != 1 or all(message["content"] in text.partition(MARK)[2] for message in marked)


def _stand_in(codec: Codec, reply: Message) -> Message:
    """Names and ids are kept, since some templates print them with the results."""
    if not (all("function" in call for call in reply.get("tool_calls", [{}])) and codec.template.native):
        return {"role": "assistant", "content": MARK}
    *others, last = (call | {"function": call["function"] | {"arguments": {}}} for call in reply["tool_calls"])
    last["function"]["arguments"] = {"x": MARK}
    return {"role": "assistant", "content": "", "tool_calls": [*others, last]}


def _after_mark(text: str) -> str:
    if (count := text.count(MARK)) != 1:
        raise Unspliceable(
            f"The model's chat template writes an earlier reply {count} times, so the sampled tokens cannot be kept "
            'in its place. Set chat.history to "template".'
        )
    return text.partition(MARK)[2]


def _units(codec: Codec, text: str) -> list[str]:
    """Control tokens, and single characters."""
    return re.findall(f"{codec.controls.pattern.pattern}|.", text, re.DOTALL)


def _written(codec: Codec, closing: list[str], body: list[int], calls: bool, stop: str) -> str:
    """How much of the syntax that ends a reply the model has written itself."""
    ending, stops = codec.detokenise(body[-CLOSING_TOKENS:]), {codec.detokenise([id_]) for id_ in codec.stop_ids}
    end = next((place for place, unit in enumerate(closing) if unit in stops), len(closing))
    if closing[end : end + 1] == [stop]:  # it ended the turn as the template would, in a spelling of its own
        return "".join(closing[:end])
    if calls:  # they parsed, so their syntax is complete however it is spaced; what closes the turn may not be
        unwritten = (place for place, unit in enumerate(closing) if unit[1:] and unit not in ending)
        complete = "".join(closing[: min(end, next(unwritten, end))])
        return complete if ending[-1:].isspace() else complete.rstrip()
    beginnings = ("".join(closing[:length]) for length in range(end, -1, -1))
    return next(text for text in beginnings if ending.endswith(text))
