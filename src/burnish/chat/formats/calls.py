"""The ways in which a tool call is written, and the one scanner that finds them in a reply."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from burnish.chat.formats.values import QUOTE, Cursor, listed, mapping, sound, typed
from burnish.core.records import Schema

ToolCall = tuple[str, dict[str, Any]]
Parameters = Mapping[str, Mapping[str, Any]]  # each tool's schema of its arguments, by its name
NAME = "TOOL_NAME"  # stands for a tool's name in a format's text, and for any known tool's in its `begin`
MAX_MALFORMED = 8  # a failure may have read to the end of the reply, so this keeps the scan linear

_NAME = r"[\w.:/-]{1,128}"


@dataclass(frozen=True)
class Format:
    begin: str  # a pattern, which has no groups
    body: Callable[[Cursor, Parameters], Iterable[ToolCall]]
    end: str
    opening: str  # a call, as far as its arguments
    rest: str  # the rest of an example
    markers: tuple[str, ...] = ()  # a template can have this format only if the first is in its source


def parameters_of(tools: Sequence[Schema]) -> Parameters:
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: _parameters(mapping(function.get("parameters"))) for function in functions}


def _parameters(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A schema comes from outside, so the two parts that are read get a known shape."""
    properties = {key: mapping(value) for key, value in mapping(schema.get("properties")).items()}
    required = [key for key in properties if key in listed(schema.get("required"))]
    return {**schema, "properties": properties, "required": required}


def scan(
    text: str, formats: Sequence[Format], tools: Parameters, clean: Callable[[str], str], most: int | None = None
) -> tuple[str, list[ToolCall], list[str]]:
    """The text around the calls after `clean`, at `most` so many calls, and what is wrong with each of the others."""
    names = "|".join(map(re.escape, tools))
    begin = re.compile("|".join(f"({form.begin.replace(NAME, names)})" for form in formats))
    kept, at = [], 0
    calls: list[ToolCall] = []
    malformed: list[str] = []
    while len(malformed) < MAX_MALFORMED and (match := begin.search(text, at)):
        form, cursor = formats[(match.lastindex or 1) - 1], Cursor(text, match.end())
        kept.append(clean(text[at : match.start()]))
        try:
            found = [(sound(name), sound(arguments)) for name, arguments in form.body(cursor, tools)]
            if form.end:
                cursor.take(re.escape(form.end), f"the closing {form.end}")
            if not found:
                raise ValueError("it names no tool")
            if most is not None and len(calls) + len(found) > most:
                raise ValueError("a reply may hold only one call")
            calls += found
            at = cursor.at
        except ValueError as error:
            example = (form.opening + form.rest).strip()
            malformed.append(f"The tool call could not be read: {error}. Write it like this:\n{example}")
            at = _end_of_broken(text, match, form.end)
            kept.append(text[match.start() : at])
    return "".join(kept) + clean(text[at:]), calls, malformed


def _end_of_broken(text: str, begun: re.Match[str], end: str) -> int:
    if end:
        return found + len(end) if (found := text.find(end, begun.end())) >= 0 else len(text)
    following = begun.re.search(text, max(begun.end(), begun.start() + 1))
    return following.start() if following else len(text)


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("its arguments are not an object")
    return value


def _json(cursor: Cursor, tools: Parameters) -> Iterator[ToolCall]:
    """An object with the name and the arguments, or a list of those."""
    value = cursor.json()
    for call in value if isinstance(value, list) else [value]:
        name = call.get("name", call.get("tool_name")) if isinstance(call, dict) else None
        if not isinstance(name, str) or not name:
            raise ValueError("it names no tool")
        key = next((key for key in ("arguments", "parameters", "args") if key in call), None)
        if key is None and call.keys() - {"name", "tool_name", "type", "id"}:
            raise ValueError("its arguments are in the wrong place")
        arguments = call.get(key, {})
        yield name, _object(Cursor(arguments).json() if isinstance(arguments, str) else arguments)


def _named(head: str, value: Callable[[Cursor], Any], cursor: Cursor, tools: Parameters) -> Iterator[ToolCall]:
    yield cursor.take(head.replace(NAME, f"({_NAME})"), "the tool's name")[1], _object(value(cursor))


def _deepseek(cursor: Cursor, tools: Parameters) -> Iterator[ToolCall]:
    while cursor.maybe(_ds("call▁begin")):
        yield from _named(rf"(?:function{_ds('sep')})?{NAME}(?:{_ds('sep')}|\s*```json)", Cursor.json, cursor, tools)
        cursor.take(rf"(?:```\s*)?{_ds('call▁end')}", _ds("call▁end"))


def _pythonic(cursor: Cursor, tools: Parameters) -> Iterator[ToolCall]:
    bracketed = cursor.maybe(r"\[")
    while head := cursor.maybe(rf"({_NAME})\("):
        keys = (cursor.take(r"([\w.-]+)\s*=", "an argument's name")[1] for _ in cursor.items(")"))
        yield head[1], {key: cursor.literal() for key in keys}
        cursor.maybe(",")
    if bracketed:
        cursor.take(r"\]", "the closing ]")


def _tagged(head: str, key: str, close: str, tail: str, cursor: Cursor, tools: Parameters) -> Iterator[ToolCall]:
    """Each argument is bare text between tags. `close` may be in that text too, so what follows it must fit."""
    while named := cursor.maybe(head):
        properties, arguments = tools[named[1]]["properties"] if named[1] in tools else {}, {}
        while opened := cursor.maybe(key):
            text = cursor.until(rf"{close}(?=\s*(?:{key}|{tail}))", "the end of an argument")
            if re.search(key, text):
                raise ValueError("the end of an argument is missing")
            flag = opened[2] if opened.re.groups > 1 else None
            schema = {"type": "string"} if flag == "true" else {} if flag else properties.get(opened[1])
            arguments[opened[1]] = typed(text, schema)
        cursor.take(tail, "the end of the call")
        yield named[1], arguments


def _invoking(prefix: str, calls: str, sign: str) -> Format:
    """DeepSeek's and Muse's XML, which differ in what begins each tag."""
    tags = [f"<{slash}{prefix}{tag}>" for tag in (calls, "invoke", "parameter") for slash in ("", "/")]
    begin, end, _, tail, _, close = tags
    key = f'<{prefix}parameter name="([^"<>]+)"(?: string="(true|false)")?>'
    body = partial(_tagged, f'<{prefix}invoke name="({_NAME})">', key, close, tail)
    header, flag = (f" to={NAME}<|message|>", "") if sign == "<atem:" else ("", ' string="true"')
    rest = f'<{prefix}parameter name="key"{flag}>value{close}\n{tail}\n{end}'
    return Format(begin, body, end, f'{header}{begin}\n<{prefix}invoke name="{NAME}">\n', rest, (sign, *tags))


def _between(begin: str, body: Any, end: str, opening: str, rest: str, *markers: str) -> Format:
    markers = tuple(filter(None, (*markers, begin, end)))
    return Format(re.escape(begin), body, end, begin + opening, rest + end, markers)


def _ds(name: str) -> str:
    return f"<\uff5ctool▁{name}\uff5c>"


def _deepseek_format(opening: str, rest: str) -> Format:
    begin, end, sep = _ds("call▁begin"), _ds("call▁end"), _ds("sep")
    return _between(_ds("calls▁begin"), _deepseek, _ds("calls▁end"), begin + opening, rest + end, begin, end, sep)


_ARGUMENTS, _DSML = '{"key": "value"}', "\uff5cDSML\uff5c"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_ARG_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_QWEN = partial(_tagged, f"<function=({_NAME})>", r"<parameter=([^<>]+)>\n?", r"\n?</parameter>", "</function>")
_GLM = partial(_tagged, f"({_NAME})", r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>", "</arg_value>", f"(?={_END_CALL})")

HERMES = _between(_CALL, _json, _END_CALL, f'\n{{"name": "{NAME}", "arguments":', f" {_ARGUMENTS}}}\n")
# As the channels of a reply put it together again, from whichever of its several headers the model wrote.
HARMONY = Format(
    r"<\|channel\|>commentary to=",
    partial(_named, rf"(?:functions\.)?{NAME}<\|message\|>", Cursor.json),
    "",
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    _ARGUMENTS,
    ("<|channel|>",),
)
FORMATS = (
    HERMES,
    HARMONY,
    Format(  # Qwen3-Coder, Qwen3.5 and Nemotron. The first often leaves out the opening tag
        f"{_CALL}|(?=<function=)",
        _QWEN,
        _END_CALL,
        f"{_CALL}\n<function={NAME}>\n",
        f"<parameter=key>\nvalue\n</parameter>\n</function>\n{_END_CALL}",
        ("</parameter>", "</function>", _CALL, _END_CALL),
    ),
    _between(_CALL, _GLM, _END_CALL, f"{NAME}\n", "{}key{}{}value{}".format(*_ARG_TAGS), *_ARG_TAGS),  # GLM, Laguna
    _between(  # Gemma 4
        "<|tool_call>",
        partial(_named, f"call:{NAME}", Cursor.literal),
        "<tool_call|>",
        f"call:{NAME}{{",
        f"key:{QUOTE}value{QUOTE}}}",
        QUOTE,
    ),
    _between(  # Mistral
        "[TOOL_CALLS]", partial(_named, rf"{NAME}\[ARGS\]", Cursor.json), "", f"{NAME}[ARGS]", _ARGUMENTS, "[ARGS]"
    ),
    _between("[TOOL_CALLS]", _json, "", f'[{{"name": "{NAME}", "arguments":', f" {_ARGUMENTS}}}]"),  # older Mistral
    _between("<|tool_call_start|>", _pythonic, "<|tool_call_end|>", f"[{NAME}(", 'key="value")]'),  # LFM2
    _between("<function_calls>", _pythonic, "</function_calls>", f"{NAME}(", 'key="value")'),  # OLMo 3
    _deepseek_format(f"function{_ds('sep')}{NAME}\n```json\n", f"{_ARGUMENTS}\n```"),  # V3
    _deepseek_format(NAME + _ds("sep"), _ARGUMENTS),  # V3.1
    _invoking(f"{_DSML} ", "calls", _DSML),  # DeepSeek V4.1
    _invoking("atem:", "function_calls", "<atem:"),  # Muse
    Format(  # Inkling
        r"<\|content_invoke_tool_json\|>",
        _json,
        "",
        f'{NAME}<|content_invoke_tool_json|>{{"name":"{NAME}","args":',
        f"{_ARGUMENTS}}}",
        ("<|content_invoke_tool_json|>",),
    ),
    Format(  # Llama 3 has no marker, so an answer that is merely JSON must not pass for a call
        rf'(?=\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?:(?:{NAME})"|{_NAME}",\s*"(?:parameters|arguments)"))',
        _json,
        "",
        f'{{"name": "{NAME}", "parameters":',
        f" {_ARGUMENTS}}}",
    ),
)
