"""From the ways in which data sets write a conversation to plain messages."""

import json
import re
from collections.abc import Mapping
from typing import Any

from burnish.core.errors import BadTask
from burnish.core.parts import is_image_part
from burnish.core.plain import as_json
from burnish.core.records import Message, Schema, text_of
from burnish.data.names import as_data, is_blank, parsed, plain_name

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|name|tool_calls|tool_call_id|from|value)["']\s*:""")


def as_messages(value: Any, what: str, surely: bool = False) -> list[Message] | None:
    """OpenAI's messages or ShareGPT's, or one of them, or JSON text that holds those. None for other text."""
    if isinstance(value, str):
        if not surely and not _LIKE_MESSAGES.match(value):
            return None
        try:
            value = parsed(value)
        except ValueError as error:
            if surely or re.match(r"""\s*\[\s*\{\s*["'](role|from)""", value):
                raise BadTask(f"its {what} is not valid JSON ({error}). Mend it.") from None
            return None
        if not surely and not all(map(_has_role, value if isinstance(value, list) else [value])):
            return None  # an answer may well be JSON
    listed = [value] if isinstance(value, Mapping) else as_json(value) if hasattr(value, "tolist") else value
    if not isinstance(listed, list | tuple) and not surely:
        return None
    if not isinstance(listed, list | tuple) or not all(map(_has_role, listed)):
        raise BadTask(
            f"its {what} is {value!r:.60}. Make it {'' if surely else 'text, or '}a list of messages, each with a "
            '"role" and "content".'
        )
    # Arrow gives every object in a column the fields of all the others, as nulls.
    padded = any(each.get("tool_calls", ()) is None and each.get("role") != "assistant" for each in listed)
    return _with_ids([_message(each, padded) for each in listed])


def as_tools(value: Any) -> list[Schema]:
    """Schemas in OpenAI's form, from a row's column of them."""
    value = as_data(value, scalars=True)
    listed = as_json(value) or []
    listed = listed if isinstance(listed, list) else [listed]
    functions = [each.get("function", each) if isinstance(each, dict) else each for each in listed]
    if not all(isinstance(each, dict) and "name" in each for each in functions):
        raise BadTask(f'its tools are {value!r:.60}. Make them a list of schemas, each with a "name" and "parameters".')
    return [{"type": "function", "function": _without_nulls(each, but=("default", "const"))} for each in functions]


def is_taught(message: Message) -> bool:
    """Whether it is trained on. In OpenAI's files, a weight of 0 says that it is not."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def says_something(message: Message) -> bool:
    return bool(text_of(message).strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _has_role(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    is_openai = bool(item.get("role") and {"content", "tool_calls"} & item.keys())
    return is_openai or {"from", "value"} <= item.keys()


def _message(given: Mapping[str, Any], padded: bool) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", ""))
    content = message.pop("content", message.pop("value", ""))
    role = _ROLES.get(plain_name(speaker), speaker)
    if role not in _ROLES and not given.get("role"):
        raise BadTask(f"a message is from {speaker!r}. Use human, gpt, system, function_call or observation.")
    if speaker == "function_call":
        content, message["tool_calls"] = "", _calls_in(content)
    for name in ("thinking", "reasoning"):
        if isinstance(message.get(name), str):
            message.setdefault("reasoning_content", message.pop(name))
    if message.get("weight", 1) not in (0, 1):
        raise BadTask(f"a message has the weight {message['weight']!r:.20}. Make it 1, or 0 to leave it untrained.")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _without_nulls(_calls_in(calls)) if padded else _calls_in(calls)
    parts = isinstance(content, list) and (role != "tool" or all(map(_is_part, content)))
    if not parts and not isinstance(content, str):  # a number, or a tool's result
        content = json.dumps(as_json(content), ensure_ascii=False)
    return {"role": role, "content": content, **message}


def _is_part(item: Any) -> bool:
    return is_image_part(item) or (isinstance(item, Mapping) and item.get("type") == "text")


def _calls_in(value: Any) -> list[dict[str, Any]]:
    value = as_data(value, scalars=True)
    calls = as_json(value if isinstance(value, list | tuple) or hasattr(value, "tolist") else [value])
    if not all(isinstance(call, dict) and {"function", "name"} & call.keys() for call in calls):
        raise BadTask(f'a tool call is {value!r:.60}. Write it as {{"name": ..., "arguments": {{...}}}}.')
    return calls


def _with_ids(messages: list[Message]) -> list[Message]:
    """Some templates need each result to name its call. Those that do not answer the calls in order."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for place, call in enumerate(calls):
                call["id"] = call.get("id") or f"call{number:03}{place:02}"
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting and is_blank(message.get("tool_call_id")):
            message["tool_call_id"] = waiting.pop(0)
    return messages


def _without_nulls(value: Any, but: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, but) for key, item in value.items() if item is not None or key in but}
    return [_without_nulls(item, but) for item in value] if isinstance(value, list) else value
