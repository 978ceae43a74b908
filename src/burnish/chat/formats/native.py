"""Finds a template's own way with tools, by writing awkward calls with it and reading them back."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from burnish.chat.controls import parting
from burnish.chat.formats.calls import FORMATS, NAME, Format, ToolCall, parameters_of, scan
from burnish.chat.formats.layouts import Channels, Tags
from burnish.chat.formats.writer import ASKED, MARK, CallStyle, Writer
from burnish.core.records import Message

_NAME = "probe_tool"
_ARGUMENTS: dict[str, Any] = {
    "text": " a 'b' \"c\" \\n\n\t<é> {d}, ",
    "digits": "1.50",
    "count": -3,
    "flag": False,
    "items": [0.5, True, None, {"key": "it's"}],
}
_TYPES = {"text": "string", "digits": "string", "count": "integer", "flag": "boolean", "items": "array"}
_PROPERTIES = {key: {"type": kind, "description": key} for key, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "zq7Tool", "parameters": _PARAMETERS}}]
_CALLS: list[ToolCall] = [(_NAME, _ARGUMENTS), (_NAME, {"text": "again"})]


@dataclass(frozen=True)
class Native:
    format: Format
    style: CallStyle
    parallel: bool


def candidates(source: str) -> list[Format]:
    return [form for form in FORMATS if not form.markers or form.markers[0] in source]


def find_native(writer: Writer, layout: Tags | Channels) -> Native | None:
    """None if the template leaves out schemas, calls or results, or if no format reads its calls exactly."""
    prompt = writer.probe([ASKED], _TOOLS)
    if "zq7Tool" not in prompt:
        return None

    def reply(calls: list[ToolCall], style: CallStyle) -> str:
        text = writer.probe([ASKED, _calling(calls)], _TOOLS, style, add_generation_prompt=False)
        return text[parting(prompt, text) :]  # a past turn's header may differ from the prompt's

    def reads(form: Format, text: str, calls: list[ToolCall]) -> bool:
        left, found, malformed = scan(layout.split(text, "")[1], [form], parameters_of(_TOOLS), str)
        return found == calls and not malformed and text.rstrip().endswith(left.strip())  # only the turn's end is left

    result = {"role": "tool", "content": MARK, "name": _NAME, "tool_call_id": "probe0000"}
    for arguments, empty in product(("dict", "json", "escaped"), ("", None)):
        style = CallStyle(arguments, empty)
        one = reply(_CALLS[:1], style)
        forms = [form for form in candidates(writer.source) if reads(form, one, _CALLS[:1])]
        if forms and MARK in writer.probe([ASKED, _calling(_CALLS[:1]), result], _TOOLS, style):
            form = max(forms, key=lambda form: form.opening.replace(NAME, _NAME) in one)
            both = _calling(_CALLS[:1]) | {"content": "a", "reasoning_content": "b"}
            mixed = bool(writer.probe([ASKED, both, result], _TOOLS, style))
            return Native(form, replace(style, mixed=mixed), reads(form, reply(_CALLS, style), _CALLS))
    return None


def _calling(calls: list[ToolCall]) -> Message:
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    written = [{"id": f"probe000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": written}
