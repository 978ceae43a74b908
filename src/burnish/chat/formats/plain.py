"""Tools in plain text, for a template that cannot write them. It is kept easy enough for the smallest models."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from burnish.chat.formats.calls import HERMES, NAME, Format, Parameters, ToolCall, parameters_of
from burnish.chat.formats.values import Cursor, kinds
from burnish.core.records import Message, Schema, text_of

_TAKEN = ("think", "result", "tool_call")  # as tags these mean something else, so such a tool is called Hermes's way
_FENCE = "```"


def instruction(tools: Sequence[Schema]) -> str:
    lines = ["You can use tools. To use one, write it as shown and stop. Its output comes back in <result></result>."]
    for tool, (name, parameters) in zip(tools, parameters_of(tools).items(), strict=False):
        properties = {key: _mapping(schema) for key, schema in (parameters.get("properties") or {}).items()}
        lines += ["", _example(name, parameters), tool.get("function", tool).get("description") or ""]
        bare = _bare(parameters)
        for key, schema in properties.items():
            optional = "" if key in (parameters.get("required") or ()) else " (optional)"
            details = {word: value for word, value in schema.items() if word not in ("type", "title", "description")}
            kind = "" if key == bare else " or ".join(sorted(kinds(schema)))
            if words := [*filter(None, [kind, schema.get("description"), details and _json(details)])]:
                lines.append(f"- {key}{optional}: {'; '.join(map(str, words))}")
            elif key != bare:
                lines.append(f"- {key}{optional}")
        if bare and len(properties) > 1:
            lines.append(f"With optional arguments: {_written(name, {bare: '...', '...': '...'}, parameters)}")
        if "$defs" in parameters:
            lines.append(f"$defs: {_json(parameters['$defs'])}")
    return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip()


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
            message = {"role": "user", "content": f"<result>{text_of(message)}</result>"}
        if pair == {"tool"} or (alternate and pair == {"tool", "user"}):
            done[-1] = done[-1] | {"content": f"{text_of(done[-1])}\n{text_of(message)}"}
            previous = "tool"
        else:
            done.append(message)
            previous = role
    return done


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
    required, properties = parameters.get("required") or (), parameters.get("properties") or {}
    return required[0] if len(required) == 1 and kinds(properties.get(required[0])) == {"string"} else None


def _example(name: str, parameters: Mapping[str, Any]) -> str:
    if bare := _bare(parameters):
        return _written(name, {bare: bare}, parameters)
    return _written(name, dict.fromkeys(parameters.get("properties") or (), "..."), parameters).replace('"..."', "...")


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


def _mapping(schema: Any) -> Mapping[str, Any]:
    return schema if isinstance(schema, Mapping) else {}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
