"""The one form that messages are compared and rendered in."""

import contextlib
import copy
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from burnish.chat.controls import BREAK
from burnish.chat.turn import Refused
from burnish.core.messages import joined, pictures_in
from burnish.core.plain import as_json
from burnish.core.records import Message, is_text_part, text_of

TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
_UNSAID = (*TOKEN_FIELDS, "cache_control")


def normalised(messages: Sequence[Mapping[str, Any]], earlier: Sequence[Message] = ()) -> list[Message]:
    """Copies, with null as empty, text parts joined, arguments parsed, and each result named after its call.

    That call may be among the `earlier` messages, which are normalised already.
    """
    result: list[Message] = []
    for given in messages:
        said = ((key, value) for key, value in given.items() if key not in _UNSAID)
        message = {key: value if type(value) is str else copy.deepcopy(value) for key, value in said}
        content = message.get("content")
        if content is None or (isinstance(content, list) and all(map(is_text_part, content))):
            message["content"] = text_of(message)
        elif not isinstance(content, str) and pictures_in([message]):
            message["content"] = joined(content)
        for key in ("tool_calls", "reasoning_content"):
            if not message.get(key):
                message.pop(key, None)
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_call, message["tool_calls"]))
            if content is None and any("function" not in call for call in message["tool_calls"]):
                message["content"] = None  # a message in the template's own form reaches it as it was
        result.append(message)
        if message.get("role") == "tool" and not message.get("name"):
            message |= _name_of(message.get("tool_call_id"), chain(reversed(result), reversed(earlier)))
    return result


def _name_of(call_id: Any, latest_first: Iterable[Message]) -> dict[str, str]:
    """Return the `name` field for the result of the latest call with this id, or nothing if there is no such call."""
    for message in latest_first:
        for call in reversed(message.get("tool_calls", ())):
            if "function" in call and call.get("id") == call_id:
                return {"name": call["function"]["name"]}
    return {}


def _call(call: Any) -> dict[str, Any]:
    if isinstance(call, Mapping) and not {"function", "name"} & call.keys():
        return dict(call)  # a form of the template's own
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Refused(f'A tool call is {call!r:.80}. Write it as {{"function": {{"name": ..., "arguments": ...}}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        raise Refused(f"A call of {function['name']} has the arguments {arguments!r:.60}. Make them a JSON object.")
    id_ = {"id": call["id"]} if call.get("id") else {}
    return id_ | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(parts, default=str, skipkeys=True).encode(), digest_size=16).hexdigest()


def identity(messages: Sequence[Message]) -> str:
    """Equal for equal messages, in whatever order their fields come. Python itself takes 1, 1.0 and True for equal."""
    return digest(json.dumps(as_json(messages), sort_keys=True))


def not_yet_opened(prompt: str, text: str) -> str:
    """Return the beginning of a reply without a tag, such as <think>, that the template's prompt already ends with."""
    tag = re.match(r"\s*(<[^<>]+>|\[[^][]+\])", text)
    if not tag or not prompt.rstrip().replace(BREAK, "").endswith(tag[1]):
        return text
    return text[tag.end() :].removeprefix(prompt[len(prompt.rstrip()) :])


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}
