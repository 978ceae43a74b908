"""Tools in plain text, for a template that cannot write them. It is kept easy enough for the smallest models."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from burnish.chat.formats.calls import HERMES, NAME, Format, Parameters, ToolCall, parameters_of
from burnish.chat.formats.values import Cursor, kinds
from burnish.core.messages import joined, parts_of, pictures_in
from burnish.core.records import Message, Schema, is_text_part, text_of

_TAKEN = ("think", "result", "tool_call")  # as tags these mean something else, so such a tool is called Hermes's way
_FENCE = "```"


def instruction(tools: Sequence[Schema]) -> str:
    head = "You can use tools. To use one, write it as shown and stop."
    return "\n\n".join([head, *("\n".join(filter(None, _described(tool))) for tool in tools)])


def _described(tool: Schema) -> Iterator[str]:
    ((name, parameters),) = parameters_of([tool]).items()
    bare = _bare(parameters)
    yield _example(name, parameters)
    yield str(tool.get("function", tool).get("description") or "")
    for key, schema in parameters["properties"].items():
        kind = "" if key == bare else " or ".join(sorted(kinds(schema))) or "any"
        details = {word: value for word, value in schema.items() if word not in ("type", "title", "description")}
        if words := [*filter(None, [kind, schema.get("description"), details and _json(details)])]:
            yield f"- {key}{'' if key in parameters['required'] else ' (optional)'}: {'; '.join(map(str, words))}"
    if bare and len(parameters["properties"]) > 1:
        yield f"Or with options: {_example(name, {**parameters, 'required': []})}"
    if "$defs" in parameters:
        yield f"$defs: {_json(parameters['$defs'])}"


def rewritten(messages: Sequence[Message], tools: Sequence[Schema], alternate: bool) -> list[Message]:
    """Calls become the assistant's text, and results the user's. With `alternate`, a user beside results joins them."""
    known, done, previous = parameters_of(tools), list[Message](), None
    for message in messages:
        role, pair = message["role"], {previous, message["role"]}
        if calls := [call["function"] for call in message.get("tool_calls") or ()]:
            lines = [text_of(message), *(_written(c["name"], c["arguments"], known.get(c["name"])) for c in calls)]
            message = message | {"content": "\n".join(filter(None, lines))}
            del message["tool_calls"]
        elif role == "tool":
            parts = parts_of(message["content"]) if pictures_in([message]) else [text_of(message)]
            result = [_inside_result(part) if is_text_part(part) else part for part in parts]
            message = {"role": "user", "content": joined("<result>", result, "</result>")}
        if pair == {"tool"} or (alternate and pair == {"tool", "user"}):
            done[-1] = done[-1] | {"content": joined(done[-1]["content"], "\n", message["content"])}
            previous = "tool"
        else:
            done.append(message)
            previous = role
    return done


def _inside_result(part: Any) -> str:
    return text_of({"content": [part]}).replace("</result>", "<\\/result>")


def formats(tools: Parameters) -> list[Format]:
    found = [HERMES]
    for name, parameters in tools.items():
        if name not in _TAKEN:
            rest = _example(name, parameters).removeprefix(f"<{name}>")
            found.append(Format(re.escape(f"<{name}>"), partial(_body, name), f"</{name}>", f"<{name}>", rest))
    if _bare(tools.get("python", {})):
        found.append(Format(rf"{_FENCE}python[ \t]*\r?\n", _fenced, _FENCE, f"{_FENCE}python\n", f"code\n{_FENCE}"))
    return found


def opening(name: str | None) -> str:
    """No prefix of the tools' own tags commits a reply to a call, so with no name it is Hermes's."""
    if name is None:
        return HERMES.opening.partition(NAME)[0]
    return HERMES.opening.replace(NAME, name) if name in _TAKEN else f"<{name}>"


def _bare(parameters: Mapping[str, Any]) -> str | None:
    """The parameter whose text may be the whole body of a call."""
    required = parameters.get("required", ())
    return required[0] if len(required) == 1 and kinds(parameters["properties"][required[0]]) == {"string"} else None


def _example(name: str, parameters: Mapping[str, Any]) -> str:
    if bare := _bare(parameters):
        return _written(name, {bare: bare}, parameters)
    return _written(name, dict.fromkeys(parameters["properties"], "..."), parameters).replace('"..."', "...")


def _written(name: str, arguments: dict[str, Any], parameters: Mapping[str, Any] | None) -> str:
    if name in _TAKEN:
        return f"{HERMES.opening.replace(NAME, name)} {_json(arguments)}}}\n{HERMES.end}"
    key = next(iter(arguments), None) if parameters is None else _bare(parameters)
    text = arguments[key] if key is not None and list(arguments) == [key] else None
    # Text that would be read back as something else goes as JSON.
    bare = isinstance(text, str) and f"</{name}>" not in text and not (text.lstrip()[:1] == "{" and str(key) in text)
    body = text if bare else _json(arguments).replace(f"</{name}>", f"\\u003c/{name}>")
    return f"<{name}>{body}</{name}>"


def _body(name: str, cursor: Cursor, tools: Parameters) -> Iterator[ToolCall]:
    bare, end = _bare(tools[name]), f"(?={re.escape(f'</{name}>')})"
    if bare is None:
        arguments = {} if cursor.maybe(end) else cursor.literal()
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not a JSON object")
        yield name, arguments
        return
    text = cursor.until(end, f"the closing </{name}>")
    with suppress(ValueError):
        inner = Cursor(text)
        if isinstance(arguments := inner.json(), dict) and bare in arguments and inner.maybe(r"\Z"):
            yield name, arguments
            return
    yield name, {bare: text}


def _fenced(cursor: Cursor, tools: Parameters) -> Iterator[ToolCall]:
    code = cursor.until(rf"(?={_FENCE}[ \t]*(?:\r?\n|\Z))", f"the closing {_FENCE}")
    yield "python", {str(_bare(tools["python"])): code.removesuffix("\n")}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
