"""This module reads conversations, in each of the ways that data sets write them, into plain messages.

A plain message has a `role` and `content`. An assistant's may have `reasoning_content`, `tool_calls`, a `weight` of 0
if it is not to be trained, and `prefix` if it is only the beginning of the reply.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from burnish.core.errors import BadTask
from burnish.core.messages import is_image_part
from burnish.core.plain import as_json
from burnish.core.records import TEXT_KEYS, TEXT_TYPES, Message, Schema, text_of
from burnish.data.names import as_data, as_flag, is_blank, parsed, plain_name

# Gemini and Bedrock give a part no type, and one key that says what it is.
_TYPE_BY_KEY = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
    "reasoningContent": "reasoning",
}
_CALLS = ("tool_call", "tool_use", "function_call")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_CALL_IDS = ("call_id", "toolUseId", "tool_use_id", "tool_call_id", "id")
_SCHEMAS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
_PART_FLAGS = ("train", "weight", "loss", "loss_weight", "trainable")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "tool_response", "function", "function_response", "observation", "ipython"), "tool"),
}
# Other trainers use these keys to say whether a turn is trained. torchtune's `masked` says the opposite.
_TRAIN_FLAGS = (*_PART_FLAGS, "loss_scale", "loss_mask", "step_loss_mask", "training")
_SPANS = ("train_detail", "training_detail")
_CONTENTS = ("content", "value", "parts", "text")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_ITEMS = ("function_call", "function_call_output", "reasoning")  # These items of OpenAI's Responses API have no role.
_READ = {"role", "from", "type", "tool_calls", "function_call", "masked", *_CONTENTS, *_REASONING, *_TRAIN_FLAGS}
# Hermes writes a result in the tags that a template would add again.
_IN_TAGS = re.compile(r"(?s)\s*<tool_response>\n?((?:(?!</tool_response>).)*?)\n?</tool_response>\s*")
_LIKE_MESSAGES = re.compile(
    r"""\s*(?P<list>\[\s*)?\{\s*["'](?P<key>role|from|content|value|parts|name|tool_calls|tool_call_id)["']\s*:"""
)


@dataclass
class Content:
    """A Content holds a message's parts, sorted by kind."""

    shown: list[Any] = field(default_factory=list)  # These are the text and image parts.
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # Anthropic, Gemini and Bedrock put these in a user's message.


def read_parts(parts: list[Any]) -> Content:
    """Take a list of parts apart. A part that would be lost is refused."""
    content = Content()
    for part in parts:
        if is_image_part(part):
            by_value = isinstance(part, Mapping) and part.get("value") is not None
            content.shown.append({"type": "image", "image": part["value"]} if by_value else part)
        elif isinstance(part, Mapping):
            _add_part(content, {key: value for key, value in part.items() if value is not None})
        else:
            content.shown.append({"type": "text", "text": str(part)})
    return content


def is_part(item: Any) -> bool:
    """Return whether an item of a tool's result is a part of a message, and not the tool's own data."""
    if is_image_part(item) or not isinstance(item, Mapping):
        return is_image_part(item)
    keys = {key for key, value in item.items() if value is not None}
    return item.get("type") in (*TEXT_TYPES, "tool_result") or keys == {"text"} or bool(keys & _TYPE_BY_KEY.keys())


def _add_part(content: Content, part: dict[str, Any]) -> None:
    if flag := next((name for name in _PART_FLAGS if part.get(name, 1) != 1), None):
        raise BadTask(f"a part of a message has its own {flag}. Only a whole turn can be left untrained: mark that.")
    kind = part.get("type") or ("reasoning" if part.get("thought") else "text")
    if key := next((key for key in _TYPE_BY_KEY if key in part and "type" not in part), None):
        kind, part = _TYPE_BY_KEY[key], part[key] if isinstance(part[key], dict) else {}
    if kind in TEXT_TYPES and part.keys() & {*TEXT_KEYS}:
        content.shown.append({"type": "text", "text": text_of({"content": [part]})})
    elif kind in ("reasoning", "thinking"):
        content.reasoning += str(part.get("thinking") or text_of({"content": [part.get("reasoningText", part)]}))
    elif kind in _CALLS:
        content.calls += as_calls(part.get("value") or part.get("tool_call") or part)
    elif kind == "tool_result":
        content.results.append(result_message(part))
    elif part.keys() != {"type"} or kind not in TEXT_TYPES:
        what = f"the type {kind}" if "type" in part else f"the fields {', '.join(map(str, part))}"
        raise BadTask(f"a message has a part of {what}, which would be lost. Use only text, images and tool calls.")


def result_message(given: Mapping[str, Any]) -> Message:
    said = next((given[key] for key in ("content", "response", "output", "value") if given.get(key) is not None), "")
    if isinstance(said, list) and said and all(isinstance(each, Mapping) and each.keys() == {"json"} for each in said):
        said = said[0]["json"] if len(said) == 1 else [each["json"] for each in said]
    message = {"role": "tool", "content": result_content(said)}
    if call_id := next(filter(None, map(given.get, _CALL_IDS)), None):
        message["tool_call_id"] = call_id
    return message | ({"name": given["name"]} if given.get("name") else {})


def result_content(said: Any) -> Any:
    """Return a tool's result as text or as parts. Any other data becomes JSON text."""
    if isinstance(said, list) and said and all(map(is_part, said)):
        return simplest(read_parts(said).shown)
    return said if isinstance(said, str) else json.dumps(as_json(said), ensure_ascii=False)


def simplest(parts: list[Any]) -> Any:
    """Return parts as one text, unless there is an image among them."""
    return parts if any(map(is_image_part, parts)) else text_of({"content": parts})


def as_calls(value: Any) -> list[dict[str, Any]]:
    """Return one tool call, or several, in OpenAI's form."""
    value = as_data(value, scalars=True)
    calls = []
    for given in as_json(value if isinstance(value, list | tuple) or hasattr(value, "tolist") else [value]):
        given = as_data(given)
        function = as_data(given.get("function") or given) if isinstance(given, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadTask(f'a tool call is {value!r:.60}. Write it as {{"name": ..., "arguments": {{...}}}}.')
        arguments: Any = next((function[key] for key in _ARGUMENTS if function.get(key) not in (None, "")), {})
        if not isinstance(arguments := as_data(arguments), dict):
            raise BadTask(f"a call of {function['name']} has the arguments {arguments!r:.60}. Make them a JSON object.")
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        call_id = next(filter(None, map(given.get, _CALL_IDS)), None)
        calls.append({"id": call_id, **call} if call_id else call)
    return calls


def as_tools(value: Any) -> list[Schema]:
    """Return schemas in OpenAI's form, from a row's column of them."""
    value = as_data(value, scalars=True)
    listed, functions = as_json(value) or [], list[Any]()
    for each in map(as_data, listed if isinstance(listed, list) else [listed]):
        each = each if isinstance(each, dict) else {}
        declared = each.get("functionDeclarations") or each.get("function_declarations")
        functions += declared or [as_data(each.get("function") or each.get("toolSpec") or each)]
    if not all(isinstance(each, dict) and "name" in each for each in functions):
        raise BadTask(
            f'its tools are {value!r:.60}. Make them a list of schemas, each with a "name" and "parameters". If the '
            'column is not for the model, set data.columns.tools = "".'
        )
    return [{"type": "function", "function": _function(each)} for each in functions]


def _function(given: dict[str, Any]) -> dict[str, Any]:
    function = {}
    for key, value in without_nulls(given, but=("default", "const")).items():
        if key in _SCHEMAS:
            function["parameters"] = value["json"] if isinstance(value, dict) and "json" in value else as_data(value)
        elif (key, value) != ("type", "function"):
            function[key] = value
    return function


def without_nulls(value: Any, but: tuple[str, ...] = ()) -> Any:
    """Return a copy of nested data without the keys whose value is None, except for the keys in `but`."""
    if isinstance(value, dict):
        return {key: without_nulls(item, but) for key, item in value.items() if item is not None or key in but}
    return [without_nulls(item, but) for item in value] if isinstance(value, list) else value


def as_messages(value: Any, what: str, surely: bool = False, padded: bool = False) -> list[Message] | None:
    """Return the messages that a cell holds: a list of them, one alone, or JSON text of either.

    Other text gives None, or with `surely` is refused. `what` names the cell in errors. A `padded` cell loses its
    nulls, since Arrow gives every object in a column the fields of all the others.
    """
    padded = (padded or hasattr(value, "tolist")) and not isinstance(value, str)
    if isinstance(value, str):
        if not (opening := _LIKE_MESSAGES.match(value)) and not surely:
            return None
        try:
            value = parsed(value)
        except ValueError as error:
            if surely or (opening and opening["list"] and opening["key"] in ("role", "from", "content")):
                raise BadTask(f"its {what} is not valid JSON ({error}). Mend it.") from None
            return None
        if not surely and not all(map(_is_plain_turn, value if isinstance(value, list) else [value])):
            return None  # A prompt or an answer may well be JSON.
    listed = as_sequence(value)
    if not isinstance(listed, list | tuple) and not surely:
        return None
    if not isinstance(listed, list | tuple) or not all(map(is_turn, listed)):
        allowed = "a list of messages" if surely else "text, or a list of messages"
        raise BadTask(f'its {what} is {value!r:.60}. Make it {allowed}, each with a "role" and "content".')
    if any(map(_calls_in_own_form, listed)):
        return list(listed)
    messages: list[Message] = []
    padded |= any(each.get("tool_calls", ()) is None and each.get("role") != "assistant" for each in listed)
    for given in without_nulls(list(listed)) if padded else listed:
        _append(messages, {key: value for key, value in given.items() if value is not None})
    return with_call_ids(messages)


def as_sequence(value: Any) -> Any:
    """Return a lone message or a NumPy array as a list. Any other value stays as it is."""
    if isinstance(value, Mapping):
        return [value]
    return as_json(value) if hasattr(value, "tolist") else value


def is_turn(item: Any) -> bool:
    """Return whether something is a message, in any spelling."""
    if not isinstance(item, dict | Mapping):
        return False
    if item.get("role") or item.get("from"):
        said = (*_CONTENTS, "tool_calls", "function_call", *_REASONING)
        return any(item.get(key) is not None for key in said) or (item.get("role") == "assistant" and "content" in item)
    return item.get("type") in _ITEMS


def _is_plain_turn(item: Any) -> bool:
    """Return whether JSON in a text is a message, and not a record that happens to have a role."""
    return is_turn(item) and bool(item.keys() & {"content", "tool_calls", "parts"} or {"from", "value"} <= item.keys())


def is_taught(message: Message) -> bool:
    """Return whether a plain message is trained on."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def says_something(message: Message) -> bool:
    return bool(text_of(message).strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _calls_in_own_form(message: Mapping[str, Any]) -> bool:
    """Return whether a message has nameless calls, in a form special to some template. It then stays as written."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list) or message.get("role") != "assistant":
        return False
    return any(isinstance(call, dict) and call and not {"function", "name"} & call.keys() for call in calls)


def _append(messages: list[Message], given: dict[str, Any]) -> None:
    """Add a written message to the plain ones. It may become several, or be merged into the last."""
    role, content = _role_and_content(given)
    messages += content.results
    if content.results and not content.shown:
        return
    message = {"role": "assistant" if role == "call" else role, "content": simplest(content.shown)}
    message |= {key: value for key, value in given.items() if key not in _READ}
    if given.get("type") in _ITEMS:
        message = {"role": "assistant", "content": ""}
    if reasoning := next((given[key] for key in _REASONING if isinstance(given.get(key), str)), content.reasoning):
        message["reasoning_content"] = reasoning
    for written in filter(lambda calls: not is_blank(calls), (given.get("tool_calls"), given.get("function_call"))):
        content.calls += as_calls(written)
    if content.calls:
        message["tool_calls"] = content.calls
    if not _is_trained(given, message["role"]):
        message["weight"] = 0
    last = messages[-1] if messages and messages[-1]["role"] == message["role"] == "assistant" else None
    only_thought = last is not None and last.keys() & {"reasoning_content", "tool_calls"} == {"reasoning_content"}
    if last is not None and (role == "call" or (only_thought and not last["content"])):  # The turn comes in pieces.
        if is_taught(last) != is_taught(message):
            raise BadTask("only a piece of an assistant's turn is marked not to be trained. Mark all of it, or none.")
        calls = [*last.get("tool_calls", ()), *content.calls]
        last |= {"content": last["content"] or message["content"]} | ({"tool_calls": calls} if calls else {})
    else:
        messages.append(message)


def _role_and_content(given: dict[str, Any]) -> tuple[str, Content]:
    if given.get("type") == "function_call_output":
        return "tool", Content(results=[result_message(given)])
    if given.get("type") == "function_call":
        return "call", Content(calls=as_calls(given))
    if given.get("type") == "reasoning":
        return "assistant", Content(reasoning=text_of({"content": given.get("content") or given.get("summary")}))
    sender = str(given.get("role") or given.get("from"))
    # A model may have roles of its own. Whether its template writes them is tried before the run.
    role = ROLES.get(sender) or ROLES.get(re.sub(r"\W", "", plain_name(sender)), sender)
    if role not in ROLES.values() and "role" not in given:
        raise BadTask(f"a message is from {sender!r}. Use human, gpt, system, function_call or observation.")
    said = next((given[key] for key in _CONTENTS if key in given), "")
    said = as_json(said) if hasattr(said, "tolist") else said
    if role == "call":
        return role, Content(calls=as_calls(said))
    if isinstance(said, Mapping) and is_part(said):
        said = [said]
    if isinstance(said, list | tuple) and (role != "tool" or all(map(is_part, said))):
        return role, read_parts(list(said))
    if role == "tool" and isinstance(said, str) and (wrapped := _IN_TAGS.fullmatch(said)):
        said = wrapped[1]
    return role, Content([result_content(said)])


def _is_trained(given: dict[str, Any], role: str) -> bool:
    """Return whether a message's flags let it be trained on. Flags that cannot be honoured are refused."""
    trained = True
    if name := next(filter(given.get, _SPANS), ""):
        raise BadTask(f"a message has {name}, which trains only some of it. Only a whole turn can be left untrained.")
    if role == "assistant" and as_flag(given.get("mask")) is not None:
        raise BadTask("a message has a mask, which some trainers learn from and others leave out. Call it `train`.")
    if role == "assistant" and given.get("label") is False:
        return False
    for name in filter(given.__contains__, (*_TRAIN_FLAGS, "masked")):
        if (flag := as_flag(given[name])) is None:
            raise BadTask(f"a message has the {name} {given[name]!r:.20}. Make it 1, or 0 to leave it untrained.")
        if role != "assistant" and flag and name in ("train", "training", "trainable"):
            raise BadTask(f"a {role} message is marked `{name}`, but only an assistant's turns are trained. Unmark it.")
        trained &= flag != (name == "masked")
    return trained or role != "assistant"


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give each call an id, since some templates need one. Results that name no call answer the calls in order."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for place, call in enumerate(calls):
                call["id"] = call.get("id") or f"call{number:03}{place:02}"
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting and is_blank(message.get("tool_call_id")):
            message["tool_call_id"] = waiting.pop(0)
    return messages
