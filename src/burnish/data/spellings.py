"""The ways in which APIs and other trainers spell a message's parts, a tool call and a tool's schema."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from burnish.core.errors import BadTask
from burnish.core.messages import is_image_part
from burnish.core.plain import as_json
from burnish.core.records import TEXT_KEYS, TEXT_TYPES, Message, Schema, text_of
from burnish.data.names import as_data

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
_PART_MARKS = ("train", "weight", "loss", "loss_weight", "trainable")


@dataclass
class Content:
    """A message's content, taken apart."""

    shown: list[Any] = field(default_factory=list)  # the text and image parts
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
    if mark := next((name for name in _PART_MARKS if part.get(name, 1) != 1), None):
        raise BadTask(f"a part of a message has its own {mark}. Only a whole turn can be left untrained: mark that.")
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
        content.results.append(as_result(part))
    elif part.keys() != {"type"} or kind not in TEXT_TYPES:
        what = f"the type {kind}" if "type" in part else f"the fields {', '.join(map(str, part))}"
        raise BadTask(f"a message has a part of {what}, which would be lost. Use only text, images and tool calls.")


def as_result(given: Mapping[str, Any]) -> Message:
    """Return the message of a tool's result."""
    said = next((given[key] for key in ("content", "response", "output", "value") if given.get(key) is not None), "")
    if isinstance(said, list) and said and all(isinstance(each, Mapping) and each.keys() == {"json"} for each in said):
        said = said[0]["json"] if len(said) == 1 else [each["json"] for each in said]
    message = {"role": "tool", "content": result_content(said)}
    if call_id := next(filter(None, map(given.get, _CALL_IDS)), None):
        message["tool_call_id"] = call_id
    return message | ({"name": given["name"]} if given.get("name") else {})


def result_content(said: Any) -> Any:
    """Return what a tool gave as text or as parts. Its own data become JSON."""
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
    if isinstance(value, dict):
        return {key: without_nulls(item, but) for key, item in value.items() if item is not None or key in but}
    return [without_nulls(item, but) for item in value] if isinstance(value, list) else value
